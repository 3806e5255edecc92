"""The calls in which a library with streams may block the host to connect."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator

import torch

from c10dplug.hookspec import BackendInfo
from c10dplug.runtime.engine.deadlines import Deadlines
from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.health import Stopped
from c10dplug.runtime.lifecycle.connection import Connection
from c10dplug.runtime.lifecycle.stores import STORE_SECONDS
from c10dplug.runtime.link.fitting import Fitter
from c10dplug.runtime.operation import QUEUED, Operation
from c10dplug.runtime.process.threads import Late, call_bounded

CONNECT_SECONDS = 600.0


class FirstCalls:
    """Makes them on a helper, since a connection that is half made cannot be aborted, only left behind.

    The timeout limits how late a peer may be. Once all have arrived, connecting has `CONNECT_SECONDS` of its own, as
    on a large cluster it can take longer than any operation should.
    """

    def __init__(self, connection: Connection, queue: Queue, deadlines: Deadlines) -> None:
        self._connection, self._queue, self._health = connection, queue, connection.health
        self._context, self._deadlines = connection.context, deadlines
        self._made: set[Hashable] = set()
        self._connects_lazily = connection.info.connects_lazily
        self.has_programs_memory = False  # While a call is made for whose copies the device has no room.
        self._met: Counter[str] = Counter()  # So that an earlier arrival does not count for a later call.

    def connects(self, operation: Operation, device: torch.device) -> bool:
        """Say whether the operation needs a connection that none before it has."""
        return self._connects_lazily and not self._made.issuperset(_kinds(operation, device))

    def make(self, operation: Operation, device: torch.device, enqueue: Callable[[], object]) -> None:
        """Return when `enqueue` has, or the group has failed. Raises `NoThread`, and then `enqueue` never runs."""
        if not _is_empty(operation):
            self._made.update(_kinds(operation, device))
        meetings = {} if _is_empty(operation) else self._meetings(operation)

        def arrive_and_enqueue() -> None:
            with contextlib.suppress(Exception):  # Peers that are on time need no store.
                keys = [f"first-call/{name}/{self._context.rank}" for name in meetings]
                self._connection.store.multi_set(keys, ["1"] * len(keys))
            with self._on_copies():
                enqueue()

        has_failed = self._timer(operation, meetings, self._deadlines.limit_of(operation))
        own_limit, operation.timeout = operation.timeout, math.inf
        try:
            with contextlib.suppress(Late):
                call_bounded(arrive_and_enqueue, math.inf, gives_up=has_failed)
        finally:
            with self._queue.lock:  # The operation's own clock starts now.
                operation.timeout, operation.progress = own_limit, operation.progress + 1

    @contextlib.contextmanager
    def _on_copies(self) -> Iterator[None]:
        """A call that is left behind launches its kernel whenever its peer comes, which may be after it has raised."""
        usual = {link: link.fitter for link in self._connection.links}
        for link in usual:
            link.fitter = _Copying(link.info, self._do_without_copy)
        try:
            yield
        finally:
            self.has_programs_memory = False
            for link, fitter in usual.items():
                link.fitter = fitter

    def _do_without_copy(self) -> None:
        self.has_programs_memory = True
        if self._health.failure is not None:  # The process may have been spared already.
            raise Stopped

    def _meetings(self, operation: Operation) -> dict[str, range]:
        """Name each connection as its peers do, and give their ranks."""
        me = self._context.rank
        meetings = {operation.name: range(self._context.size)} if operation.is_collective else {}
        for outgoing, _, peer, _ in operation.messages:
            if peer is not None:
                meetings[f"{me}-to-{peer}" if outgoing else f"{peer}-to-{me}"] = range(peer, peer + 1)
        self._met.update(meetings.keys())
        return {f"{name}/{self._met[name]}": peers for name, peers in meetings.items()}

    def _timer(self, operation: Operation, meetings: dict[str, range], limit: float) -> Callable[[], object]:
        """Return what fails the group if time is up, and says whether it has failed."""
        start, have_arrived = time.monotonic(), False

        def has_failed() -> object:
            nonlocal have_arrived
            if (spent := time.monotonic() - start) > limit and not have_arrived:
                try:  # The library may be holding the store's client while it waits for a peer.
                    who = call_bounded(lambda: self._absent(meetings), 4 * STORE_SECONDS, surely=True)
                except Exception:
                    who = "a peer"
                if not (have_arrived := not who) and operation.state is QUEUED:
                    self._health.time_out(f"{operation} timed out after {limit:g} s, waiting for {who} to connect")
            elif spent > limit + CONNECT_SECONDS:
                self._health.time_out(f"{operation} timed out after {limit + CONNECT_SECONDS:g} s of connecting")
            return self._health.failure

        return has_failed

    def _absent(self, meetings: dict[str, range]) -> str:
        store, ranks = self._connection.store, self._context.global_ranks
        keys = {f"first-call/{name}/{peer}": ranks[peer] for name, peers in meetings.items() for peer in peers}
        absent = () if store.check(list(keys)) else {rank for key, rank in keys.items() if not store.check([key])}
        return ", ".join(f"rank {rank}" for rank in sorted(absent))


def _kinds(operation: Operation, device: torch.device) -> list[Hashable]:
    kinds: list[Hashable] = [(device, operation.name)] if operation.is_collective else []
    return kinds + [(device, each.outgoing, each.peer, operation.coalesced) for each in operation.messages]


class _Copying(Fitter):
    """As for a library on the host that cannot end a call, as far as the device has room."""

    def __init__(self, info: BackendInfo, on_no_room: Callable[[], None]) -> None:
        super().__init__(dataclasses.replace(info, streams=False, interruptible=False))
        self._on_no_room = on_no_room

    def _fitted(self, operation: Operation, tensor: torch.Tensor, lends: bool, *, filled: bool) -> torch.Tensor:
        try:
            return super()._fitted(operation, tensor, lends, filled=filled)
        except RuntimeError:  # Not every allocator raises OutOfMemoryError.
            self._on_no_room()
        return super()._fitted(operation, tensor, False, filled=filled)


def _is_empty(operation: Operation) -> bool:
    """Such a collective may call no hook, so any number of them can be the first."""
    tensors = (*operation.inputs, *operation.outputs)
    return bool(tensors) and not operation.messages and not any(tensor.numel() for tensor in tensors)
