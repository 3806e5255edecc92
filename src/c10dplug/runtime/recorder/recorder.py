"""The flight recorder: the latest operations of every group in the process. Recording only notes what it is given."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from threading import get_ident
from time import time_ns
from typing import Any

import torch

from c10dplug.hookspec import GroupContext
from c10dplug.runtime.engine.operation import Operation
from c10dplug.runtime.process.variables import setting

_SIZE_VARIABLES = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_DEFAULT_SIZE = 2000
_LONGEST_LIST = 8

_numbers = itertools.count()
#: By the group's name, which torch reuses when it initialises again. An entry keeps its log alive.
logs: weakref.WeakValueDictionary[str, Log] = weakref.WeakValueDictionary()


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
    #: Of a message: its peer, and its place among the messages in that direction.
    route: tuple[int | None, int] | None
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
        self._messages: list[dict[int | None, int]] = [defaultdict(int), defaultdict(int)]  # Received, sent; by peer.
        logs[self.name] = self

    def record(self, operation: Operation) -> None:
        """Call it with the group's lock held."""
        if operation.is_collective:
            inputs, outputs = operation.inputs, operation.outputs
            if len(inputs) == 1:  # The usual case, without the cost of a comprehension.
                read: Any = ((inputs[0].shape, inputs[0].dtype),)
            else:
                read = _sizes(inputs)
            written = read if outputs is inputs else _sizes(outputs)
            self.latest = number, sequence = next(_numbers), operation.sequence
            entry = Entry()
            entry.issue = number, self, operation.name, sequence, time_ns(), get_ident(), read, written
            entry.route, entry.ended, operation.entries = None, 0, [entry]
            self._append(entry)
        else:
            operation.entries = []
        for outgoing, tensor, peer, _ in operation.messages:
            entry, sizes, name = Entry(), ((tensor.shape, tensor.dtype),), "send" if outgoing else "recv"
            count = self._messages[outgoing][peer] = self._messages[outgoing][peer] + 1
            entry.issue = next(_numbers), self, name, operation.sequence, time_ns(), get_ident(), sizes, sizes
            entry.route, entry.ended = (peer, count), 0
            operation.entries.append(entry)
            self._append(entry)

    def succeed(self, operation: Operation) -> None:
        """Call it with the group's lock held."""
        for entry in getattr(operation, "entries", ()):  # A part of an operation has none.
            entry.ended = time_ns()
            if entry.route is not None and entry.route[0] is None:  # Only now is the sender known.
                self._messages[False][operation.source] += 1
                entry.route = operation.source, self._messages[False][operation.source]


def _sizes(tensors: Sequence[torch.Tensor]) -> list[tuple[Sequence[int], torch.dtype]]:
    """The end of a long list counts as one flat tensor. So does all of it if the sizes are even, to show that."""
    if len(tensors) <= _LONGEST_LIST:
        return [(tensor.shape, tensor.dtype) for tensor in tensors]
    counts = [tensor.numel() for tensor in tensors]
    kept = 0 if min(counts) == max(counts) else _LONGEST_LIST - 1
    return [*_sizes(tensors[:kept]), ((sum(counts[kept:]),), tensors[kept].dtype)]


def open_log(backend: str, context: GroupContext) -> Log | None:
    return Log(backend, context) if buffer().maxlen else None
