"""Collectives for a plugin with no sends and receives. They move more bytes, in pieces that bound scratch memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch

from c10dplug.derive.arithmetic import COMBINE_ALIKE
from c10dplug.derive.wire import Library, as_bytes
from c10dplug.errors import PluginError
from c10dplug.hookspec import ReduceOp
from c10dplug.signatures import SIGNATURE_BYTES

SCRATCH_BYTES = 8 * 1024 * 1024


class Basis(Protocol):
    """The group's collectives. Building on them puts a plugin's own all_reduce or broadcast to use."""

    rank: int
    size: int

    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None: ...
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp) -> None: ...
    def broadcast(self, tensor: torch.Tensor, root: int) -> None: ...


class OverAllGather:
    def __init__(self, basis: Basis, scratch_bytes: int = SCRATCH_BYTES, library: Library | None = None) -> None:
        self._library = library
        self._basis, self._rank, self._size = basis, basis.rank, basis.size
        self._scratch_bytes = scratch_bytes

    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        raise PluginError("hook all_gather declined, and there is no send and recv to derive it from")

    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp) -> None:
        for piece in self._pieces(tensor):
            result = tensor[piece]
            first, *others = self._gathered(result)
            for row in others:
                COMBINE_ALIKE[op](first, row, out=first)
            result.copy_(first)

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        for piece in self._pieces(tensor):
            rows = self._gathered(tensor[piece])
            if self._rank != root:
                tensor[piece].copy_(rows[root])

    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int) -> None:
        for piece in self._pieces(tensor):
            self._basis.all_reduce(tensor[piece] if self._rank == root else tensor[piece].clone(), op)

    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp) -> None:
        for piece in self._pieces(output):
            rows = input.view(self._size, -1)[:, piece].clone(memory_format=torch.contiguous_format)
            self._basis.all_reduce(rows.view(-1), op)
            output[piece].copy_(rows[self._rank])

    def gather(self, output: torch.Tensor | None, input: torch.Tensor, root: int) -> None:
        for piece in self._pieces(input):
            rows = self._gathered(input[piece])
            if output is not None:
                output.view(self._size, -1)[:, piece].copy_(rows)

    def scatter(self, output: torch.Tensor, input: torch.Tensor | None, root: int) -> None:
        for piece in self._pieces(output):
            rows = output.new_zeros(self._size, output[piece].numel())
            if input is not None:
                rows.copy_(input.view(self._size, -1)[:, piece])
            self._basis.broadcast(rows.view(-1), root)
            output[piece].copy_(rows[self._rank])

    def all_to_all(
        self, output: torch.Tensor, input: torch.Tensor, output_splits: Sequence[int], input_splits: Sequence[int]
    ) -> None:
        splits = self._gathered(torch.tensor(input_splits, dtype=torch.int64, device=input.device)).tolist()
        arriving = [row[self._rank] for row in splits]
        if arriving != list(output_splits):
            raise ValueError(f"the peers send {arriving} elements, and this rank expects {list(output_splits)}")
        starts = [sum(row[: self._rank]) for row in splits]
        blocks = output.split_with_sizes(output_splits)
        for piece in self._pieces(input, max(map(sum, splits))):
            padded = input.new_zeros(piece.stop - piece.start)
            padded[: input[piece].numel()].copy_(input[piece])
            for row, block, start in zip(self._gathered(padded), blocks, starts, strict=True):
                low, high = max(start, piece.start), min(start + block.numel(), piece.stop)
                if low < high:
                    block[low - start : high - start].copy_(row[low - piece.start : high - piece.start])

    def barrier(self, token: torch.Tensor) -> None:
        self._gathered(token)

    def _gathered(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a row from each rank. The call's signature travels in front of its first."""
        if self._library is None or (signature := self._library.signature_to_send(tensor.device)) is None:
            return self._rows(tensor)
        signed = signature.new_empty(SIGNATURE_BYTES + tensor.nbytes)
        signed[:SIGNATURE_BYTES].copy_(signature)
        signed[SIGNATURE_BYTES:].copy_(as_bytes(tensor))
        rows = self._rows(signed.view(tensor.dtype))
        self._library.compare(rows.view(torch.uint8)[:, :SIGNATURE_BYTES])
        return rows[:, SIGNATURE_BYTES // tensor.itemsize :]

    def _rows(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.new_empty(self._size, tensor.numel())
        self._basis.all_gather(rows.view(-1), tensor)
        return rows

    def _pieces(self, tensor: torch.Tensor, numel: int | None = None) -> Iterator[slice]:
        numel = tensor.numel() if numel is None else numel
        length = max(1, self._scratch_bytes // (self._size * tensor.element_size()))
        return (slice(start, min(start + length, numel)) for start in range(0, numel, length))
