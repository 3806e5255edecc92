"""Requests to a store that may be dead, hung or busy."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from c10dplug.runtime.process.threads import Late, call_bounded, wait_until

T = TypeVar("T")

STORE_SECONDS = 0.5  # How long anyone waits for a request that can be done without.
_PING_SECONDS = 0.1
_NO_VALUE = b"?"

# The end of the request that hangs, by the root store's id. The request keeps both alive.
_stuck = weakref.WeakValueDictionary[int, threading.Event]()
os.register_at_fork(after_in_child=_stuck.clear)


def root_of(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def peek(store: Any, key: str) -> str:
    """Return a key's value, or "" if it has none, in one request. `get` would wait for it."""
    value = store.compare_set(key, _NO_VALUE, _NO_VALUE)
    return "" if value == _NO_VALUE else value.decode(errors="replace")


def table_in(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError):  # Anyone can write to the store.
        return dict(json.loads(text))
    return {}


def set_default(store: Any, key: str, name: str, value: str, limit: int) -> Any:
    """Like `dict.setdefault`, in a table under one key that keeps its latest `limit` entries."""
    text = ""
    while name not in (table := table_in(text)):
        latest = dict([*table.items(), (name, value)][-limit:])
        text = store.compare_set(key, text, json.dumps(latest)).decode()
    return table[name]


def for_connecting(timeout: timedelta) -> timedelta:
    """Sockets in Python and torch's stores count milliseconds in 32 bits, so a longer time may become none."""
    return min(timeout, timedelta(days=20))


def own_client(store: Any, timeout: timedelta) -> Any:
    """A TCP client serves one request at a time, so a call left waiting in a shared one would block the rest."""
    if not isinstance(root := root_of(store), dist.TCPStore):
        return store

    def connect() -> Any:
        # A new client would go on trying to reach a dead server. The old one knows of that at once, unless it is busy.
        with contextlib.suppress(Late):
            call_bounded(lambda: root.check(["c10dplug"]), _PING_SECONDS)
        client = store.clone()
        client.set_timeout(for_connecting(timeout))
        return client

    return in_time(store, timeout.total_seconds(), connect)


def in_time(store: Any, seconds: float, requests: Callable[[], T], margin: float = 0.0) -> T:
    """Make the requests on a helper, since no timeout of torch's covers a server that hangs.

    A helper that sticks is left behind, and the next call for this store waits for it instead of adding another.
    """
    deadline, key, ended = time.monotonic() + seconds + margin, id(root_of(store)), threading.Event()

    def call() -> T:
        try:
            return requests()
        finally:
            ended.set()

    if (earlier := _stuck.get(key)) is None or wait_until(earlier.is_set, seconds):
        with contextlib.suppress(Late):
            return call_bounded(call, deadline - time.monotonic())
        _stuck[key] = ended
    raise dist.DistStoreError(f"timed out after {seconds:g} s while waiting for the store to answer")
