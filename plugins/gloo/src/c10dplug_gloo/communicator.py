"""Gloo's sends and receives, and those of its collectives that are right and fast."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from c10dplug import GroupContext, Handle, ReduceOp, hookimpl
from c10dplug.kits import NativeCommunicator
from c10dplug_gloo.scheduling import threads_that_do_not_preempt
from c10dplug_gloo.waiting import Waits

_SMALL_BYTES = 256 * 1024
_FEW_RANKS = 4


class GlooCommunicator(NativeCommunicator):
    """Gloo hands each collective to a worker thread, and sends and receives run on the caller's.

    So the derived collectives win wherever a step costs more than its bytes. docs/performance.md has the figures.
    """

    def __init__(self, context: GroupContext) -> None:
        gloo: Any = dist.ProcessGroupGloo
        if context.options is not None and not isinstance(context.options, gloo._Options):
            raise TypeError(f"plug-gloo takes ProcessGroupGloo._Options as pg_options, not {context.options!r}")
        has_devices = context.options is not None and context.options._devices  # Gloo refuses options with none.
        with threads_that_do_not_preempt():
            backend = gloo(
                context.store, context.rank, context.size, context.options if has_devices else context.timeout
            )
        backend.barrier().wait()  # A rank that left at once would break the handshake of one that is still connecting.
        super().__init__(context, backend)
        self._waits = Waits(self.operation_timeout)

    def _handle(self, work: Any) -> Handle:
        return _Collective(work, self._waits)

    reduce = None  # type: ignore[assignment]  # Gloo leaves partial sums in the inputs of the other ranks.
    reduce_scatter = None  # type: ignore[assignment]  # Gloo all-reduces a copy of the whole input.
    all_gather = None  # type: ignore[assignment]  # Gloo gathers into a copy of the output.
    broadcast = None  # type: ignore[assignment]

    @hookimpl
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp, async_op: bool) -> Any:
        if tensor.nbytes > _SMALL_BYTES:  # Gloo's ring adds one segment while the next is in flight.
            return super().all_reduce(tensor, op, async_op)
        if self.context.size != 2:
            return NotImplemented
        return _PairReduction(self.backend, tensor, op, self.context.rank, self._waits)

    @hookimpl
    def all_to_all(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        async_op: bool,
    ) -> Any:
        if self.context.size <= _FEW_RANKS:  # With more, the derived one takes several steps.
            return NotImplemented
        return super().all_to_all(output, input, output_splits, input_splits, async_op)

    @hookimpl
    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Handle:
        return _Transfer(self.backend.send([tensor], peer, tag), self._waits)

    @hookimpl
    def recv(self, tensor: torch.Tensor, peer: int | None, tag: int) -> Handle:
        if peer is None:
            return _Transfer(self.backend.recv_anysource([tensor], tag), self._waits, from_any=True)
        return _Transfer(self.backend.recv([tensor], peer, tag), self._waits)

    @hookimpl
    def abort(self) -> None:
        # Gloo's own abort does nothing, but when a receive times out it closes every connection and fails their calls.
        # A receive from a peer that is already gone raises instead, so each peer is tried.
        for peer in range(self.context.size):
            if peer != self.context.rank:
                with contextlib.suppress(RuntimeError):
                    self.backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        self._waits.abort()


_UNUSED_TAG = 2**31 - 2
_COLLECTIVE_TAG = 2**31 - 1  # No user has it. Derived collectives do, and they take turns with the others.
_COMBINE: dict[ReduceOp, Any] = {ReduceOp.SUM: torch.add, ReduceOp.PRODUCT: torch.mul}


class _PairReduction:
    """Two ranks reduce in one exchange. Unlike a derived collective it is a handle, so it needs no helper thread."""

    __slots__ = ("_combine", "_operands", "_tensor", "_waits", "_works")

    def __init__(self, backend: Any, tensor: torch.Tensor, op: ReduceOp, rank: int, waits: Waits) -> None:
        theirs = torch.empty_like(tensor)
        self._tensor, self._combine, self._waits = tensor, _COMBINE[op], waits
        self._operands = (theirs, tensor) if rank else (tensor, theirs)  # One order gives both the same NaN.
        self._works = (
            backend.recv([theirs], 1 - rank, _COLLECTIVE_TAG),
            backend.send([tensor], 1 - rank, _COLLECTIVE_TAG),
        )

    def wait(self) -> None:
        for work in self._works:
            self._waits.for_transfer(work)
        self._combine(*self._operands, out=self._tensor)


class _Transfer:
    __slots__ = ("_from_any", "_waits", "_work")

    def __init__(self, work: Any, waits: Waits, from_any: bool = False) -> None:
        self._work, self._waits, self._from_any = work, waits, from_any

    def wait(self) -> int | None:
        self._waits.for_transfer(self._work)
        return self._work._source_rank() if self._from_any else None


class _Collective:
    __slots__ = ("_waits", "_work")

    def __init__(self, work: Any, waits: Waits) -> None:
        self._work, self._waits = work, waits

    def wait(self) -> None:
        self._waits.for_collective(self._work)
