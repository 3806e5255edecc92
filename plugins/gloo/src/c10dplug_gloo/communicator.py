"""Gloo's sends and receives, and those of its collectives that are right and fast."""

from __future__ import annotations

import contextlib
import ctypes
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from c10dplug import Disagreement, GroupContext, Handle, ReduceOp, hookimpl
from c10dplug.kits import NativeCommunicator
from c10dplug_gloo.buffers import SMALL_BYTES, Buffers, Spares
from c10dplug_gloo.scheduling import threads_that_do_not_preempt
from c10dplug_gloo.waiting import Waits

_SERIAL_ELEMENTS = 32768  # More would go to torch's worker threads, which may flush denormals on one rank only.
_MOST_HOSTS_IN_RING = 8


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
        self._spares = Spares()
        # It knows nothing of hosts, and the signatures that go with it are a message to every peer.
        hosts = len(set(context.hosts))
        self._has_good_ring = hosts <= 1 or hosts == context.size <= _MOST_HOSTS_IN_RING

    def _handle(self, work: Any) -> Handle:
        self._waits.collectives.add(work)
        return _Collective(work, self._waits)

    reduce = None  # type: ignore[assignment]  # Gloo leaves partial sums in the inputs of the other ranks.
    reduce_scatter = None  # type: ignore[assignment]  # Gloo all-reduces a copy of the whole input.
    all_gather = None  # type: ignore[assignment]  # Gloo gathers into a copy of the output.
    broadcast = gather = scatter = all_to_all = barrier = None  # type: ignore[assignment]  # These compare nothing.

    @hookimpl
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp, async_op: bool, signature: bytes) -> Any:  # type: ignore[override]
        if tensor.nbytes > SMALL_BYTES and self._has_good_ring:  # It adds one segment while the next is in flight.
            return _Compared(_Exchange(self, signature), super().all_reduce(tensor, op, async_op))
        if self.context.size != 2:
            return NotImplemented
        return _Exchange(self, signature, tensor, op)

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
    """A call's signature to and from every peer. With a tensor, two ranks reduce it in the same messages.

    Unlike a derived collective it is a handle, so it needs no helper thread.
    """

    __slots__ = ("_buffers", "_communicator", "_op", "_receives", "_sends", "_signature", "_spares", "_tensor")

    def __init__(
        self,
        communicator: GlooCommunicator,
        signature: bytes,
        tensor: torch.Tensor | None = None,
        op: ReduceOp = ReduceOp.SUM,
    ) -> None:
        self._communicator, self._signature, self._tensor, self._op = communicator, signature, tensor, op
        backend, context, nbytes = communicator.backend, communicator.context, 0 if tensor is None else tensor.nbytes
        self._spares = spares = communicator._spares.for_payload(nbytes)
        # Collectives are called one at a time, so no other thread takes the last one in between.
        self._buffers = buffers = spares.pop() if spares else Buffers(context.rank, context.size)
        buffers.memory[buffers.signature] = signature
        if tensor is None:
            buffers.fit(torch.uint8, 0)
        else:
            buffers.fit(tensor.dtype, tensor.numel())
            ctypes.memmove(buffers.own_payload_address, tensor.data_ptr(), nbytes)
        self._receives, self._sends = [], []
        for peer, room, _ in buffers.incoming:
            self._receives.append(backend.recv(room, peer, _COLLECTIVE_TAG))
            self._sends.append(backend.send(buffers.outgoing, peer, _COLLECTIVE_TAG))

    def wait(self) -> None:
        buffers, wait, context = self._buffers, self._communicator._waits.for_transfer, self._communicator.context
        for (peer, _, signature), work in zip(buffers.incoming, self._receives, strict=True):
            wait(work)
            if (theirs := buffers.memory[signature]) != self._signature:
                ranks = context.global_ranks
                raise Disagreement({ranks[peer]: theirs, ranks[context.rank]: self._signature})
        for work in self._sends:
            wait(work)
        if self._tensor is not None:
            _reduce(self._tensor, buffers.peers_payload, self._op, context.rank)
        self._spares.append(buffers)


def _reduce(mine: torch.Tensor, theirs: torch.Tensor, op: ReduceOp, rank: int) -> None:
    if mine.numel() > _SERIAL_ELEMENTS:
        for own, other in zip(mine.split(_SERIAL_ELEMENTS), theirs.split(_SERIAL_ELEMENTS), strict=True):
            _reduce(own, other, op, rank)
    elif rank:  # One order of operands gives both ranks one NaN.
        _COMBINE[op](theirs, mine, out=mine)
    else:
        _COMBINE[op](mine, theirs, out=mine)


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
