"""A communicator in the manner of NCCL's: every call returns at once, and calls can be grouped. There are no tags."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from c10dplug_sim.device.memory import host_alias
from c10dplug_sim.library.engine import Batch, Engine, Request
from c10dplug_sim.library.links import Links

_COMBINE: dict[str, Any] = {"sum": torch.add, "product": torch.mul, "min": torch.minimum, "max": torch.maximum}
_COLLECTIVES = "collectives"


class Comm:
    """Takes flat sim tensors. Collectives run in the order posted, and so do the messages to or from one peer.

    Only `abort` may be called while another call is in progress.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, seconds: float) -> None:
        self._rank, self._size = rank, size
        self._peers = [peer for peer in range(size) if peer != rank]
        self._collectives = Links(dist.PrefixStore("collectives", store), rank, size, seconds)
        self._messages = Links(dist.PrefixStore("messages", store), rank, size, seconds)
        self._engines: dict[str, Engine] = {}
        self._group: list[tuple[str, Request]] | None = None

    def all_reduce(self, tensor: torch.Tensor, op: str) -> Request:
        return self._post(_COLLECTIVES, self._all_reduce, host_alias(tensor), op)

    def broadcast(self, tensor: torch.Tensor, root: int) -> Request:
        return self._post(_COLLECTIVES, self._broadcast, host_alias(tensor), root)

    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> Request:
        return self._post(_COLLECTIVES, self._all_gather, host_alias(output), host_alias(input))

    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: str) -> Request:
        return self._post(_COLLECTIVES, self._reduce_scatter, host_alias(output), host_alias(input), op)

    def send(self, tensor: torch.Tensor, peer: int) -> Request:
        return self._post(f"to {peer}", self._messages.write, host_alias(tensor), peer)

    def recv(self, tensor: torch.Tensor, peer: int) -> Request:
        return self._post(f"from {peer}", self._messages.read, host_alias(tensor), peer)

    def group_start(self) -> None:
        """Hold back the calls that follow, until `group_end`."""
        self._group = []

    def group_end(self) -> Batch:
        if self._group is None:
            raise RuntimeError("group_end without group_start")
        held, self._group = self._group, None
        for engine, request in held:
            self._engine(engine).post(request)
        return Batch([request for _, request in held])

    def abort(self) -> None:
        self._collectives.interrupt()
        self._messages.interrupt()

    def destroy(self) -> None:
        while self._engines:
            self._engines.popitem()[1].stop()
        self._collectives.close()
        self._messages.close()

    def _post(self, engine: str, transfer: Callable[..., None], *arguments: object) -> Request:
        request = Request(functools.partial(transfer, *arguments))
        if self._group is None:
            self._engine(engine).post(request)
        else:
            self._group.append((engine, request))
        return request

    def _engine(self, name: str) -> Engine:
        if name not in self._engines:
            self._engines[name] = Engine(name)
        return self._engines[name]

    # What follows runs on the engine of the collectives. One rank sends at a time, so that no two block each other.

    def _broadcast(self, tensor: torch.Tensor, root: int) -> None:
        if self._rank != root:
            self._collectives.read(tensor, root)
            return
        for peer in self._peers:
            self._collectives.write(tensor, peer)

    def _all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        for root, block in enumerate(output.chunk(self._size)):
            if root == self._rank:
                block.copy_(input)
            self._broadcast(block, root)

    def _all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        self._reduce(tensor, tensor, op, root=0)
        self._broadcast(tensor, root=0)

    def _reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: str) -> None:
        for root, block in enumerate(input.chunk(self._size)):
            self._reduce(output, block, op, root)

    def _reduce(self, output: torch.Tensor, input: torch.Tensor, op: str, root: int) -> None:
        if self._rank != root:
            self._collectives.write(input, root)
            return
        total, theirs = input.clone(), torch.empty_like(input)
        for peer in self._peers:
            self._collectives.read(theirs, peer)
            _COMBINE[op](total, theirs, out=total)
        output.copy_(total)
