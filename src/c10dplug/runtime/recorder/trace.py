"""The flight recorder's entries in torch's format, spelt so that `torchfrtrace` can match them across ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from c10dplug.runtime.recorder import recorder
from c10dplug.runtime.recorder.recorder import Entry, Log
from c10dplug.runtime.recorder.stacks import Stack, stacks_of

Sizes = list[list[int]]

VERSION = "2.10"
_IDS_PER_COLLECTIVE = 10**9
# Up to torch 2.15 the analyser refuses any backend but a few, and any operation but NCCL's.
_STOCK_BACKENDS = {"cpu": "gloo", "xpu": "xccl"}
_OPERATIONS = {
    "all_reduce_coalesced": "allreduce_coalesced",
    "all_gather_coalesced": "ALLGATHER_coalesced",
    "reduce_scatter_coalesced": "REDUCE_SCATTER_coalesced",
    "batch": "coalesced",
}


def snapshot(wanted: Callable[[Log], bool] = bool, *, aligned: bool = False) -> dict[str, Any]:
    logs = {name: log for name, log in recorder.logs.copy().items() if wanted(log)}
    groups = {name: _config(name, log, log.global_ranks) for name, log in logs.items()}
    current = [entry for entry in recorder.buffer().copy() if logs.get(entry.log.name) is entry.log]
    stacks, entries = stacks_of({entry.thread for entry in current if not entry.ended}), []
    for record_id, entry in _aligned(current, logs.values()) if aligned else ((e.number, e) for e in current):
        entries.append(described := {"record_id": record_id} | _describe(entry, stacks))
        if entry.route is not None:
            described |= _as_message(entry.log, entry.form[0] == "send", *entry.route, groups)
    return {"version": VERSION, "pg_config": groups, "pg_status": {}, "entries": entries}


def _aligned(entries: Sequence[Entry], logs: Iterable[Log]) -> Iterator[tuple[int, Entry]]:
    """Give ids that ranks agree on, since the analyser cuts all traces at the highest id that one begins with.

    Ranks issue different numbers of operations, so ids start anew at each collective of the default group. A buffer
    that has overflowed begins at one.
    """
    world = next((log for log in logs if log.description == "default_pg"), None)
    marks = [index for index, entry in enumerate(entries) if entry.log is world and entry.route is None]
    has_overflowed = len(buffer := recorder.buffer()) == buffer.maxlen
    start, sequence = world.latest if world is not None and not marks else (entries[0].number if entries else 0, 0)
    for entry in entries[marks[0] if marks and has_overflowed else 0 :]:
        if entry.log is world and entry.route is None:
            start, sequence = entry.number, entry.sequence
        yield sequence * _IDS_PER_COLLECTIVE + entry.number - start, entry


def stock_backend(log: Log) -> str:
    return _STOCK_BACKENDS.get(log.device, "nccl")


def _config(name: str, log: Log, ranks: Sequence[int]) -> dict[str, str]:
    return {"name": name, "desc": log.description, "ranks": str(list(ranks))}


def _describe(entry: Entry, stacks: dict[int, Stack]) -> dict[str, Any]:
    log, (name, read, written), sequence, ended = entry.log, entry.form, entry.sequence, entry.ended
    name, input_sizes, output_sizes = _comparable(name, *([list(shape) for shape, _ in of] for of in (read, written)))
    return {
        "backend": log.backend,
        "process_group": (log.name, log.description),
        "profiling_name": f"{stock_backend(log)}:{name}",
        "collective_seq_id": sequence,
        "p2p_seq_id": 0,
        "op_id": sequence,
        "is_p2p": False,
        "state": "completed" if ended else "scheduled",
        "retired": bool(ended),
        "time_created_ns": entry.created,
        "time_discovered_completed_ns": ended or None,
        "input_sizes": input_sizes,
        "output_sizes": output_sizes,
        "input_dtypes": [_dtype_name(dtype) for _, dtype in read[: len(input_sizes)]],
        "output_dtypes": [_dtype_name(dtype) for _, dtype in written[: len(output_sizes)]],
        # Taking a stack with every call would cost too much. The thread is usually in the call, or in its wait.
        "frames": [] if ended else stacks.get(entry.thread, []),
    }


def _comparable(name: str, inputs: Sizes, outputs: Sizes) -> tuple[str, Sizes, Sizes]:
    """The analyser expects a list of blocks as one tensor, and most collectives to have one size on all ranks."""
    if name in ("all_gather", "reduce_scatter"):
        blocks = outputs if name == "all_gather" else inputs
        if len(set(map(math.prod, blocks))) > 1:  # NCCL records the uneven forms under these names.
            return "_broadcast_oop" if name == "all_gather" else "_reduce_oop", blocks, blocks
    if name in ("all_gather", "reduce_scatter", "all_to_all"):
        return name, _as_one(inputs), _as_one(outputs)
    if name == "batch":  # Its messages differ between ranks, and have entries of their own.
        return _OPERATIONS[name], [], []
    return _OPERATIONS.get(name, name), inputs, outputs


def _as_one(sizes: Sizes) -> Sizes:
    return sizes if len(sizes) == 1 else [[sum(map(math.prod, sizes))]]


def _as_message(log: Log, outgoing: bool, peer: int | None, count: int, groups: dict[str, Any]) -> dict[str, Any]:
    """The analyser expects all of a group's ranks in each operation, so each direction counts as a group of two."""
    here, there = log.global_ranks[log.rank], log.global_ranks[log.rank if peer is None else peer]
    source, target = (here, there) if outgoing else (there, here)
    name, ranks = f"{log.name}:{'any' if peer is None else source}->{target}", sorted({source, target})
    groups[name] = _config(name, log, ranks)
    source, target = ranks.index(source), ranks.index(target)
    operation = f"send {source}->{target}" if outgoing else f"recv {target}<-{source}"
    return {
        "process_group": (name, log.description),
        "profiling_name": f"{stock_backend(log)}:{operation}",
        "collective_seq_id": count,
        "p2p_seq_id": count,
        "is_p2p": True,
    }


def _dtype_name(dtype: torch.dtype) -> str:
    return _CPP_NAMES.get(dtype) or str(dtype).removeprefix("torch.").capitalize()


_CPP_NAMES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float64: "Double",
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
    torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
}
