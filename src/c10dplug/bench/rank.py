"""One rank of ``c10dplug bench``. Rank 0 prints, and makes the content of the files."""

from __future__ import annotations

import dataclasses
import importlib
import json
import os
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from c10dplug.bench import table
from c10dplug.bench.calls import measure_calls
from c10dplug.bench.contestant import TorchContestant
from c10dplug.bench.devices import Sharer, Sharing, select_device, share
from c10dplug.bench.job import Job
from c10dplug.bench.measure import Peers, measure
from c10dplug.bench.plan import ALLOCATOR_SUFFIX, BenchError
from c10dplug.bench.plot import panels_of, plot
from c10dplug.bench.results import SCHEMA, CallRow, Comparison, Row, environment


def run_rank(
    job: Job, meeting: Any, rank: int, size: int, local_rank: int, write: Callable[[Path, bytes], None], sharer: Sharer
) -> list[Comparison]:
    """`meeting` is a store, or the URL of one."""
    for module in job.imports:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise BenchError(f"--import {module}: {error}") from None
    backends = [name.removesuffix(ALLOCATOR_SUFFIX) for name in job.backends]
    device = select_device(backends, job.device, local_rank)
    options = [_options(job.options, backend) for backend in backends]

    timeout = timedelta(seconds=job.timeout)
    store = next(dist.rendezvous(meeting, rank, size, timeout=timeout))[0] if isinstance(meeting, str) else meeting
    store.set_timeout(timeout)
    store = dist.PrefixStore(f"attempt/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    peers = Peers(store, rank, size)
    sharing = share(backends, device, peers, sharer if job.share_device else None)
    try:
        dist.init_process_group(
            backends[0], store=store, rank=rank, world_size=size, timeout=timeout, pg_options=options[0]
        )
        groups = [dist.group.WORLD]
        for backend, its_options in zip(backends[1:], options[1:], strict=True):
            groups.append(dist.new_group(backend=backend, timeout=timeout, pg_options=its_options))
        contestants = [TorchContestant(name, group, device) for name, group in zip(job.backends, groups, strict=True)]
        for contestant in contestants:  # Some libraries connect only now.
            contestant.barrier()
    except RuntimeError as error:
        if sharing and not job.share_device:
            too_few = f"{size} ranks have too few {device.type} devices; --share-device lets ranks share one"
            raise BenchError(f"{too_few}. Connecting failed: {error}") from None
        raise

    def show(lines: Iterable[str]) -> None:
        if rank == 0:
            print(*lines, sep="\n", flush=True)

    show([f"# {size} ranks on {device.type}, torch {torch.__version__}; median of {job.plan.rounds} rounds"])
    rows: list[Row] = []
    for row in measure(job.plan, contestants, peers):
        if not rows or rows[-1].collective != row.collective:
            show(table.heading(row))
        show(table.lines(row))
        rows.append(row)
    calls: list[CallRow] = []
    for call in measure_calls(job.plan, contestants, peers):
        if not calls:
            show(table.call_heading(call))
        show(table.call_lines(call))
        calls.append(call)
    caveats = _caveats(job, sharing)
    show(table.summary([*rows, *calls], caveats))
    if rank == 0 and job.json:
        write(job.json, _to_json(job, rows, calls, size, device, sharing).encode())
    if rank == 0 and job.plot:
        write(job.plot, plot(panels_of(rows), job.plot.suffix, caveats))
    contestants[0].barrier()  # The store's host must outlast its readers, and no rank may fail before the files exist.
    dist.destroy_process_group()
    return [*rows, *calls]


def _options(function: str | None, backend: str) -> object:
    try:
        return function and pkgutil.resolve_name(function)(backend)
    except Exception as error:
        raise BenchError(f"--pg-options {function}: {type(error).__name__}: {error}") from None


def _caveats(job: Job, sharing: Sharing | None) -> list[str]:
    caveats = [f"the device was simulated: {job.simulation}"] if job.simulation else []
    if sharing:
        caveats.append(f"ranks shared a device: up to {sharing.ranks_per_device} on one")
    return caveats


def _to_json(
    job: Job, rows: Sequence[Row], calls: Sequence[CallRow], size: int, device: torch.device, sharing: Sharing | None
) -> str:
    document = {
        "schema": SCHEMA,
        "backends": job.backends,
        "environment": environment() | {"device": device.type, "world_size": size},
        **({"simulation": {"description": job.simulation}} if job.simulation else {}),
        **({"sharing": dataclasses.asdict(sharing)} if sharing else {}),
        "plan": dataclasses.asdict(job.plan),
        "rows": [row.as_json() for row in rows],
        **({"calls": [call.as_json() for call in calls]} if calls else {}),
    }
    return json.dumps(document, indent=1) + "\n"
