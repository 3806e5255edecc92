"""Requests to a store that may be dead, hung or busy."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from c10dplug.runtime.process.threads import has_ended, pool

T = TypeVar("T")

STORE_SECONDS = 0.5  # How long anyone waits for a request that can be done without.
_PING_SECONDS = 0.1
_NO_VALUE = b"?"

_stuck: dict[int, Future[None]] = {}  # By the store's id. The call keeps the store alive.
os.register_at_fork(after_in_child=_stuck.clear)


def root_of(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def peek(store: Any, key: str) -> str:
    """Return a key's value, or "" if it has none, in one request. `get` would wait for it."""
    value = store.compare_set(key, _NO_VALUE, _NO_VALUE)
    return "" if value == _NO_VALUE else value.decode(errors="replace")


def for_connecting(timeout: timedelta) -> timedelta:
    """Sockets in Python and torch's stores count milliseconds in 32 bits, so a longer time may become none."""
    return min(timeout, timedelta(days=20))


def own_client(store: Any, timeout: timedelta) -> Any:
    """A TCP client serves one request at a time, so a call left waiting in a shared one would block the rest.

    Call it through `in_time`.
    """
    if not isinstance(root := root_of(store), dist.TCPStore):
        return store
    # A new client would go on trying to reach a dead server, of which the old one knows at once, unless it is busy.
    if has_ended(ping := pool.submit(lambda: root.check(["c10dplug"])), _PING_SECONDS) and ping.exception():
        root.check(["c10dplug"])
    client = store.clone()
    client.set_timeout(for_connecting(timeout))
    return client


def in_time(store: Any, seconds: float, requests: Callable[[], T], margin: float = 0.0) -> T:
    """Make the requests on a helper, since no timeout of torch's covers a server that hangs.

    A helper that sticks is left behind, and the next call for this `store` waits for it instead of adding another.
    """
    deadline, key = time.monotonic() + seconds + margin, id(store)
    if (earlier := _stuck.get(key)) is None or has_ended(earlier, seconds):
        call = Attempt(requests)
        if has_ended(call.ended, deadline - time.monotonic()):
            return call.result()
        _stuck[key] = call.ended
        call.ended.add_done_callback(lambda _: _stuck.pop(key, None))
        call.abandon(bool)
    raise dist.DistStoreError(f"timed out after {seconds:g} s while waiting for the store to answer")


class Attempt(Generic[T]):
    """A call on a helper. A future would form a cycle with its error, whose frames keep a store's client open."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        self.ended = pool.submit(lambda: self._make(function))

    def _make(self, function: Callable[[], T]) -> None:
        try:
            self._results.append(function())
        except BaseException as error:
            self._errors.append(error)

    def result(self) -> T:
        """Call it once, after the end."""
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def abandon(self, undo: Callable[[T], object]) -> None:
        """Have `undo` called with the result, if one ever comes."""
        self.ended.add_done_callback(lambda _: undo(self._results.pop()) if self._results else self._errors.clear())
