"""One rank of ``c10dplug bench``. Rank 0 prints, and hands over the results."""

from __future__ import annotations

import dataclasses
import importlib
import os
import pkgutil
import socket
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from c10dplug.bench import table
from c10dplug.bench.calls import measure_calls
from c10dplug.bench.contestant import TorchContestant
from c10dplug.bench.devices import Sharer, select_device, share
from c10dplug.bench.job import Job
from c10dplug.bench.measure import Peers, measure
from c10dplug.bench.plan import ALLOCATOR_SUFFIX, BenchError
from c10dplug.bench.results import SCHEMA, CallRow, Comparison, Document, Row, caveats, environment, hosts_of
from c10dplug.discovery import parse_backend
from c10dplug.loading import catalog


def run_rank(
    job: Job, meeting: Any, rank: int, size: int, local_rank: int, deliver: Callable[[Document], None], sharer: Sharer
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
    hosts = hosts_of(peers.exchange([socket.gethostname(), own := environment() | _libraries(backends, device)]))
    show(table.hosts(hosts))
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
    document = {
        "schema": SCHEMA,
        "backends": job.backends,
        "environment": own | {"device": device.type, "world_size": size, "hosts": hosts},
        **({"simulation": {"description": job.simulation}} if job.simulation else {}),
        **({"sharing": dataclasses.asdict(sharing)} if sharing else {}),
        "plan": dataclasses.asdict(job.plan),
        "rows": [row.as_json() for row in rows],
        **({"calls": [call.as_json() for call in calls]} if calls else {}),
    }
    show(table.summary([*rows, *calls], caveats(document)))
    if rank == 0:
        deliver(document)
    contestants[0].barrier()  # The store's host must outlast its readers, and no rank may fail before the files exist.
    dist.destroy_process_group()
    return [*rows, *calls]


def _options(function: str | None, backend: str) -> object:
    try:
        return function and pkgutil.resolve_name(function)(backend)
    except Exception as error:
        raise BenchError(f"--pg-options {function}: {type(error).__name__}: {error}") from None


def _libraries(backends: Sequence[str], device: torch.device) -> Document:
    """The version of each plugin's library, if it gives one."""
    named = (pair for backend in backends for pair in parse_backend(backend))
    plugins = [name for kind, name in named if name in catalog.names() and kind in (None, device.type)]
    versions = {name: catalog.load(name).variant(device.type).library_version() for name in plugins}
    return {"libraries": {name: version for name, version in versions.items() if version}}
