"""Gloo's sends and receives, and those of its collectives that are right and fast."""

from __future__ import annotations

import contextlib
import ctypes
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from c10dplug import SIGNATURE_BYTES, Disagreement, GroupContext, Handle, ReduceOp, hookimpl
from c10dplug.kits import NativeCommunicator
from c10dplug_gloo.scheduling import threads_that_do_not_preempt
from c10dplug_gloo.waiting import Waits

_SMALL_BYTES = 256 * 1024
EAGER_BYTES = _SMALL_BYTES + 64  # With room for a signature.
_SERIAL_ELEMENTS = 32768  # More would go to torch's worker threads, which may flush denormals on one rank only.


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
        self._waits.collectives.add(work)
        return _Collective(work, self._waits)

    reduce = None  # type: ignore[assignment]  # Gloo leaves partial sums in the inputs of the other ranks.
    reduce_scatter = None  # type: ignore[assignment]  # Gloo all-reduces a copy of the whole input.
    all_gather = None  # type: ignore[assignment]  # Gloo gathers into a copy of the output.
    broadcast = gather = scatter = all_to_all = barrier = None  # type: ignore[assignment]  # These compare nothing.

    @hookimpl
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp, async_op: bool, signature: bytes) -> Any:  # type: ignore[override]
        if tensor.nbytes > _SMALL_BYTES:  # Gloo's ring adds one segment while the next is in flight.
            return _Compared(_Exchange(self, signature), super().all_reduce(tensor, op, async_op))
        if self.context.size != 2:
            return NotImplemented
        return _PairReduction(_Exchange(self, signature, tensor), tensor, op, self.context.rank)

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


class _Exchange:
    """A call's signature, and perhaps a payload, to and from every peer.

    It meets the first message of a derived collective too, and has room for that: Gloo would end the process otherwise.
    """

    __slots__ = ("_context", "_received", "_signature", "_waits", "_works")

    def __init__(self, communicator: GlooCommunicator, signature: bytes, payload: torch.Tensor | None = None) -> None:
        backend, context, nbytes = communicator.backend, communicator.context, 0 if payload is None else payload.nbytes
        self._context, self._signature, self._waits = context, signature, communicator._waits
        mine = torch.empty(SIGNATURE_BYTES + nbytes, dtype=torch.uint8, device="cpu")
        ctypes.memmove(mine.data_ptr(), signature, SIGNATURE_BYTES)
        if payload is not None:
            ctypes.memmove(mine.data_ptr() + SIGNATURE_BYTES, payload.data_ptr(), nbytes)
        peers = [peer for peer in range(context.size) if peer != context.rank]
        self._received = {peer: mine.new_empty(EAGER_BYTES) for peer in peers}
        self._works = [backend.recv([self._received[peer]], peer, _COLLECTIVE_TAG) for peer in peers]
        self._works += [backend.send([mine], peer, _COLLECTIVE_TAG) for peer in peers]

    def wait(self) -> dict[int, torch.Tensor]:
        works, ranks = iter(self._works), self._context.global_ranks
        for (peer, message), work in zip(self._received.items(), works, strict=False):
            self._waits.for_transfer(work)
            if (theirs := ctypes.string_at(message.data_ptr(), SIGNATURE_BYTES)) != self._signature:
                raise Disagreement({ranks[peer]: theirs, ranks[self._context.rank]: self._signature})
        for work in works:
            self._waits.for_transfer(work)
        return self._received


class _PairReduction:
    """Two ranks reduce in one exchange. Unlike a derived collective it is a handle, so it needs no helper thread."""

    __slots__ = ("_combine", "_exchange", "_rank", "_tensor")

    def __init__(self, exchange: _Exchange, tensor: torch.Tensor, op: ReduceOp, rank: int) -> None:
        self._exchange, self._tensor, self._combine, self._rank = exchange, tensor, _COMBINE[op], rank

    def wait(self) -> None:
        tensor, message = self._tensor, self._exchange.wait()[1 - self._rank]
        theirs = message.view(tensor.dtype).as_strided(tensor.shape, (1,), SIGNATURE_BYTES // tensor.itemsize)
        if tensor.numel() <= _SERIAL_ELEMENTS:
            return self._add(tensor, theirs)
        for pieces in zip(tensor.split(_SERIAL_ELEMENTS), theirs.split(_SERIAL_ELEMENTS), strict=True):
            self._add(*pieces)

    def _add(self, mine: torch.Tensor, theirs: torch.Tensor) -> None:
        self._combine(*((theirs, mine) if self._rank else (mine, theirs)), out=mine)  # One order gives both one NaN.


class _Compared:
    """One of Gloo's collectives, which compares nothing, with an exchange of signatures beside it."""

    __slots__ = ("_collective", "_exchange")

    def __init__(self, exchange: _Exchange, collective: Handle) -> None:
        self._exchange, self._collective = exchange, collective

    def wait(self) -> None:
        self._exchange.wait()
        self._collective.wait()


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
