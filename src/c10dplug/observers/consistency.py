"""An observer that compares each collective across the ranks before it runs, and names the ranks that differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Sequence

import torch

from c10dplug import GroupContext, ReduceOp, hookimpl

AllGather = Callable[[torch.Tensor, torch.Tensor], None]
Wrapper = Generator[None, object, object]

_WIDTH = 128  # Bytes for a call's description. One width for all calls lets different collectives meet.


@hookimpl
def create_observer(context: GroupContext, all_gather: AllGather) -> Consistency:
    return Consistency(context, all_gather)


class Consistency:
    def __init__(self, context: GroupContext, all_gather: AllGather) -> None:
        self._ranks, self._device, self._all_gather = context.global_ranks, context.device, all_gather

    @hookimpl(wrapper=True)
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp) -> Wrapper:
        self._compare(f"all_reduce({_describe(tensor)}, {op.name})")
        return (yield)

    @hookimpl(wrapper=True)
    def broadcast(self, tensor: torch.Tensor, root: int) -> Wrapper:
        self._compare(f"broadcast({_describe(tensor)}, root={root})")
        return (yield)

    @hookimpl(wrapper=True)
    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int) -> Wrapper:
        self._compare(f"reduce({_describe(tensor)}, {op.name}, root={root})")
        return (yield)

    @hookimpl(wrapper=True)
    def all_gather(self, input: torch.Tensor) -> Wrapper:
        self._compare(f"all_gather({_describe(input)})")
        return (yield)

    @hookimpl(wrapper=True)
    def reduce_scatter(self, input: torch.Tensor, op: ReduceOp) -> Wrapper:
        self._compare(f"reduce_scatter({_describe(input)}, {op.name})")
        return (yield)

    @hookimpl(wrapper=True)
    def all_to_all(self, input: torch.Tensor, output_splits: Sequence[int], input_splits: Sequence[int]) -> Wrapper:
        self._compare(f"all_to_all({input.dtype})")
        splits = self._gathered(torch.tensor([input_splits, output_splits], device=self._device))
        for sender, receiver in (splits[:, 0] != splits[:, 1].t()).nonzero().tolist():
            raise ValueError(
                f"ranks disagree on all_to_all: rank {self._ranks[sender]} sends {splits[sender, 0, receiver]} "
                f"elements to rank {self._ranks[receiver]}, which expects {splits[receiver, 1, sender]}"
            )
        return (yield)

    @hookimpl(wrapper=True)
    def gather(self, input: torch.Tensor, root: int) -> Wrapper:
        self._compare(f"gather({_describe(input)}, root={root})")
        return (yield)

    @hookimpl(wrapper=True)
    def scatter(self, output: torch.Tensor, root: int) -> Wrapper:
        self._compare(f"scatter({_describe(output)}, root={root})")
        return (yield)

    @hookimpl(wrapper=True)
    def barrier(self) -> Wrapper:
        self._compare("barrier()")
        return (yield)

    def _compare(self, call: str) -> None:
        mine = torch.tensor(list(call.encode().ljust(_WIDTH)), dtype=torch.uint8, device=self._device)
        calls = [bytes(row).decode(errors="replace").rstrip() for row in self._gathered(mine).tolist()]
        usual = Counter(calls).most_common(1)[0][0]
        odd = [
            f"rank {rank} called {theirs}" for rank, theirs in zip(self._ranks, calls, strict=True) if theirs != usual
        ]
        if odd:
            raise ValueError(f"ranks disagree: {'; '.join(odd)}, and the others {usual}")

    def _gathered(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.new_empty(len(self._ranks), *tensor.shape)
        self._all_gather(rows.view(-1), tensor.view(-1))
        return rows.cpu()


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.numel()} x {tensor.dtype}"
