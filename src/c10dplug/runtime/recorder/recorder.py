"""The flight recorder: the latest operations of every group in the process. Recording only notes what it is given."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from threading import get_ident
from time import time_ns

import torch

from c10dplug.derive.wire import Message
from c10dplug.hookspec import GroupContext
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.process.variables import setting

_SIZE_VARIABLES = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_DEFAULT_SIZE = 2000
_LONGEST_LIST = 8

Sizes = list[tuple[Sequence[int], torch.dtype]]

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


#: A name, and the shape and dtype of each input and of each output.
Form = tuple[str, Sizes, Sizes]


class Entry:
    """A collective or a message. It refers to no tensor."""

    __slots__ = "created", "ended", "form", "log", "number", "route", "sequence", "thread"

    log: Log
    form: Form
    number: int  # Among all entries.
    sequence: int
    thread: int
    created: int
    ended: int  # When it succeeded, or 0.
    route: tuple[int | None, int] | None  # Of a message: its peer, and its place among those in that direction.


class Log:
    """One group's part in the recorder. The group's lock guards it."""

    description = "undefined"
    latest: tuple[int, int] = 0, 0  # The number and the sequence number of its last collective.

    def __init__(self, backend: str, context: GroupContext) -> None:
        self.backend, self.name, self.device = backend, context.name, context.device.type
        self.rank, self.global_ranks = context.rank, context.global_ranks
        self._append = buffer().append
        self._messages: list[dict[int | None, int]] = [defaultdict(int), defaultdict(int)]  # Received, sent; by peer.
        if buffer().maxlen:
            logs[self.name] = self

    def add(self, form: Form, sequence: int, message: Message | None) -> Entry:
        entry = Entry()
        entry.log, entry.form, entry.sequence = self, form, sequence
        entry.number, entry.thread, entry.created = next(_numbers), get_ident(), time_ns()
        entry.ended = 0
        if message is None:
            entry.route, self.latest = None, (entry.number, sequence)
        else:
            entry.route = self._next_on_route(message.outgoing, message.peer)
        self._append(entry)
        return entry

    def _next_on_route(self, outgoing: bool, peer: int | None) -> tuple[int | None, int]:
        counts = self._messages[outgoing]
        counts[peer] += 1
        return peer, counts[peer]

    def record(self, operation: Operation) -> None:
        if operation.is_collective:
            operation.entries = (self.add(operation.form or form_of(operation), operation.sequence, None),)
        for message in operation.messages:
            operation.entries += (self.add(_form_of_message(message), operation.sequence, message),)

    def succeed(self, operation: Operation) -> None:
        for entry in operation.entries:
            entry.ended = time_ns()
            if entry.route is not None and entry.route[0] is None:  # Only now is the sender known.
                entry.route = self._next_on_route(False, operation.source)


def form_of(operation: Operation) -> Form:
    if not operation.is_collective:
        return _form_of_message(operation.messages[0])
    read = _sizes(operation.inputs)
    return operation.name, read, read if operation.outputs is operation.inputs else _sizes(operation.outputs)


def _form_of_message(message: Message) -> Form:
    sizes = _sizes([message.tensor])
    return "send" if message.outgoing else "recv", sizes, sizes


def _sizes(tensors: Sequence[torch.Tensor]) -> Sizes:
    """The end of a long list counts as one flat tensor. So does all of it if the sizes are even, to show that."""
    if len(tensors) <= _LONGEST_LIST:
        return [(tensor.shape, tensor.dtype) for tensor in tensors]
    counts = [tensor.numel() for tensor in tensors]
    kept = 0 if min(counts) == max(counts) else _LONGEST_LIST - 1
    return [*_sizes(tensors[:kept]), ((sum(counts[kept:]),), tensors[kept].dtype)]
