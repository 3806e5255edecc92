"""Collectives over sends and receives: logarithmic steps for small messages, and rings for large ones.

Each element of a reduction is either computed on one rank and copied, or computed from the same operands in the same
order everywhere, so all ranks get the same bits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch

from c10dplug.derive.arithmetic import COMBINE, COMBINE_ALIKE, Combine
from c10dplug.derive.wire import Wire
from c10dplug.hookspec import ReduceOp

SMALL_BYTES = 256 * 1024  # Up to here the number of steps matters more than the bytes.
SMALL_BLOCK_BYTES = 32 * 1024  # And in a large group, up to so much for each rank.
PACKET_BYTES = 1024  # Between hosts, more than this is not worth sending twice.
SEGMENT_BYTES = 2 * 1024 * 1024  # Scratch memory is a few segments, whatever the tensor.
FAN_OUT = 4  # The number of peers that a rank deals with in one step.


class OverP2P:
    def __init__(
        self,
        wire: Wire,
        small_bytes: int | None = None,
        segment_bytes: int = SEGMENT_BYTES,
        crosses_hosts: bool = False,
    ) -> None:
        """With `crosses_hosts`, it takes more steps where that spares bytes."""
        self._exchange, self._crosses_hosts = wire.exchange, crosses_hosts
        self._rank, self._size = wire.rank, wire.size
        self._left, self._right = (wire.rank - 1) % wire.size, (wire.rank + 1) % wire.size
        self._small_bytes = max(SMALL_BYTES, wire.size * SMALL_BLOCK_BYTES) if small_bytes is None else small_bytes
        self._segment_bytes, self._few = segment_bytes, wire.size <= FAN_OUT
        # Recursive doubling sends the whole tensor in every step. Between two ranks, that is the least possible.
        repeats_cheaply = not crosses_hosts or wire.size == 2
        self._doubling_bytes = min(self._small_bytes, SMALL_BYTES if repeats_cheaply else PACKET_BYTES)
        self._tree_bytes = min(self._small_bytes, SMALL_BYTES)  # A tree's root has the whole tensor in every step.
        self._fans_out = self._few and repeats_cheaply

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp) -> None:
        if tensor.nbytes <= self._doubling_bytes:
            self._recursive_doubling(tensor, COMBINE_ALIKE[op])
            return
        if tensor.nbytes <= self._small_bytes:
            counts = list(map(len, blocks := tensor.tensor_split(self._size)))
            self._bruck_reduce(blocks[self._rank], tensor, counts, COMBINE[op])
            self.all_gather_uneven(tensor, counts)
            return
        for segment in self._segments(tensor, self._size):
            blocks = segment.tensor_split(self._size)
            self._ring_reduce(blocks, blocks[self._rank], COMBINE[op])
            self.spread(blocks)

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        if tensor.nbytes > self._tree_bytes and not self._fans_out:
            blocks = tensor.tensor_split(self._size)
            self._fan_out(blocks, blocks[self._rank], root)
            self.spread(blocks, skip=root)
        elif self._fans_out:
            self._fan_out([tensor] * self._size, tensor, root)
        else:
            parent, children = self._tree(root)
            if parent is not None:
                self._exchange((), [(tensor, parent)])
            for child, _, _ in reversed(children):
                self._exchange([(tensor, child)], ())

    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int) -> None:
        if tensor.nbytes <= self._tree_bytes:
            self._tree_reduce(tensor, COMBINE[op], root)
            return
        for segment in self._segments(tensor, self._size):
            blocks = segment.tensor_split(self._size)
            mine = blocks[root] if self._rank == root else torch.empty_like(blocks[self._rank])
            self._ring_reduce(blocks, mine, COMBINE[op])
            self._fan_in(blocks, mine, root)

    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        count = input.numel()
        if (mine := output[self._rank * count :][:count]).data_ptr() != input.data_ptr():
            mine.copy_(input)
        self.all_gather_uneven(output, [count] * self._size)

    def all_gather_uneven(self, tensor: torch.Tensor, counts: Sequence[int]) -> None:
        """This rank's block is filled already."""
        if tensor.nbytes <= self._small_bytes and not self._few:
            self._bruck_gather(tensor, counts)
        else:
            self.spread(tensor.split_with_sizes(counts))

    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp) -> None:
        if input.nbytes <= self._doubling_bytes and self._size > 2 and not self._crosses_hosts:
            total = input.clone()
            self._recursive_doubling(total, COMBINE[op])
            output.copy_(total.view(self._size, -1)[self._rank])
        else:
            self.reduce_scatter_uneven(output, input, [output.numel()] * self._size, op)

    def reduce_scatter_uneven(
        self, output: torch.Tensor, input: torch.Tensor, counts: Sequence[int], op: ReduceOp
    ) -> None:
        if self._size == 1 or (input.nbytes <= self._small_bytes and self._size > 2):
            self._bruck_reduce(output, input, counts, COMBINE[op])
        else:
            self.reduce_scatter_blocks(output, input.split_with_sizes(counts), op)

    def goes_by_blocks(self, block: torch.Tensor) -> bool:
        """Say whether all-gather and reduce-scatter send such blocks one by one, as they do when they are large."""
        return block.nbytes * self._size > self._small_bytes

    def reduce_scatter_blocks(self, output: torch.Tensor, blocks: Sequence[torch.Tensor], op: ReduceOp) -> None:
        length = max(1, self._segment_bytes // output.itemsize)
        if (longest := max(map(len, blocks))) <= length:
            return self._ring_reduce(blocks, output, COMBINE[op])
        for piece in (slice(start, start + length) for start in range(0, longest, length)):
            self._ring_reduce([block[piece] for block in blocks], output[piece], COMBINE[op])

    def all_to_all(
        self, output: torch.Tensor, input: torch.Tensor, output_splits: Sequence[int], input_splits: Sequence[int]
    ) -> None:
        # No rank knows the others' sizes, so none can choose a logarithmic route for everyone.
        incoming, outgoing = output.split_with_sizes(output_splits), input.split_with_sizes(input_splits)
        incoming[self._rank].copy_(outgoing[self._rank])
        targets = [(self._rank + shift) % self._size for shift in range(1, self._size)]
        self._exchange([(outgoing[r], r) for r in targets], [(incoming[r], r) for r in reversed(targets)])

    def gather(self, output: torch.Tensor | None, input: torch.Tensor, root: int) -> None:
        if not self._goes_by_tree(input):
            blocks = () if output is None else output.chunk(self._size)
            if blocks:
                blocks[root].copy_(input)
            self._fan_in(blocks, input, root)
            return
        parent, children = self._tree(root)
        rows = input.new_empty(children[-1][2] if children else 1, input.numel())
        rows[0].copy_(input)
        for child, start, stop in children:
            self._exchange((), [(rows[start:stop].view(-1), child)])
        if output is not None:
            _rotate(output, rows.view(-1), root * input.numel())
        elif parent is not None:
            self._exchange([(rows.view(-1), parent)], ())

    def scatter(self, output: torch.Tensor, input: torch.Tensor | None, root: int) -> None:
        if not self._goes_by_tree(output):
            blocks = () if input is None else input.chunk(self._size)
            if blocks:
                output.copy_(blocks[root])
            self._fan_out(blocks, output, root)
            return
        parent, children = self._tree(root)
        rows = output.new_empty(children[-1][2] if children else 1, output.numel())
        if input is not None:
            _rotate(rows.view(-1), input, (self._size - root) * output.numel())
        elif parent is not None:
            self._exchange((), [(rows.view(-1), parent)])
        for child, start, stop in reversed(children):
            self._exchange([(rows[start:stop].view(-1), child)], ())
        output.copy_(rows[0])

    def _goes_by_tree(self, block: torch.Tensor) -> bool:
        """A tree sends a block several times on its way."""
        return block.nbytes * self._size <= self._small_bytes and not self._few and not self._crosses_hosts

    def barrier(self, token: torch.Tensor) -> None:
        received = torch.empty_like(token)
        for distance in self._powers_of_two():
            ahead, behind = (self._rank + distance) % self._size, (self._rank - distance) % self._size
            self._exchange([(token, ahead)], [(received, behind)])

    def _recursive_doubling(self, tensor: torch.Tensor, combine: Combine) -> None:
        rank = self._rank
        core = 1 << self._size.bit_length() - 1
        if rank >= core:  # Ranks beyond the largest power of two hand their share to a partner inside it.
            self._exchange([(tensor, rank - core)], ())
            self._exchange((), [(tensor, rank - core)])
            return
        theirs = torch.empty_like(tensor)
        has_partner = rank + core < self._size
        if has_partner:
            self._exchange((), [(theirs, rank + core)])
            combine(tensor, theirs, out=tensor)
        distance = 1
        while distance < core:
            peer = rank ^ distance
            self._exchange([(tensor, peer)], [(theirs, peer)])
            combine(*((tensor, theirs) if rank < peer else (theirs, tensor)), out=tensor)
            distance *= 2
        if has_partner:
            self._exchange([(tensor, rank + core)], ())

    def _ring_reduce(self, blocks: Sequence[torch.Tensor], result: torch.Tensor, combine: Combine) -> None:
        """Reduce this rank's block into `result`, which may be that block. The other blocks stay unchanged."""
        scratch = [torch.empty_like(max(blocks, key=len)) for _ in range(min(2, self._size - 1))]
        partial = blocks[self._left]
        for step in range(self._size - 1):
            block = blocks[(self._rank - 2 - step) % self._size]
            received = scratch[step % 2][: block.numel()]
            self._exchange([(partial, self._right)], [(received, self._left)])
            partial = result if step == self._size - 2 else received
            combine(received, block, out=partial)

    def spread(self, blocks: Sequence[torch.Tensor], skip: int | None = None) -> None:
        """Give every rank every rank's block. The rank `skip` has them all already."""
        if self._few and skip is None:
            peers = [(self._rank + shift) % self._size for shift in range(1, self._size)]
            self._exchange([(blocks[self._rank], r) for r in peers], [(blocks[r], r) for r in peers])
            return
        for step in range(self._size - 1):
            sends = [] if self._right == skip else [(blocks[(self._rank - step) % self._size], self._right)]
            receives = [] if self._rank == skip else [(blocks[(self._left - step) % self._size], self._left)]
            self._exchange(sends, receives)

    def _bruck_gather(self, tensor: torch.Tensor, counts: Sequence[int]) -> None:
        start, ends = sum(counts[: self._rank]), self._rotated_ends(counts)
        rotated = torch.empty_like(tensor)
        rotated[: ends[1]].copy_(tensor[start : start + ends[1]])
        for distance in self._powers_of_two():
            blocks = min(distance, self._size - distance)
            self._exchange(
                [(rotated[: ends[blocks]], (self._rank - distance) % self._size)],
                [(rotated[ends[distance] : ends[distance + blocks]], (self._rank + distance) % self._size)],
            )
        _rotate(tensor, rotated, start)

    def _bruck_reduce(self, output: torch.Tensor, input: torch.Tensor, counts: Sequence[int], combine: Combine) -> None:
        """The steps of `_bruck_gather`, backwards."""
        rotated, ends = torch.empty_like(input), self._rotated_ends(counts)
        _rotate(rotated, input, sum(counts[self._rank :]))
        for distance in reversed(list(self._powers_of_two())):
            blocks = min(distance, self._size - distance)
            theirs = torch.empty_like(kept := rotated[: ends[blocks]])
            self._exchange(
                [(rotated[ends[distance] : ends[distance + blocks]], (self._rank + distance) % self._size)],
                [(theirs, (self._rank - distance) % self._size)],
            )
            combine(kept, theirs, out=kept)
        output.copy_(rotated[: ends[1]])

    def _rotated_ends(self, counts: Sequence[int]) -> list[int]:
        """Say where the first 0, 1, 2... blocks end, if this rank's comes first."""
        return [0, *accumulate([*counts[self._rank :], *counts[: self._rank]])]

    def _tree_reduce(self, tensor: torch.Tensor, combine: Combine, root: int) -> None:
        parent, children = self._tree(root)
        partial = tensor.clone() if children and parent is not None else tensor
        theirs = torch.empty_like(tensor)
        for child, _, _ in children:
            self._exchange((), [(theirs, child)])
            combine(partial, theirs, out=partial)
        if parent is not None:
            self._exchange([(partial, parent)], ())

    def _fan_out(self, blocks: Sequence[torch.Tensor], mine: torch.Tensor, root: int) -> None:
        if self._rank != root:
            self._exchange((), [(mine, root)])
            return
        for shifts in self._shifts():
            self._exchange([(blocks[r], r) for r in ((root + shift) % self._size for shift in shifts)], ())

    def _fan_in(self, blocks: Sequence[torch.Tensor], mine: torch.Tensor, root: int) -> None:
        if self._rank != root:
            self._exchange([(mine, root)], ())
            return
        for shifts in self._shifts():
            self._exchange((), [(blocks[r], r) for r in ((root + shift) % self._size for shift in shifts)])

    def _tree(self, root: int) -> tuple[int | None, list[tuple[int, int, int]]]:
        """Return this rank's parent in the binomial tree, and each child with its subtree's offsets from this rank."""
        position = (self._rank - root) % self._size
        children: list[tuple[int, int, int]] = []
        for distance in self._powers_of_two():
            if position & distance:
                return (self._rank - distance) % self._size, children
            if position + distance < self._size:
                stop = min(2 * distance, self._size - position)
                children.append(((self._rank + distance) % self._size, distance, stop))
        return None, children

    def _powers_of_two(self) -> Iterator[int]:
        return (1 << bit for bit in range((self._size - 1).bit_length()))

    def _shifts(self) -> Iterator[range]:
        step = self._size if self._crosses_hosts else FAN_OUT  # There each step waits for the link.
        return (range(first, min(first + step, self._size)) for first in range(1, self._size, step))

    def _segments(self, tensor: torch.Tensor, blocks: int) -> Sequence[torch.Tensor]:
        length = max(1, self._segment_bytes // tensor.element_size()) * blocks
        return (tensor,) if tensor.numel() <= length else tensor.split(length)


def _rotate(target: torch.Tensor, source: torch.Tensor, shift: int) -> None:
    rest = source.numel() - shift
    target[shift:].copy_(source[:rest])
    target[:shift].copy_(source[rest:])
