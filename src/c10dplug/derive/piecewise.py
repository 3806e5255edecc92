"""Collectives for a library that takes only so many elements in one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from c10dplug.derive.collectives import Collectives
from c10dplug.derive.wire import Library, Wire
from c10dplug.hookspec import BackendInfo, GroupContext, ReduceOp, hookimpl

#: Bounds the scratch memory of a call whose pieces are not contiguous.
_STAGED_ELEMENTS = 1 << 24


class Piecewise(Collectives):
    """Every rank knows the sizes of a collective, and so cuts it alike. Only all_to_all's sizes are private.

    A collective that is derived from messages is not cut, since the link cuts each message. So it sends the same
    messages whether a rank's blocks are joined or lie apart.
    """

    def __init__(self, info: BackendInfo, context: GroupContext, library: Library, wire: Wire | None) -> None:
        super().__init__(info, context, library, wire)
        assert info.max_count is not None
        self._max_count, self._wire = info.max_count, wire

    def _most(self, like: torch.Tensor) -> int:
        """A dtype that the library lacks goes as bytes."""
        return self._max_count // (1 if like.dtype in self._dtypes else like.itemsize)

    def _cut(self, hook: str, share: torch.Tensor, shares: int, call: Callable[[slice], None]) -> bool:
        """If `shares` such tensors are too many elements, make the call on each piece of one, and return True."""
        most, goes_as_messages = self._most(share), self._wire is not None and not self._has_hook(hook)
        if goes_as_messages or share.numel() * shares <= most:
            return False
        step = max(1, (most if shares == 1 else min(most, _STAGED_ELEMENTS)) // shares)

        def one_after_another() -> None:
            for start in range(0, share.numel(), step):
                call(slice(start, start + step))

        self._then_call(one_after_another)
        return True

    def _collect(self, output: torch.Tensor | None, piece: slice, call: Callable[[torch.Tensor | None], None]) -> None:
        if output is None:
            return call(None)
        columns = output.view(self.size, -1)[:, piece]
        call(joined := columns.new_empty(columns.numel()))
        columns.copy_(joined.view_as(columns))

    def _columns(self, tensor: torch.Tensor, piece: slice) -> torch.Tensor:
        return tensor.view(self.size, -1)[:, piece].contiguous().view(-1)

    @hookimpl
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp) -> None:
        whole = super().all_reduce
        if not self._cut("all_reduce", tensor, 1, lambda piece: whole(tensor[piece], op)):
            whole(tensor, op)

    @hookimpl
    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int) -> None:
        whole = super().reduce
        if not self._cut("reduce", tensor, 1, lambda piece: whole(tensor[piece], op, root)):
            whole(tensor, op, root)

    @hookimpl
    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        whole = super().broadcast
        if not self._cut("broadcast", tensor, 1, lambda piece: whole(tensor[piece], root)):
            whole(tensor, root)

    @hookimpl
    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp) -> None:
        whole = super().reduce_scatter

        def reduce_scatter(piece: slice) -> None:
            whole(output[piece], self._columns(input, piece), op)

        if not self._cut("reduce_scatter", output, self.size, reduce_scatter):
            whole(output, input, op)

    @hookimpl
    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        whole = super().all_gather

        def gather(piece: slice) -> None:
            self._collect(output, piece, lambda joined: whole(joined, input[piece]))  # type: ignore[arg-type]

        if not self._cut("all_gather", input, self.size, gather):
            whole(output, input)

    @hookimpl
    def gather(self, output: torch.Tensor | None, input: torch.Tensor, root: int) -> None:
        whole = super().gather

        def gather(piece: slice) -> None:
            self._collect(output, piece, lambda joined: whole(joined, input[piece], root))

        if not self._cut("gather", input, self.size, gather):
            whole(output, input, root)

    @hookimpl
    def scatter(self, output: torch.Tensor, input: torch.Tensor | None, root: int) -> None:
        whole = super().scatter

        def scatter(piece: slice) -> None:
            whole(output[piece], None if input is None else self._columns(input, piece), root)

        if not self._cut("scatter", output, self.size, scatter):
            whole(output, input, root)

    @hookimpl
    def all_to_all(
        self, output: torch.Tensor, input: torch.Tensor, output_splits: Sequence[int], input_splits: Sequence[int]
    ) -> None:
        whole, most = super().all_to_all, self._most(input) // self.size
        fits = max(*output_splits, *input_splits) <= most
        if not self._has_hook("all_to_all") or (fits and self._wire is not None):
            return whole(output, input, output_splits, input_splits)
        outputs, inputs = output.split_with_sizes(list(output_splits)), input.split_with_sizes(list(input_splits))

        def exchange(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
            counts = [len(target) for target in targets]
            whole(joined := output.new_empty(sum(counts)), torch.cat(list(sources)), counts, list(map(len, sources)))
            for target, block in zip(targets, joined.split_with_sizes(counts), strict=True):
                target.copy_(block)

        def rest_as_messages() -> None:
            """Both ends of a block know that it is too long, so no other rank has to."""
            assert self._wire is not None
            exchange([block[:most] for block in outputs], [block[:most] for block in inputs])
            outputs[self.rank][most:].copy_(inputs[self.rank][most:])
            peers = [peer for peer in range(self.size) if peer != self.rank]
            self._wire.exchange(*([(self._movable(each[p][most:]), p) for p in peers] for each in (inputs, outputs)))

        def in_rounds() -> None:
            self.all_reduce(longest := torch.tensor([max(input_splits)], device=input.device), ReduceOp.MAX)
            for start in range(0, int(longest), most):
                exchange(*([block[start : start + most] for block in each] for each in (outputs, inputs)))

        self._then_call(in_rounds if self._wire is None else rest_as_messages)

    def try_all_gather_uneven(self, tensor: torch.Tensor, counts: Sequence[int]) -> bool:
        return tensor.numel() <= self._most(tensor) and super().try_all_gather_uneven(tensor, counts)

    def try_reduce_scatter_uneven(
        self, output: torch.Tensor, input: torch.Tensor, counts: Sequence[int], op: ReduceOp
    ) -> bool:
        return input.numel() <= self._most(input) and super().try_reduce_scatter_uneven(output, input, counts, op)
