"""Streams and events on which work runs only when something waits for it, and then in the least helpful order."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

#: A watchdog polls every operation. It counts as waiting only after this long, so that it cannot hide a missing wait.
_WATCHDOG_PATIENCE = 1.0
_WATCHDOG = "c10dplug-worker"

T = TypeVar("T")

host_waits = 0


@dataclass
class Task:
    run: Callable[[], object]
    memory: frozenset[int] = frozenset()  # The addresses of the storages that it uses.
    after: tuple[Stream, int] | None = None
    before: list[Callable[[], object]] = field(default_factory=list)


class Stream:
    every: ClassVar[weakref.WeakSet[Stream]] = weakref.WeakSet()
    stream_id = 0  # Ranks need no device each.

    def __init__(self, device: object = None) -> None:
        self.tasks: dict[int, Task] = {}  # Those that have not finished, by position.
        self.end = self.done = 0
        self.follows: dict[Stream, int] = {}  # How far into each other stream the next task is ordered after.
        self._running, self._queueing = threading.Lock(), threading.Lock()
        Stream.every.add(self)

    @property
    def device(self) -> torch.device:
        return torch.device("sim", 0)

    def __enter__(self) -> Stream:
        _current.outer.append(_current.stream)
        set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        set_stream(_current.outer.pop())

    def record_event(self, event: Event | None = None) -> Event:
        return (event or Event()).record(self)

    def enqueue(self, task: Task) -> None:
        with self._queueing:
            self.tasks[self.end] = task
            self.end += 1

    def wait_event(self, event: Event) -> None:
        self.enqueue(Task(lambda: None, after=(event.stream, event.position)))
        for stream, position in event.follows.items():
            self.follows[stream] = max(position, self.follows.get(stream, 0))

    def wait_stream(self, other: Stream) -> None:
        self.wait_event(Event().record(other))

    def synchronize(self) -> None:
        global host_waits
        host_waits += 1
        self.run_until(self.end)

    def run_until(self, position: int) -> None:
        # Other streams go first, the last of them first, so that one which lacks a dependency reads too early.
        for index, task in reversed(self.tasks.copy().items()):
            if index < position and task.after:
                task.after[0].run_until(task.after[1])
        while self.done < position:
            with self._running:
                if self.done < position:
                    task = self.tasks[self.done]
                    for step in (*task.before, task.run):
                        step()
                    del self.tasks[self.done]
                    self.done += 1


class Event:
    def __init__(self, device: object = None) -> None:
        pass

    def record(self, stream: Stream | None = None) -> Event:
        self.stream = stream or current_stream()
        self.position = self.stream.end
        self.follows = self.stream.follows | {self.stream: self.position}
        self._recorded, self._awaited = time.monotonic(), False
        return self

    def query(self) -> bool:
        patient = (
            threading.current_thread().name == _WATCHDOG and time.monotonic() - self._recorded < _WATCHDOG_PATIENCE
        )
        if self.stream.done < self.position and not patient and not self._awaited:
            self._awaited = True
            threading.Thread(target=self.stream.run_until, args=(self.position,), daemon=True).start()
        return self.stream.done >= self.position


class _Current(threading.local):
    stream = Stream()

    def __init__(self) -> None:
        self.outer: list[Stream] = []


_current = _Current()


def current_stream(device: object = None) -> Stream:
    return _current.stream


def set_stream(chosen: Stream) -> None:
    _current.stream = chosen


@contextlib.contextmanager
def stream(chosen: Stream) -> Iterator[None]:
    previous, _current.stream = _current.stream, chosen
    try:
        yield
    finally:
        _current.stream = previous


def synchronize(device: object = None) -> None:
    for each in list(Stream.every):
        each.synchronize()


def launch(run: Callable[[], object], hosts: Iterable[torch.Tensor]) -> None:
    """Queue a kernel on the current stream. It uses these host aliases of device tensors."""
    current_stream().enqueue(Task(run, frozenset(host.untyped_storage().data_ptr() for host in hosts)))


def recycle(host: torch.UntypedStorage, owner: Stream) -> None:
    """Memory is freed. Its own stream may reuse it at once, so an unawaited kernel elsewhere gets garbage."""
    for other in list(Stream.every):
        for position, task in other.tasks.copy().items():
            if other is not owner and host.data_ptr() in task.memory and position >= owner.follows.get(other, 0):
                task.before.append(lambda: ctypes.memset(host.data_ptr(), 0x77, host.nbytes()))


class Future(torch.futures.Future[T]):
    """As torch's with ``devices``: it is complete at once, and its consumers' streams wait for its producer's."""

    def __init__(self, *, devices: object = None) -> None:
        super().__init__()
        self._on_device = bool(devices)

    def set_result(self, result: Any) -> None:
        if self._on_device:
            _produced.update(dict.fromkeys(_tensors_in(result), Event().record()))
        super().set_result(result)


# The event goes with the tensors, because a future that has passed through torch's C++ comes back as another object.
_produced = WeakIdKeyDictionary()


def _tensors_in(value: object) -> list[torch.Tensor]:
    """torch finds them by pickling, so attributes count."""
    return [leaf for leaf in tree_leaves([value, getattr(value, "__dict__", {})]) if isinstance(leaf, torch.Tensor)]


def _events_of(future: Any) -> list[Event]:
    try:
        value = future.value() if future.done() else None
    except RuntimeError:
        return []
    return [_produced[tensor] for tensor in _tensors_in(value) if tensor in _produced]


def wait_for_future(stock: Any, future: Any) -> Any:
    value = stock(future)
    for event in _events_of(future):
        current_stream().wait_event(event)
    return value


def chain_future(stock: Any, future: Any, callback: Callable[[Any], Any]) -> Any:
    if not _events_of(future):
        return stock(future, callback)
    chained: Future[Any] = Future(devices=True)
    with stream(Stream()):
        future.wait()
        chained.set_result(callback(future))
    return chained
