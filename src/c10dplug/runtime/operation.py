"""A validated call, from its issue until the plugin is done with it."""

from __future__ import annotations

import contextlib
import enum
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from c10dplug.derive.wire import Message, Staged
from c10dplug.signatures import MESSAGE, Call, batch_of

Tensors = Sequence[torch.Tensor]
Step = Callable[[], object]
#: A handle that has not been waited for, its message if it has one, and what it keeps alive.
Transfer = tuple[Any, Staged | None, object]

_NO_CALL: Call = MESSAGE, 0, None, None, None, 0


class State(enum.IntEnum):
    """An operation only moves forward, and may skip states."""

    QUEUED = enum.auto()
    STARTED = enum.auto()  # The library has had its first call, and more will follow.
    POSTED = enum.auto()  # The library has had its last call.
    FINISHED = enum.auto()  # The library has let go of it, but an earlier collective is in flight.
    SUCCEEDED = enum.auto()
    FAILED = enum.auto()


QUEUED, STARTED, POSTED, FINISHED, SUCCEEDED, FAILED = State
ENDED = SUCCEEDED  # To compare with: the first state that has an outcome.


class Inside(enum.Enum):
    """Whose code the driver is running. It looks for a failure whenever it enters the framework's."""

    FRAMEWORK = enum.auto()
    LIBRARY = enum.auto()


FRAMEWORK, LIBRARY = Inside


class Operation:
    """Owns its tensors, and every handle that the library gave for it.

    At most one thread, its `driver`, is inside the plugin for it. `drop_tensors` follows the last handle, which after
    a failure can be long after the operation has ended, or never. Defaults live on the class, so a new one is cheap.
    """

    # What was asked for.
    messages: Sequence[Message] = ()
    coalesced = False
    is_async = False
    waited_at_once = False  # A message of `send` or `recv`, which torch issues like those of `isend` and `irecv`.
    timeout: float | None = None
    device: torch.device | None = None  # The one that the user named for a barrier.
    blocks_host = False  # On a device with streams, only a barrier makes the host wait.
    constants: tuple[Any, ...] | None = None  # If one hook call could do it all: that hook's arguments but the tensors.

    # Its place in the queue, whose lock guards these.
    state = QUEUED
    driver = 0  # A thread's identity.
    sequence = 0  # As users see it. Collectives have the same on every rank.
    ticket = 0  # Its place among all the operations of its group. It has none while it is deferred.
    blockers: dict[Operation, State] | None = None  # It starts when each of these has reached that state.
    followers: Any = ()  # Those that it blocks.
    lane: Any = None
    needed = False  # Whether its end has to be seen even if nobody waits for it.
    registered = False  # Whether the plugin has had `register_work`, and is owed `release_work`.
    form: Any = None  # For the flight recorder, if a plan has it ready.
    entries: tuple[Any, ...] = ()  # In the flight recorder.

    # The driver's.
    inside: Inside | None = None
    inference = False  # Whether it has tensors that only inference mode may write to.
    deferring = False  # While set, handles and steps are collected instead of being waited for and run.
    calls_later = False  # Whether a step that is left calls the library.
    declined = False  # Whether the hook that is tried next has just declined the call.
    batched: list[object] | None = None  # In a batch, the arguments that the library reads when the batch ends.
    compared: set[tuple[bool, int | None]] | None = None  # The directions and peers that have had its signature.
    checks: tuple[Callable[[bool], object], ...] = ()  # With streams, of what arrives. Each is told if it has run.
    fence: Any = None  # With streams, where it ends on its stream.
    loans: Any = None  # If the library cannot take its calls back.
    progress = 0  # How many of its handles have ended.
    source: int | None = None  # The sender of its last receive.
    peer: int | None = None  # Of the message at hand, for the text of an error.
    error: BaseException | None = None  # What the plugin raised. Its frames hold the scratch tensors.
    _kept: object = None

    def __init__(
        self, name: str, inputs: Tensors, outputs: Tensors, collectives: Sequence[Step] = (), call: Call = _NO_CALL
    ) -> None:
        self.name = name
        self.call = call  # What the ranks have to agree on.
        self.given = inputs, outputs  # The program's own objects, which it may point at other memory meanwhile.
        self.inputs = inputs
        self.outputs = self.writes = outputs  # `writes` are those that really change on this rank.
        self.collectives = collectives
        self.is_collective = bool(collectives)
        self.handles: list[Transfer] = []
        self.steps: list[Step] = []  # Each runs when the handles before it have ended.
        self._listeners: list[Step] = []

    @property
    def results(self) -> Tensors:
        return self.given[self.name != "send"]

    def absorb(self, members: Sequence[Operation]) -> None:
        """Become the batch of these operations."""
        inputs, outputs = ([tensor for member in members for tensor in member.given[side]] for side in (0, 1))
        self.given = inputs, outputs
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

    def move_to(self, state: State) -> None:
        """Once it is in the queue, call this with the queue's lock held. The first outcome stands."""
        if self.state < state and self.state < ENDED:
            self.state = state
            if self._listeners and state >= ENDED:
                self._tell_listeners()

    def on_end(self, listener: Step) -> None:
        """Have `listener` called once when it has ended. It must be quick, since the queue's lock may be held."""
        self._listeners.append(listener)
        if self.state >= ENDED:
            self._tell_listeners()

    def _tell_listeners(self) -> None:
        while self._listeners:
            try:
                listener = self._listeners.pop(0)
            except IndexError:  # Another thread took the last one.
                return
            listener()

    def await_end(self, seconds: float) -> bool:
        # A latch for each waiter, so that one which is interrupted strands no other.
        latch = threading.Lock()
        latch.acquire()
        self._listeners.append(release := latch.release)
        if self.state < ENDED:
            latch.acquire(timeout=min(seconds, threading.TIMEOUT_MAX))
        if self._listeners:
            with contextlib.suppress(ValueError):
                self._listeners.remove(release)
        return self.state >= ENDED

    def keep(self, holder: object) -> None:
        """Keep something alive for as long as the tensors."""
        self._kept = self._kept, holder

    def drop_tensors(self) -> None:
        self.inputs = self.outputs = self.writes = self.collectives = self.messages = ()
        self.given = (), ()
        self.batched = self.error = self.loans = self._kept = None
        self.steps.clear()

    def __str__(self) -> str:
        return f"{self.name} (sequence number {self.sequence})" if self.sequence else self.name


class _Current(threading.local):
    #: The one that this thread drives. Derivations reach the link without it.
    operation: Operation = None  # type: ignore[assignment]


current = _Current()
