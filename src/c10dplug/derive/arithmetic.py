"""Local arithmetic for reductions, on every dtype."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from c10dplug.hookspec import ReduceOp

Combine = Callable[..., Any]
"""Called as ``combine(first, second, out=result)``, where ``result`` may be either operand."""

_DENORMAL = 5e-324
_SERIAL_ELEMENTS = 32768  # torch gives no more than these to other threads.


def flushes_denormals() -> bool:
    """Say whether ``torch.set_flush_denormal`` is on for this thread."""
    return not _DENORMAL * 1.0


@contextlib.contextmanager
def keeping_denormals() -> Iterator[None]:
    flushed = flushes_denormals() and torch.set_flush_denormal(False)
    try:
        yield
    finally:
        if flushed:
            torch.set_flush_denormal(True)


def _on_this_thread(function: Combine) -> Combine:
    """For what several ranks each compute. torch's worker threads may flush denormals, and cannot be told not to."""

    def combine(first: torch.Tensor, second: Any, *, out: torch.Tensor) -> torch.Tensor:
        if out.numel() <= _SERIAL_ELEMENTS or not out.is_cpu or torch.get_num_threads() == 1:
            return function(first, second, out=out)
        half = len(out) // 2
        for piece in (slice(half), slice(half, None)) if half else (0,):
            combine(first[piece], second[piece] if isinstance(second, torch.Tensor) else second, out=out[piece])
        return out

    return combine


COMBINE: dict[ReduceOp, Combine] = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
COMBINE_ALIKE = {op: _on_this_thread(function) for op, function in COMBINE.items()}
_divide = _on_this_thread(torch.div)
BITWISE = frozenset({ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR})

# On bytes that are 0 or 1 these give 0 or 1, where a sum would leave a 2 in a bool.
BOOL_AS_BYTES = {
    ReduceOp.SUM: ReduceOp.MAX,
    ReduceOp.BOR: ReduceOp.MAX,
    ReduceOp.PRODUCT: ReduceOp.MIN,
    ReduceOp.BAND: ReduceOp.MIN,
}

PIECE_ELEMENTS = 2**20  # The most that is staged at once for a reduction, whatever its tensor.

_WIDER = {torch.int16: torch.int32, torch.uint16: torch.int32, torch.uint32: torch.int64}
_SIGN_BIT = -(2**63)


def pieces(numel: int, blocks: int = 1) -> Iterator[slice]:
    """Cut a length so that one piece of each of `blocks` such lengths can be staged at once."""
    length = max(1, PIECE_ELEMENTS // blocks)
    return (slice(start, start + length) for start in range(0, numel, length))


def refusal(dtype: torch.dtype, op: ReduceOp) -> str | None:
    """Say why the reduction has no meaning, or return None."""
    if op in BITWISE and (dtype.is_floating_point or dtype.is_complex):
        return f"{op.name} needs an integer or bool tensor, not {dtype}"
    if dtype.is_complex and op in (ReduceOp.MIN, ReduceOp.MAX):
        return f"{op.name} is not defined for {dtype}"
    if dtype is torch.bool and op is ReduceOp.AVG:
        return "AVG is not defined for torch.bool"
    return None


class Recoding:
    """A reduction that the library lacks, restated as a simpler one between `encode` and `decode`."""

    def __init__(
        self,
        op: ReduceOp,
        encode: Callable[[torch.Tensor], torch.Tensor],
        decode: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    ) -> None:
        self.op, self.encode, self.decode = op, encode, decode

    def copies(self, tensor: torch.Tensor) -> bool:
        sample = tensor[:1]
        return self.encode(sample).data_ptr() != sample.data_ptr()

    def store(self, reduced: torch.Tensor, target: torch.Tensor) -> None:
        result = self.decode(reduced)
        if result.data_ptr() != target.data_ptr():
            target.copy_(result)


def recode(dtype: torch.dtype, op: ReduceOp, size: int) -> Recoding | None:
    """Restate a reduction one step closer to plain dtypes and ops. Return None if it is plain already."""
    if dtype is torch.bool:
        return Recoding(BOOL_AS_BYTES.get(op, op), lambda t: t.view(torch.uint8))
    if dtype.is_complex and op is not ReduceOp.PRODUCT:
        return Recoding(op, lambda t: t.view(dtype.to_real()), lambda t: t.view(dtype))
    if dtype.is_floating_point and dtype.itemsize == 1:
        return Recoding(op, lambda t: t.float())
    if op is ReduceOp.AVG:
        return _average(dtype, size)
    if dtype in _WIDER:
        return Recoding(op, lambda t: t.to(_WIDER[dtype]))
    if dtype is torch.uint64:
        if op in (ReduceOp.MIN, ReduceOp.MAX):  # Flipping the top bit maps unsigned order onto signed order.
            return Recoding(op, lambda t: t.view(torch.int64) ^ _SIGN_BIT, lambda t: (t ^ _SIGN_BIT).view(dtype))
        return Recoding(op, lambda t: t.view(torch.int64), lambda t: t.view(dtype))
    return None


def _average(dtype: torch.dtype, size: int) -> Recoding:
    if dtype.is_floating_point:
        wide = torch.float32 if dtype is torch.float16 else dtype  # A float16 sum overflows long before its mean.
        return Recoding(ReduceOp.SUM, lambda t: t.to(wide), lambda t: _divide(t, size, out=t))
    return Recoding(ReduceOp.SUM, lambda t: t.to(torch.int64), lambda t: t.div_(size, rounding_mode="trunc"))
