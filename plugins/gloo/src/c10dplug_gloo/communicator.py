"""Gloo's sends and receives, and those of its collectives that are right and fast."""

from __future__ import annotations

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from c10dplug import GroupContext, Handle, hookimpl
from c10dplug.kits import NativeCommunicator


class GlooCommunicator(NativeCommunicator):
    def __init__(self, context: GroupContext) -> None:
        gloo: Any = dist.ProcessGroupGloo  # type: ignore[attr-defined]
        if context.options is None:
            backend = gloo(context.store, context.rank, context.size, context.timeout)
        elif isinstance(context.options, gloo._Options):
            backend = gloo(context.store, context.rank, context.size, context.options)
        else:
            raise TypeError(f"plug-gloo takes ProcessGroupGloo._Options as pg_options, not {context.options!r}")
        super().__init__(context, backend)

    @hookimpl
    def reduce(self, tensor: torch.Tensor, op: object, root: int) -> Any:
        return NotImplemented  # Gloo leaves partial sums in the inputs of the other ranks.

    @hookimpl
    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: object) -> Any:
        return NotImplemented  # Gloo all-reduces a copy of the whole input.

    @hookimpl
    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Handle:
        return _Transfer(self.backend.send([tensor], peer, tag), self.operation_timeout)

    @hookimpl
    def recv(self, tensor: torch.Tensor, peer: int | None, tag: int) -> Handle:
        if peer is None:
            return _Transfer(self.backend.recv_anysource([tensor], tag), self.operation_timeout, from_any=True)
        return _Transfer(self.backend.recv([tensor], peer, tag), self.operation_timeout)

    @hookimpl
    def abort(self) -> None:
        # Gloo's own abort does nothing, but when a receive times out it closes every connection and fails their calls.
        # A receive from a peer that is already gone raises instead, so each peer is tried.
        for peer in range(self.context.size):
            if peer != self.context.rank:
                with contextlib.suppress(RuntimeError):
                    self.backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


_UNUSED_TAG = 2**31 - 2


class _Transfer:
    """Without a limit of its own, a wait would keep the timeout that the group was created with."""

    __slots__ = ("_from_any", "_timeout", "_work")

    def __init__(self, work: Any, timeout: timedelta, from_any: bool = False) -> None:
        self._work, self._timeout, self._from_any = work, timeout, from_any

    def wait(self) -> int | None:
        self._work.wait(self._timeout)
        return self._work._source_rank() if self._from_any else None
