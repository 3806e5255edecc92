"""A validated request, from its issue until the plugin is done with it."""

from __future__ import annotations

import contextlib
import enum
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from c10dplug.derive.wire import Message, Staged
from c10dplug.runtime.link.loans import Loans
from c10dplug.signatures import MESSAGE, Call, batch_of

Tensors = Sequence[torch.Tensor]
Step = Callable[[], object]

_NO_CALL: Call = MESSAGE, 0, None, None, None, 0


class State(enum.Enum):
    QUEUED = enum.auto()  # The library has seen nothing of it.
    RUNNING = enum.auto()
    ENQUEUED = enum.auto()  # On a stream.
    ENDED = enum.auto()


QUEUED, RUNNING, ENQUEUED, ENDED = State


class Inside(enum.Enum):
    """Whose code the driver is running. It looks for a failure whenever it enters the framework's."""

    FRAMEWORK = enum.auto()
    LIBRARY = enum.auto()


FRAMEWORK, LIBRARY = Inside


class Transfer(NamedTuple):
    """A handle that the library gave, and that has not been waited for."""

    handle: Any
    poll: Callable[[Any, float], bool] | None
    message: Staged | None
    arguments: object  # Keeps the staged tensors alive.


class Operation:
    """Owns its state, its tensors, and every handle that the library gave for it.

    - At most one thread, its `driver`, is inside the plugin for it. Only that thread touches its handles and steps.
    - `end` gives the outcome, once, and wakes everyone who waits.
    - `drop_tensors` follows the last handle. After a failure that can be long after `end`, or never.

    Defaults live on the class, so that a new operation sets few attributes.
    """

    state = QUEUED
    failed = False
    driver = 0  # A thread's identity.
    inside: Inside | None = None
    loans: Loans | None = None  # If the library cannot take its calls back.
    sequence = 0  # As users see it. Collectives have the same on every rank.
    ticket = 0  # Its place among all the operations of its group. It has none until it is admitted.
    timeout: float | None = None
    source: int | None = None  # The sender of its last receive.
    peer: int | None = None  # Of the message at hand, for the text of an error.

    messages: Sequence[Message] = ()  # The user's sends and receives, before staging.
    coalesced = False
    is_async = False
    waited_at_once = False  # A message of `send` or `recv`, which torch issues like those of `isend` and `irecv`.
    held_back = False  # Another thread than its caller's submits it, and must not run it.
    blocks_host = False  # On a device with streams, only a barrier makes the host wait.
    device: torch.device | None = None  # The one that the user named for a barrier.
    inference = False  # Whether it has tensors that only inference mode may write to.
    registered = False  # Whether the plugin has had `register_work`, and is owed `release_work`.

    started = False
    error: BaseException | None = None  # What the plugin raised. Its frames hold the scratch tensors.
    deferring = False  # While set, handles and steps are collected instead of being waited for and run.
    calls_later = False  # Whether a step that is left calls the library.
    posted = False  # Whether the library has had its last call.
    is_early = False  # Whether the library has let go of it while an earlier collective is in flight.
    needed = False  # Whether its end has to be seen even if nobody waits for it.
    batched: list[object] | None = None  # In a batch, the arguments that the library reads when the batch ends.
    blockers: dict[Operation, bool] | None = None  # What it starts after: the end of each, or only its last call.
    _kept: object = None
    #: Once a derivation compares its signature: the directions and peers with which that has been done.
    compared: set[tuple[bool, int | None]] | None = None
    checks: tuple[Step, ...] = ()  # With streams, of what the host can read only when it has run.
    progress = 0  # How many of its handles have ended.
    entries: list[Any]  # In the flight recorder, if that is on.
    fence: Any = None  # With streams, where it ends on its stream.

    def __init__(
        self, name: str, inputs: Tensors, outputs: Tensors, collectives: Sequence[Step] = (), call: Call = _NO_CALL
    ) -> None:
        self.name = name
        self.call = call  # What the ranks have to agree on.
        self.inputs = inputs
        self.outputs = outputs
        self.writes = outputs  # The outputs that really change on this rank.
        self.collectives = collectives
        self.is_collective = bool(collectives)
        self.handles: list[Transfer] = []
        self.steps: list[Step] = []  # Each runs when the handles before it have ended.
        self._listeners: list[Step] = []

    def absorb(self, members: Sequence[Operation]) -> None:
        """Become the batch of these operations."""
        self.inputs = [tensor for member in members for tensor in member.inputs]
        self.outputs = [tensor for member in members for tensor in member.outputs]
        self.writes = [tensor for member in members for tensor in member.writes]
        self.collectives = [run for member in members for run in member.collectives]
        self.messages = [message for member in members for message in member.messages]
        self.blocks_host = any(member.blocks_host for member in members)
        self.device = next((member.device for member in members if member.device is not None), None)
        self.is_collective, self.coalesced = bool(self.collectives), True
        if calls := [member.call for member in members if member.is_collective]:
            self.call = batch_of(calls)

    def end(self, *, failed: bool) -> None:
        if self.state is not ENDED:
            self.failed, self.state = failed, ENDED
            if self._listeners:
                self._tell_listeners()

    def on_end(self, listener: Step) -> None:
        """Have `listener` called once when it has ended. It must be quick, since the group's lock may be held."""
        self._listeners.append(listener)
        if self.state is ENDED:
            self._tell_listeners()

    def _tell_listeners(self) -> None:
        while self._listeners:
            try:
                listener = self._listeners.pop(0)
            except IndexError:  # Another thread took the last one.
                return
            listener()

    def await_end(self, seconds: float | None) -> bool:
        # A latch for each waiter, so that one which is interrupted strands no other.
        latch = threading.Lock()
        latch.acquire()
        self._listeners.append(release := latch.release)
        if self.state is not ENDED:
            latch.acquire(timeout=-1 if seconds is None else min(seconds, threading.TIMEOUT_MAX))
        if self._listeners:
            with contextlib.suppress(ValueError):
                self._listeners.remove(release)
        return self.state is ENDED

    def keep(self, holder: object) -> None:
        """Keep something alive for as long as the tensors."""
        self._kept = self._kept, holder

    def drop_tensors(self) -> None:
        self.inputs = self.outputs = self.writes = self.collectives = self.messages = ()
        self.batched = self.error = self.loans = self._kept = None
        self.steps.clear()

    def __str__(self) -> str:
        return f"{self.name} (sequence number {self.sequence})" if self.sequence else self.name
