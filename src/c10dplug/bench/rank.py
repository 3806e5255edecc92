"""One rank of ``c10dplug bench``. Rank 0 prints, and makes the content of the files."""

from __future__ import annotations

import dataclasses
import importlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from c10dplug.bench import table
from c10dplug.bench.contestant import TorchContestant
from c10dplug.bench.job import Job
from c10dplug.bench.measure import Peers, measure
from c10dplug.bench.plan import ALLOCATOR_SUFFIX, BenchError
from c10dplug.bench.plot import panels_of, plot
from c10dplug.bench.results import SCHEMA, Row, environment
from c10dplug.discovery import parse_backend
from c10dplug.loading import catalog


def run_rank(job: Job, url: str, rank: int, size: int, write: Callable[[Path, bytes], None]) -> list[Row]:
    for module in job.imports:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise BenchError(f"--import {module}: {error}") from None
    backends = [name.removesuffix(ALLOCATOR_SUFFIX) for name in job.backends]
    device = _select_device(backends, job.device, int(os.environ.get("LOCAL_RANK", rank)))

    timeout = timedelta(seconds=job.timeout)
    store, _, _ = next(dist.rendezvous(url, rank, size, timeout=timeout))
    store.set_timeout(timeout)
    store = dist.PrefixStore(f"attempt/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    peers = Peers(store, rank, size)
    dist.init_process_group(backends[0], store=store, rank=rank, world_size=size, timeout=timeout)
    groups = [dist.group.WORLD, *(dist.new_group(backend=backend, timeout=timeout) for backend in backends[1:])]
    contestants = [TorchContestant(name, group, device) for name, group in zip(job.backends, groups, strict=True)]

    def show(lines: Iterable[str]) -> None:
        if rank == 0:
            print(*lines, sep="\n", flush=True)

    show([f"# {size} ranks on {device.type}, torch {torch.__version__}; median of {job.plan.rounds} rounds"])
    caveats = [f"the device was simulated: {job.simulation}"] if job.simulation else []
    rows: list[Row] = []
    for row in measure(job.plan, contestants, peers):
        if not rows or rows[-1].collective != row.collective:
            show(table.heading(row))
        show(table.lines(row))
        rows.append(row)
    show(table.summary(rows, caveats))
    if rank == 0 and job.json:
        write(job.json, _to_json(job, rows, device).encode())
    if rank == 0 and job.plot:
        write(job.plot, plot(panels_of(rows), job.plot.suffix, caveats))
    contestants[0].barrier()  # The store's host must outlast its readers, and no rank may fail before the files exist.
    dist.destroy_process_group()
    return rows


def _select_device(backends: Sequence[str], wanted: str | None, local_rank: int) -> torch.device:
    offered = [_devices_of(backend, wanted) for backend in backends]
    kind = wanted or offered[0][0]
    for backend, devices in zip(backends, offered, strict=True):
        if kind not in devices:
            raise BenchError(f"{backend} takes {' or '.join(devices)} tensors, and this run is on {kind}")
    if kind == "cpu":
        return torch.device(kind)
    module = torch.get_device_module(kind)
    if not (count := module.device_count()):
        raise BenchError(f"this machine has no {kind} device")
    if hasattr(module, "set_device"):
        module.set_device(local_rank % count)
    return torch.device(kind, local_rank % count)


def _devices_of(backend: str, wanted: str | None) -> list[str]:
    """Return the device types of a backend string, the preferred one first, and make a plugin's device exist."""
    devices = []
    for device, name in parse_backend(backend):
        if name in catalog.names():
            variant = catalog.load(name).variant(device or wanted)
            if reason := variant.unavailable():
                raise BenchError(f"{name} cannot run here: {reason}")
            for module in variant.info.rank_imports:
                importlib.import_module(module)
            devices.append(variant.info.device)
        elif name in (native := _native_names()):
            devices += [device] if device else dist.Backend.backend_capability.get(name) or ["cpu"]
        else:
            known = ", ".join(sorted({*native, *catalog.names()}))
            raise BenchError(f"unknown backend {name!r}; known backends: {known}. --import MODULE can register another")
    return devices


def _native_names() -> list[str]:
    return [name for name in dist.Backend.backend_list if name != "undefined" and dist.is_backend_available(name)]


def _to_json(job: Job, rows: Sequence[Row], device: torch.device) -> str:
    document = {
        "schema": SCHEMA,
        "backends": job.backends,
        "environment": environment() | {"device": device.type, "world_size": rows[0].ranks},
        **({"simulation": {"description": job.simulation}} if job.simulation else {}),
        "plan": dataclasses.asdict(job.plan),
        "rows": [row.as_json() for row in rows],
    }
    return json.dumps(document, indent=1) + "\n"
