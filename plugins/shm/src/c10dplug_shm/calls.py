"""The core's numbers for calls and failures, as in csrc/plugshm.h, and the words for them."""

from __future__ import annotations

import os
import struct
from collections.abc import Mapping, Sequence

import torch

from c10dplug import SIGNATURE_BYTES, Disagreement, ReduceOp

ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, GATHER, SCATTER, ALL_TO_ALL, BARRIER = range(9)
_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.uint8, torch.int32, torch.int64
_OPS = ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR
DTYPES = {dtype: number for number, dtype in enumerate(_DTYPES)}
OPS = {op: number for number, op in enumerate(_OPS)}

HOLD, START, FINISH = range(3)
DONE, FAILED, PENDING = 0, -1, -2
ANY_RANK = NOT_LENT = -1
STAGED_BYTES = 128 << 10

REQUEST = struct.Struct(f"QIBBBx{SIGNATURE_BYTES}sPPq")  # Count, root, kind, dtype, op, signature, output, input, lent.
MEMBER = struct.Struct("ii")
FAILURE = struct.Struct("iiiiQQ")
_ABORTED, _FORKED, _PEER_GONE, _CALLS_DIFFER, _SPLITS_DIFFER, _MESSAGES_DIFFER, _CORRUPT = range(1, 8)


def error_for(failure: bytes, signatures: bytes, names: Sequence[int]) -> Exception:
    """`names` has the global ranks."""
    cause, peer, receiver, error_number, sent, expected = FAILURE.unpack(failure)
    by_name = dict(zip(names, (each for (each,) in struct.iter_unpack(f"{SIGNATURE_BYTES}s", signatures)), strict=True))
    if cause == _ABORTED:
        return ConnectionError("the group was aborted")
    if cause == _FORKED:
        return RuntimeError("a forked child cannot use its parent's group")
    if cause == _PEER_GONE:
        return ConnectionError(f"rank {names[peer]} has died or left the group")
    if cause == _CALLS_DIFFER:
        return _disagreement(by_name)
    if cause == _SPLITS_DIFFER:
        return ValueError(
            f"the ranks disagree: in all_to_all, rank {names[peer]} sends {sent} bytes to rank {names[receiver]}, "
            f"which expects {expected}"
        )
    if cause == _MESSAGES_DIFFER:
        return _disagreement({names[rank]: by_name[names[rank]] for rank in (peer, receiver)})
    if cause == _CORRUPT:
        return RuntimeError(f"the shared memory of rank {names[peer]} has been overwritten")
    return OSError(error_number, os.strerror(error_number))


def _disagreement(signatures: Mapping[int, bytes]) -> Exception:
    if len({*signatures.values()}) > 1:
        return Disagreement(signatures)
    return ValueError("the ranks disagree: they made the same call, on tensors of different sizes or layouts")
