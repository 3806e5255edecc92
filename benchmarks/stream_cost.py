"""Print the host time of plugins with streams, over that of the native backend. No hardware is involved.

`nccl` needs the stand-in: python stand_in/run.py python benchmarks/stream_cost.py nccl

The library's data calls return at once. The time is the calling thread's, since other threads play the device. The
baseline is timed in a process that has never had a plugin's group. Each process has a second rank, which sleeps.
"""

from __future__ import annotations

import argparse
import importlib
import math
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from call_times import ASYNC, BLOCKING, FUNCTIONAL, FUTURE, RANKS, SEVERAL, Case, Process
from tables import judged, table

ROOT = Path(__file__).parents[1]
#: With the target of a wrapped backend.
CASES = {
    "Blocking `all_reduce`": (Case("all_reduce", BLOCKING), 2.0),
    "Blocking `all_gather_single`": (Case("all_gather_single", BLOCKING), 2.0),
    "Asynchronous, and `wait`": (Case("all_reduce", ASYNC), 2.0),
    "Eight in flight": (Case("all_reduce", SEVERAL), 2.0),
    "`send`": (Case("send", BLOCKING), 2.0),
    "Future": (Case("all_reduce", FUTURE), 2.4),
    "Functional, and `wait_tensor`": (Case("all_reduce", FUNCTIONAL), 2.4),
}
KIT_TARGET = 2.0
BY_HAND = "by-hand"
BY_HAND_CASES = Case("all_reduce", BLOCKING), Case("all_reduce", ASYNC)


class Device(NamedTuple):
    title: str
    kind: str
    native: str
    wrapped: str
    kit: str
    modules: tuple[str, ...]
    variables: Mapping[str, str]


DEVICES = {
    "nccl": Device(
        "On the stand-in for CUDA and NCCL",
        "cuda",
        "nccl",
        "plug-nccl",
        "nccl-library",
        ("nccl_library",),
        {"C10DPLUG_STAND_IN_DRY_RUN": "1"},
    ),
    "demo": Device(
        "On the C++ device",
        "demo",
        "dccl",
        "dccl-wrapped",
        "dccl-library",
        ("dccl_wrapped", "dccl_library", "by_hand"),
        {"DCCL_DRY_RUN": "1"},
    ),
}


def set_up(device: Device, store: str, rank: int, backends: tuple[str, ...]) -> tuple[dict[str, Any], str]:
    torch.accelerator.set_device_index(rank)
    where = dist.FileStore(store, -1)
    dist.init_process_group(device.native, rank=rank, world_size=RANKS, store=where)
    bound = torch.device("cuda", rank) if device.kind == "cuda" else None  # Or NCCL would connect at its first call.
    return {name: dist.new_group(backend=name, device_id=bound) for name in backends}, device.kind


def measure(device: Device, rounds: int) -> dict[tuple[str, Case], float]:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    baselines = (device.native, BY_HAND) if "by_hand" in device.modules else (device.native,)
    least: dict[tuple[str, Case], float] = {}
    with tempfile.TemporaryDirectory() as folder:
        processes = {
            (backends, rank): Process(partial(set_up, device, f"{folder}/{name}", rank, backends), time.thread_time)
            for name, backends in (("clean", baselines), ("patched", (device.wrapped, device.kit)))
            for rank in range(RANKS)
        }
        try:
            for case, _ in [*CASES.values()] * rounds:
                for (backends, rank), process in processes.items():
                    for backend in () if rank else backends:
                        if backend != BY_HAND or case in BY_HAND_CASES:
                            least[backend, case] = min(
                                process.time(backend, case), least.get((backend, case), math.inf)
                            )
        finally:
            for process in processes.values():
                process.end()
    return least


def report(device: Device, least: Mapping[tuple[str, Case], float]) -> None:
    rows = []
    for name, (case, target) in CASES.items():
        native, wrapped, kit = (least[backend, case] for backend in (device.native, device.wrapped, device.kit))
        cells = (
            f"{native * 1e6:.1f}",
            f"{target:.1f}",
            f"{judged(wrapped / native, target)} (+{(wrapped - native) * 1e6:.0f} µs)",
        )
        rows.append([name, *cells, judged(kit / native, None)])
        if "by_hand" in device.modules:
            rows[-1].append(judged(kit / least[BY_HAND, case], KIT_TARGET) if case in BY_HAND_CASES else "")
    headings = ["Call", f"`{device.native}` (µs)", "Target", f"`{device.wrapped}`", "The kit for C libraries"]
    table(device.title, [*headings, f"The kit ÷ Python by hand (target {KIT_TARGET})"][: len(rows[0])], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=DEVICES)
    parser.add_argument("--rounds", type=int, default=25, metavar="N", help="turns of each case (default: 25)")
    options = parser.parse_args()
    device = DEVICES[options.device]
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if device.kind == "cuda" and "C10DPLUG_SIMULATION" not in os.environ:
        parser.error("nccl needs the stand-in, since a real NCCL would wait for the second rank")
    os.environ |= device.variables
    sys.path += [str(ROOT / folder) for folder in ("cpp_device", "cpp_device/plugins", "examples/plugins")]
    for module in device.modules:
        importlib.import_module(module)
    report(device, measure(device, options.rounds))


if __name__ == "__main__":
    main()
