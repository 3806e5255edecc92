"""The core's numbers for calls and failures, as in csrc/plugshm.h, and the words for them."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence

import torch

from c10dplug import ReduceOp

KINDS = (
    *("all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather"),
    *("gather", "scatter", "all_to_all", "barrier"),
)
ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, GATHER, SCATTER, ALL_TO_ALL, BARRIER = range(len(KINDS))
_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.uint8, torch.int32, torch.int64
_OPS = ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR
DTYPES = {dtype: number for number, dtype in enumerate(_DTYPES)}
OPS = {op: number for number, op in enumerate(_OPS)}

HOLD, START, FINISH = range(3)
DONE, FAILED, PENDING = 0, -1, -2
ANY_RANK = NOT_LENT = -1
STAGED_BYTES = 128 << 10

CALL = struct.Struct("QIBBBx")  # Count, root, kind, dtype, op.
REQUEST = struct.Struct(f"{CALL.format}PPq")  # And then output, input, lent.
MEMBER = struct.Struct("ii")
FAILURE = struct.Struct("iiiiQQ")
_ABORTED, _FORKED, _PEER_GONE, _CALLS_DIFFER, _SPLITS_DIFFER, _LENGTHS_DIFFER, _CORRUPT = range(1, 8)


def error_for(failure: bytes, calls: bytes, names: Sequence[int]) -> Exception:
    """`names` has the global ranks."""
    cause, peer, receiver, error_number, sent, expected = FAILURE.unpack(failure)
    if cause == _ABORTED:
        return ConnectionError("the group was aborted")
    if cause == _FORKED:
        return RuntimeError("a forked child cannot use its parent's group")
    if cause == _PEER_GONE:
        return ConnectionError(f"rank {names[peer]} has died or left the group")
    if cause == _CALLS_DIFFER:
        return _disagreement(calls, names)
    if cause == _SPLITS_DIFFER:
        return ValueError(
            f"the ranks disagree: in all_to_all, rank {names[peer]} sends {sent} bytes to rank {names[receiver]}, "
            f"which expects {expected}"
        )
    if cause == _LENGTHS_DIFFER:
        return ValueError(f"rank {names[peer]} sent {sent} bytes, and this rank expects {expected}")
    if cause == _CORRUPT:
        return RuntimeError(f"the shared memory of rank {names[peer]} has been overwritten")
    return OSError(error_number, os.strerror(error_number))


def _disagreement(calls: bytes, names: Sequence[int]) -> Exception:
    callers: dict[str, list[str]] = {}
    for call, name in zip(CALL.iter_unpack(calls), names, strict=True):
        callers.setdefault(_describe(names, *call), []).append(str(name))
    parts = (f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)} called {call}" for call, ranks in callers.items())
    return ValueError(f"the ranks disagree: {'; '.join(parts)}")


def _describe(names: Sequence[int], count: int, root: int, kind: int, dtype: int, op: int) -> str:
    if kind >= len(KINDS) or dtype >= len(_DTYPES) or op >= len(_OPS) or root >= len(names):
        return "something unreadable"
    details = []
    if kind != BARRIER:
        details.append(str(_DTYPES[dtype]).replace("torch.", "" if kind == ALL_TO_ALL else f"{count} x "))
    if kind in (ALL_REDUCE, REDUCE, REDUCE_SCATTER):
        details.append(_OPS[op].name)
    if kind in (REDUCE, BROADCAST, GATHER, SCATTER):
        details.append(f"root {names[root]}")
    return f"{KINDS[kind]}({', '.join(details)})"
