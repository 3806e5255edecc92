"""All-reduce of a tensor that lies in symmetric memory. A rank only reads its peers' memory."""

from __future__ import annotations

import torch

from c10dplug.symmetric.exchange import Exchange, add_up, operator_call
from c10dplug.symmetric.meeting import Meeting

SUMMABLE = frozenset(
    {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
    | {torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64}
)
_SHARED_FROM_BYTES = 32 << 10  # Below this, reading all of every peer's input costs less than one more meeting.


def one_shot(meeting: Meeting, input: torch.Tensor, out: torch.Tensor, source: torch.Tensor | None = None) -> None:
    """Every rank reads all of every input. With a `source`, the beginning of `input` is first filled from it."""
    name, mine = "one_shot_all_reduce", input.view(-1)
    if source is not None:
        mine = mine[: source.numel()]
    _check(name, meeting, input if source is None else source, out, mine)
    if source is not None:
        mine.copy_(source.reshape(-1))
    with Exchange(operator_call(name, mine, mine.numel(), mine.storage_offset()), meeting) as exchange:
        parts = meeting.beside(mine)
        exchange.meet()
        add_up(parts, out.view(-1))


def two_shot(meeting: Meeting, input: torch.Tensor, out: torch.Tensor | None = None) -> None:
    """Each rank sums one share, and copies the other shares from its peers."""
    name, mine = "two_shot_all_reduce", input.view(-1)
    _check(name, meeting, input, out, mine)
    rank, size, is_short = meeting.rank, meeting.size, mine.nbytes * (meeting.size - 1) < _SHARED_FROM_BYTES
    with Exchange(operator_call(name, mine, mine.numel(), mine.storage_offset()), meeting) as exchange:
        if is_short:
            parts = meeting.beside(mine)
            exchange.meet()
            total = add_up(parts, torch.empty_like(mine))
        else:
            shares = [part.tensor_split(size) for part in meeting.beside(mine)]
            exchange.meet()
            add_up([each[rank] for each in shares], shares[rank][rank])
            for peer in exchange.peers:
                exchange.offer(peer)
            for peer in exchange.peers:
                exchange.take(peer)
                shares[rank][peer].copy_(shares[peer][peer])
    if is_short:
        mine.copy_(total)
    if out is not None:
        out.copy_(input)


def _check(name: str, meeting: Meeting, given: torch.Tensor, out: torch.Tensor | None, mine: torch.Tensor) -> None:
    if mine.dtype not in SUMMABLE:
        problem = f"{mine.dtype} cannot be summed"
    elif given is not mine and (given.numel(), given.dtype) != (mine.numel(), mine.dtype):
        problem = f"the local input ({_describe(given)}) does not fit the symmetric buffer ({_describe(mine)})"
    elif (mine.storage_offset() + mine.numel()) * mine.itemsize > meeting.nbytes:
        problem = f"the input ends outside its allocation of {meeting.nbytes} bytes"
    elif out is None:
        return
    elif (out.shape, out.dtype, out.device) != (given.shape, mine.dtype, mine.device) or not out.is_contiguous():
        problem = f"the output ({_describe(out)}) must be contiguous and like the input ({_describe(given)})"
    elif abs(out.data_ptr() - mine.data_ptr()) < mine.nbytes:
        problem = "the output overlaps the input, which peers read"
    else:
        return
    raise RuntimeError(f"{meeting.health.backend}: {name}: {problem}")


def _describe(tensor: torch.Tensor) -> str:
    return f"{[*tensor.shape]} of {tensor.dtype} on {tensor.device}"
