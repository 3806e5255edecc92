"""The flight recorder: the latest operations of every group in the process. Recording only notes what it is given."""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from collections import Counter, deque
from threading import get_ident
from time import time_ns
from typing import Any

from c10dplug.hookspec import GroupContext
from c10dplug.runtime.operation import Operation

_SIZE_VARIABLES = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_DEFAULT_SIZE = 2000

_numbers = itertools.count()
#: By the group's name, which torch reuses when it initialises again. An entry keeps its log alive.
logs: weakref.WeakValueDictionary[str, Log] = weakref.WeakValueDictionary()


def setting(*variables: str) -> tuple[str, str]:
    """Return the first of these variables that is set, and its value."""
    return next(((name, value) for name in variables if (value := os.environ.get(name, "").strip())), ("", ""))


@functools.cache
def buffer() -> deque[Entry]:
    name, value = setting(*_SIZE_VARIABLES)
    try:
        return deque(maxlen=max(0, int(value)) if name else _DEFAULT_SIZE)
    except (ValueError, OverflowError):
        raise ValueError(f"{name} must be a number of entries, not {value!r}") from None


class Entry:
    """A collective or a message. It refers to no tensor."""

    __slots__ = "ended", "issue", "route"

    #: Its number, log, name, sequence number, time, thread, and the (shape, dtype) of its inputs and outputs.
    issue: tuple[Any, ...]
    #: Of a message: its sender, its receiver, and its place among the messages between them.
    route: tuple[int | None, int, int] | None
    #: When it succeeded, or 0.
    ended: int


class Log:
    """One group's part in the recorder."""

    description = "undefined"
    latest: tuple[int, int] = 0, 0  # The number and the sequence number of its last collective.

    def __init__(self, backend: str, context: GroupContext) -> None:
        self.backend, self.name, self.device = backend, context.name, context.device.type
        self.rank, self.global_ranks = context.rank, context.global_ranks
        self._append = buffer().append
        self._messages: Counter[tuple[int | None, int]] = Counter()
        logs[self.name] = self

    def record(self, operation: Operation) -> None:
        """Call it with the group's lock held."""
        now, thread = time_ns(), get_ident()
        entries: list[Entry] = []
        operation.entries = entries
        if operation.is_collective:
            inputs, outputs = operation.inputs, operation.outputs
            if len(inputs) == 1:  # The usual case, without the cost of a comprehension.
                read: Any = ((inputs[0].shape, inputs[0].dtype),)
            else:
                read = [(tensor.shape, tensor.dtype) for tensor in inputs]
            written = read if outputs is inputs else [(tensor.shape, tensor.dtype) for tensor in outputs]
            entries.append(entry := Entry())
            self.latest = (number := next(_numbers)), operation.sequence
            entry.issue = number, self, operation.name, operation.sequence, now, thread, read, written
            entry.route, entry.ended = None, 0
            self._append(entry)
        for outgoing, tensor, peer, _ in operation.messages:
            entries.append(entry := Entry())
            shapes, number = ((tensor.shape, tensor.dtype),), next(_numbers)
            entry.issue = number, self, "send" if outgoing else "recv", operation.sequence, now, thread, shapes, shapes
            entry.route = self._route(self.rank, peer) if outgoing else self._route(peer, self.rank)  # type: ignore[arg-type]
            entry.ended = 0
            self._append(entry)

    def succeed(self, operation: Operation) -> None:
        """Call it with the group's lock held."""
        for entry in operation.entries:
            entry.ended = time_ns()
            if entry.route is not None and entry.route[0] is None:
                entry.route = self._route(operation.source, self.rank)

    def _route(self, sender: int | None, receiver: int) -> tuple[int | None, int, int]:
        count = self._messages[sender, receiver] = self._messages[sender, receiver] + 1
        return sender, receiver, count


def open_log(backend: str, context: GroupContext) -> Log | None:
    return Log(backend, context) if buffer().maxlen else None
