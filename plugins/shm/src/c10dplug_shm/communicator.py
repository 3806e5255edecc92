"""The collectives. Large tensors pass through the slots in pieces, unless every rank's is in shared memory already."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from ctypes import memmove
from typing import Any

import torch

from c10dplug import Allocator, GroupContext, ReduceOp, hookimpl
from c10dplug_shm.table import Slots, Table, describe

Combine = Callable[..., Any]
COMBINE: dict[ReduceOp, Combine] = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
_SMALL_BYTES = 128 << 10  # Up to here a copy costs less than another meeting.


class ShmCommunicator:
    def __init__(self, context: GroupContext) -> None:
        self._rank, self._size, self._names = context.rank, context.size, context.global_ranks
        self._others = [peer for peer in range(context.size) if peer != context.rank]
        self._table = Table(context)
        self._small_bytes = min(_SMALL_BYTES, self._table.slot_bytes)

    @hookimpl
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp) -> None:
        combine, table = COMBINE[op], self._table
        table.call = describe("all_reduce", tensor.numel(), tensor.dtype, op)
        if tensor.nbytes <= self._small_bytes:
            self._reduce_everywhere(tensor, combine)
        elif (tensors := table.in_place(tensor)) is not None:
            self._all_reduce_in_place(tensors, combine)
        elif self._size <= 2:
            for piece in tensor.split(table.slot_bytes // tensor.itemsize):
                self._reduce_everywhere(piece, combine)
        else:  # Each rank reduces a share, so that the work does not grow with the group.
            even = tensor[: tensor.numel() // self._size * self._size]
            share = even.chunk(self._size)[self._rank]
            self._reduce_scatter(share, even, combine)
            self._gather(even, share)
            if even.numel() < tensor.numel():
                self._reduce_everywhere(tensor[even.numel() :], combine)

    def _reduce_everywhere(self, piece: torch.Tensor, combine: Combine, wanted: bool = True) -> None:
        table = self._table
        slots = table.next_round()
        memmove(slots.addresses[self._rank], piece.data_ptr(), piece.nbytes)
        operands = slots.views(0, piece.numel(), piece.dtype)
        table.meet()
        # In rank order, so that all get the same bits.
        if wanted and self._size == 2:  # The piece is in this core's cache, and the peer is pulling the slot out of it.
            combine(operands[0], piece, out=piece) if self._rank else combine(piece, operands[1], out=piece)
        elif wanted and self._size > 2:
            combine(operands[0], operands[1], out=piece)
            for operand in operands[2:]:
                combine(piece, operand, out=piece)

    def _all_reduce_in_place(self, tensors: list[torch.Tensor], combine: Combine) -> None:
        """Only this rank touches its share of any tensor, so it can write the result to all."""
        length = -(-tensors[0].numel() // self._size)
        stop, step = min((self._rank + 1) * length, tensors[0].numel()), self._table.slot_bytes // tensors[0].itemsize
        for start in range(self._rank * length, stop, step):
            pieces = [tensor[start : min(start + step, stop)] for tensor in tensors]
            result = pieces.pop(self._rank)
            for piece in pieces:
                combine(result, piece, out=result)
            for piece in pieces:
                memmove(piece.data_ptr(), result.data_ptr(), result.nbytes)
        self._table.give_back()

    @hookimpl
    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int) -> None:
        self._table.call = describe("reduce", tensor.numel(), tensor.dtype, op, self._names[root])
        for piece in tensor.split(self._table.slot_bytes // tensor.itemsize):
            self._reduce_everywhere(piece, COMBINE[op], wanted=self._rank == root)

    @hookimpl
    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp) -> None:
        self._table.call = describe("reduce_scatter", output.numel(), output.dtype, op)
        if self._size == 1:
            output.copy_(input)
        elif (inputs := self._in_place(input)) is not None:
            start = self._rank * output.numel()
            first, *others = (each[start : start + output.numel()] for each in inputs)
            self._combine_into(output, first, others, COMBINE[op])
            self._table.give_back()
        else:
            self._reduce_scatter(output, input, COMBINE[op])

    def _reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, combine: Combine) -> None:
        """`output` may be this rank's block of `input`."""
        table, rank, width, count = self._table, self._rank, output.itemsize, output.numel()
        source, step = input.data_ptr(), table.cell_bytes // width
        for start in range(0, count, step):
            slots, length = table.next_round(), min(step, count - start)
            for peer in self._others:
                cell = slots.addresses[rank] + peer * table.cell_bytes
                memmove(cell, source + (peer * count + start) * width, length * width)
            cells = slots.views(rank * table.cell_bytes, length, output.dtype)
            mine = input[rank * count + start : rank * count + start + length]
            table.meet()
            self._combine_into(output[start : start + length], mine, [cells[peer] for peer in self._others], combine)

    @staticmethod
    def _combine_into(result: torch.Tensor, first: torch.Tensor, rest: list[torch.Tensor], combine: Combine) -> None:
        for operand in rest:
            first = combine(first, operand, out=result)

    @hookimpl
    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        table, address, total = self._table, tensor.data_ptr(), tensor.nbytes
        table.call = describe("broadcast", tensor.numel(), tensor.dtype, None, self._names[root])
        if (tensors := self._in_place(tensor)) is not None:
            if self._rank != root:
                memmove(address, tensors[root].data_ptr(), total)
            table.give_back()
            return
        for start in range(0, total, table.slot_bytes):
            slot, length = table.next_round().addresses[root], min(table.slot_bytes, total - start)
            if self._rank == root:
                memmove(slot, address + start, length)
            table.meet()
            if self._rank != root:
                memmove(address + start, slot, length)

    @hookimpl
    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        self._table.call = describe("all_gather", input.numel(), input.dtype)
        if (inputs := self._in_place(input)) is None:
            self._gather(output, input)
            return
        for peer, theirs in enumerate(inputs):
            memmove(output.data_ptr() + peer * input.nbytes, theirs.data_ptr(), input.nbytes)
        self._table.give_back()

    @hookimpl
    def gather(self, output: torch.Tensor | None, input: torch.Tensor, root: int) -> None:
        self._table.call = describe("gather", input.numel(), input.dtype, None, self._names[root])
        self._gather(output, input)

    def _gather(self, output: torch.Tensor | None, input: torch.Tensor) -> None:
        table, source, total = self._table, input.data_ptr(), input.nbytes
        for start in range(0, total, table.slot_bytes):
            slots, length = table.next_round().addresses, min(table.slot_bytes, total - start)
            memmove(slots[self._rank], source + start, length)
            table.meet()
            if output is not None:
                target = output.data_ptr() + start
                for peer, slot in enumerate(slots):
                    memmove(target + peer * total, source + start if peer == self._rank else slot, length)

    @hookimpl
    def scatter(self, output: torch.Tensor, input: torch.Tensor | None, root: int) -> None:
        self._table.call = describe("scatter", output.numel(), output.dtype, None, self._names[root])
        ranks, count = range(self._size), output.numel()
        arriving, leaving = [count * (peer == root) for peer in ranks], [count * (input is not None) for _ in ranks]
        self._exchange(output, output[:0] if input is None else input, arriving, leaving)

    @hookimpl
    def all_to_all(
        self, output: torch.Tensor, input: torch.Tensor, output_splits: Sequence[int], input_splits: Sequence[int]
    ) -> None:
        self._table.call = describe("all_to_all", None, input.dtype)
        self._exchange(output, input, output_splits, input_splits)

    def _exchange(
        self, output: torch.Tensor, input: torch.Tensor, output_splits: Sequence[int], input_splits: Sequence[int]
    ) -> None:
        table, rank, size, cell = self._table, self._rank, self._size, self._table.cell_bytes
        targets, sources = _blocks(output, output_splits), _blocks(input, input_splits)
        start, longest = 0, 1
        while start < longest:
            slots = table.next_round()
            for peer in self._others:
                address, length = sources[peer]
                if start < length:
                    memmove(slots.addresses[rank] + peer * cell, address + start, min(cell, length - start))
            if start == 0:
                for peer in range(size):
                    slots.sent[rank * size + peer] = sources[peer][1]
                    slots.expected[peer * size + rank] = targets[peer][1]
                slots.notes[rank] = max((sources[peer][1] for peer in self._others), default=0)
            table.meet()
            if start == 0:
                if slots.sent != slots.expected:  # Of all pairs, so that every rank decides alike.
                    raise self._unequal_splits(slots)
                longest = max(slots.notes)
            for peer in self._others:
                address, length = targets[peer]
                if start < length:
                    memmove(address + start, slots.addresses[peer] + rank * cell, min(cell, length - start))
            start += cell
        memmove(targets[rank][0], *sources[rank])

    def _unequal_splits(self, slots: Slots) -> Exception:
        pairs = zip(itertools.product(self._names, repeat=2), slots.sent, slots.expected, strict=True)
        (sender, receiver), sent, expected = next(pair for pair in pairs if pair[1] != pair[2])
        return ValueError(
            f"the ranks disagree: in all_to_all, rank {sender} sends {sent} bytes to rank {receiver}, "
            f"which expects {expected}"
        )

    @hookimpl
    def barrier(self) -> None:
        self._table.call = describe("barrier", None, None)
        self._table.next_round()
        self._table.meet()

    def _in_place(self, tensor: torch.Tensor) -> list[torch.Tensor] | None:
        return self._table.in_place(tensor) if tensor.nbytes > self._small_bytes else None

    @hookimpl
    def send(self, tensor: torch.Tensor, peer: int) -> None:
        self._table.peers.send(tensor, peer)

    @hookimpl
    def recv(self, tensor: torch.Tensor, peer: int) -> None:
        self._table.peers.recv(tensor, peer)

    @hookimpl
    def mem_allocator(self) -> Allocator:
        return self._table.arena

    @hookimpl
    def abort(self) -> None:
        self._table.peers.interrupt()

    @hookimpl
    def shutdown(self) -> None:
        self._table.peers.close()
        del self._table  # Its segments are unmapped and closed with it.


def _blocks(tensor: torch.Tensor, counts: Sequence[int]) -> list[tuple[int, int]]:
    """Return the address and the length in bytes of each block."""
    lengths = [count * tensor.itemsize for count in counts]
    return list(zip(itertools.accumulate(lengths, initial=tensor.data_ptr()), lengths, strict=False))
