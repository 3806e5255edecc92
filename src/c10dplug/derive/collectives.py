"""Every collective on every dtype and op: the plugin's hook where it fits, and a derivation where it does not."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import torch

from c10dplug.derive.arithmetic import PIECE_ELEMENTS, Recoding, pieces, recode
from c10dplug.derive.over_all_gather import OverAllGather
from c10dplug.derive.over_hosts import derived_for
from c10dplug.derive.wire import Library, Wire, as_bytes
from c10dplug.hookspec import BackendInfo, GroupContext, ReduceOp, hookimpl


class Collectives:
    """Takes tensors as the hooks do, and is what observers wrap.

    Each method calls at most one hook itself. What follows goes through `then` or `then_call`, so that it works in a
    batch, and while the hook's handle is left for later.
    """

    def __init__(self, info: BackendInfo, context: GroupContext, library: Library, wire: Wire | None) -> None:
        self.rank, self.size = context.rank, context.size
        self._device = context.device
        self._dtypes = frozenset(info.dtypes)
        self._native = {(dtype, op) for dtype in info.dtypes for op in info.reduce_ops}
        self._native -= {(dtype, ReduceOp.AVG) for dtype in info.dtypes if not dtype.is_floating_point}
        self._try_hook, self._then, self._then_call = library.try_hook, library.then, library.then_call
        self._has_hook, self._over_p2p = library.has, None if wire is None else derived_for(wire, context.hosts)
        self._derived = self._over_p2p or OverAllGather(self, library=library)
        self._streams, self._takes_signature = info.streams, library.takes_signature

    def is_native(self, hook: str, dtype: torch.dtype | None, op: ReduceOp | None) -> bool:
        """Say whether tensors that are not empty go to this hook as they are."""
        is_known = dtype is None or dtype in self._dtypes if op is None else (dtype, op) in self._native
        return is_known and self._has_hook(hook)

    @hookimpl
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp) -> None:
        if not tensor.numel():
            return self._take_turn("all_reduce")
        if (tensor.dtype, op) in self._native and self._try_hook("all_reduce", tensor, op):
            return
        if recoding := recode(tensor.dtype, op, self.size):
            self._in_pieces(recoding, tensor, 1, lambda piece: self._recoded_all_reduce(recoding, tensor[piece]))
        elif self.size > 1:
            self._then_call(lambda: self._derived.all_reduce(tensor, op))

    @hookimpl
    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int) -> None:
        if not tensor.numel():
            return self._take_turn("reduce")
        if (tensor.dtype, op) in self._native and self._try_hook("reduce", tensor, op, root):
            return
        if recoding := recode(tensor.dtype, op, self.size):
            self._in_pieces(recoding, tensor, 1, lambda piece: self._recoded_reduce(recoding, tensor[piece], root))
        elif self.size > 1:
            self._then_call(lambda: self._derived.reduce(tensor, op, root))

    @hookimpl
    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp) -> None:
        if not output.numel():
            return self._take_turn("reduce_scatter")
        if (input.dtype, op) in self._native and self._try_hook("reduce_scatter", output, input, op):
            return
        if recoding := recode(input.dtype, op, self.size):
            rows = input.view(self.size, -1)
            self._in_pieces(
                recoding,
                output,
                self.size,
                lambda piece: self._recoded_reduce_scatter(recoding, output[piece], rows[:, piece].reshape(-1)),
            )
        elif self.size > 1:
            self._then_call(lambda: self._derived.reduce_scatter(output, input, op))
        else:
            output.copy_(input)

    @hookimpl
    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        if not tensor.numel():
            return self._take_turn("broadcast")
        data = self._movable(tensor)
        if not self._try_hook("broadcast", data, root):
            self._then_call(lambda: self._derived.broadcast(data, root))

    @hookimpl
    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        if not input.numel():
            return self._take_turn("all_gather")
        target, source = self._movable(output), self._movable(input)
        if not self._try_hook("all_gather", target, source):
            self._then_call(lambda: self._derived.all_gather(target, source))

    @hookimpl
    def all_to_all(
        self, output: torch.Tensor, input: torch.Tensor, output_splits: Sequence[int], input_splits: Sequence[int]
    ) -> None:
        if input.dtype not in self._dtypes:
            output_splits = [count * input.element_size() for count in output_splits]
            input_splits = [count * input.element_size() for count in input_splits]
        arguments = self._movable(output), self._movable(input), output_splits, input_splits
        if not self._try_hook("all_to_all", *arguments):
            self._then_call(lambda: self._derived.all_to_all(*arguments))

    @hookimpl
    def gather(self, output: torch.Tensor | None, input: torch.Tensor, root: int) -> None:
        if not input.numel():
            return self._take_turn("gather")
        target, source = None if output is None else self._movable(output), self._movable(input)
        if not self._try_hook("gather", target, source, root):
            self._then_call(lambda: self._derived.gather(target, source, root))

    @hookimpl
    def scatter(self, output: torch.Tensor, input: torch.Tensor | None, root: int) -> None:
        if not output.numel():
            return self._take_turn("scatter")
        target, source = self._movable(output), None if input is None else self._movable(input)
        if not self._try_hook("scatter", target, source, root):
            self._then_call(lambda: self._derived.scatter(target, source, root))

    @hookimpl
    def barrier(self) -> None:
        if not self._try_hook("barrier"):
            self._then_call(self._derived_barrier)

    def _take_turn(self, hook: str) -> None:
        """Hooks get no empty tensor. Were the call skipped, a peer's that is not empty would meet the next one."""
        if self.size == 1 or (self._streams and self._has_hook(hook)):  # Such a library skips it itself, as NCCL does.
            return
        if self._over_p2p is None or self._takes_signature("barrier"):
            self.barrier()
        else:
            self._then_call(self._derived_barrier)

    def _derived_barrier(self) -> None:
        self._derived.barrier(torch.zeros(1, dtype=torch.uint8, device=self._device))

    # These have to be called from `then_call`. If they return False, the caller goes root by root.

    def try_all_gather_uneven(self, tensor: torch.Tensor, counts: Sequence[int]) -> bool:
        scale = 1 if tensor.dtype in self._dtypes else tensor.itemsize
        return self._try_hook("all_gather_uneven", self._movable(tensor), [count * scale for count in counts])

    def try_reduce_scatter_uneven(
        self, output: torch.Tensor, input: torch.Tensor, counts: Sequence[int], op: ReduceOp
    ) -> bool:
        return (input.dtype, op) in self._native and self._try_hook("reduce_scatter_uneven", output, input, counts, op)

    # Messages can go straight to and from the tensors of a list, which a hook would need joined.

    def takes_blocks(self, name: str, block: torch.Tensor, op: ReduceOp = ReduceOp.MAX) -> bool:
        """Say whether the same messages would be sent for blocks like this one, were they joined."""
        if self._over_p2p is None or self._has_hook(name) or not self._over_p2p.goes_by_blocks(block):
            return False
        return name == "all_gather" or recode(block.dtype, op, self.size) is None

    def all_gather_blocks(self, blocks: Sequence[torch.Tensor]) -> None:
        """This rank's block is filled already."""
        over_p2p, movable = self._over_p2p, [self._movable(block) for block in blocks]
        assert over_p2p is not None
        self._then_call(lambda: over_p2p.spread(movable))

    def reduce_scatter_blocks(self, output: torch.Tensor, blocks: Sequence[torch.Tensor], op: ReduceOp) -> None:
        over_p2p = self._over_p2p
        assert over_p2p is not None
        self._then_call(lambda: over_p2p.reduce_scatter_blocks(output, blocks, op))

    def _in_pieces(self, recoding: Recoding, tensor: torch.Tensor, blocks: int, run: Callable[[slice], None]) -> None:
        def one_after_another() -> None:
            for piece in pieces(tensor.numel(), blocks):
                run(piece)

        if tensor.numel() * blocks > PIECE_ELEMENTS and recoding.copies(tensor):
            self._then_call(one_after_another)
        else:
            run(slice(None))

    def _recoded_all_reduce(self, recoding: Recoding, tensor: torch.Tensor) -> None:
        encoded = recoding.encode(tensor)
        self.all_reduce(encoded, recoding.op)
        self._then(lambda: recoding.store(encoded, tensor))

    def _recoded_reduce(self, recoding: Recoding, tensor: torch.Tensor, root: int) -> None:
        encoded = recoding.encode(tensor)
        self.reduce(encoded, recoding.op, root)
        if self.rank == root:
            self._then(lambda: recoding.store(encoded, tensor))

    def _recoded_reduce_scatter(self, recoding: Recoding, output: torch.Tensor, input: torch.Tensor) -> None:
        encoded = recoding.encode(output)
        self.reduce_scatter(encoded, recoding.encode(input), recoding.op)
        self._then(lambda: recoding.store(encoded, output))

    def _movable(self, tensor: torch.Tensor) -> torch.Tensor:
        return movable(tensor, self._dtypes)


def movable(tensor: torch.Tensor, dtypes: Collection[torch.dtype]) -> torch.Tensor:
    return tensor if tensor.dtype in dtypes else as_bytes(tensor)
