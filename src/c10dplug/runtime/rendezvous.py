"""The meeting of a new group's ranks in the store. A rank that waits for a late one blocks in a single request."""

from __future__ import annotations

import contextlib
import time
import uuid
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_VOID = b"void"


def for_connecting(timeout: timedelta) -> timedelta:
    """Sockets in Python and torch's stores count milliseconds in 32 bits, so a longer time may become none."""
    return min(timeout, timedelta(days=20))


def agree_on_token(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """Return a name for this life of the group, which no earlier group in the same store has had.

    torch reuses group names, and so store keys, when a job restarts or initialises again. Rank 0 therefore numbers the
    lives. It opens the next one, waits until all are there, and gives the verdict: the token. Any other rank joins the
    first open life that has no verdict yet, and moves on if a new rank 0 declares that one void.
    """
    if size == 1:
        return uuid.uuid4().hex
    meeting = _Meeting(dist.PrefixStore(f"c10dplug/{size}", store), size, for_connecting(timeout))
    return meeting.lead() if rank == 0 else meeting.attend(rank)


def own_client(store: Any, timeout: timedelta) -> Any:
    """A TCP client serves one request at a time, so a constructor left waiting in a shared one would block the rest."""
    root = store
    while isinstance(root, dist.PrefixStore):
        root = root.underlying_store
    if not isinstance(root, dist.TCPStore):
        return store
    client = store.clone()
    client.set_timeout(for_connecting(timeout))
    return client


class _Meeting:
    def __init__(self, store: Any, size: int, timeout: timedelta) -> None:
        self._store, self._size, self._timeout = store, size, timeout
        self._deadline = time.monotonic() + timeout.total_seconds()

    def lead(self) -> str:
        store, token = self._store, uuid.uuid4().hex
        life = store.add("lives", 1)
        if life > 1:
            store.set(f"{life - 1}/open", "")
            store.compare_set(f"{life - 1}/verdict", "", _VOID)
        store.set(f"{life}/open", "")
        present: dict[int | None, str] = {peer: f"{life}/here/{peer}" for peer in range(1, self._size)}
        self._await(present)
        while not store.check(list(present.values())):  # One has given up meanwhile.
            self._await(present)
        store.set(f"{life}/verdict", token)
        self._await({None: f"{life}/all-informed"})  # This rank may host the store, so it leaves last.
        return token

    def attend(self, rank: int) -> str:
        store = self._store
        life = max(1, store.add("lives", 0))
        while True:
            here, verdict = f"{life}/here/{rank}", f"{life}/verdict"
            self._await({0: f"{life}/open"})
            if not store.check([verdict]):
                store.set(here, "")
                try:
                    self._await({None: verdict})
                finally:
                    with contextlib.suppress(RuntimeError):  # Not every store can delete.
                        store.delete_key(here)
                if (token := store.get(verdict)) != _VOID:
                    break
            life += 1
        if store.add(f"{life}/informed", 1) == self._size - 1:
            store.set(f"{life}/all-informed", "")
        return token.decode()

    def _await(self, keys: dict[int | None, str]) -> None:
        """Wait for keys, given by the rank that sets each."""
        try:
            self._store.wait(list(keys.values()), timedelta(seconds=max(0.001, self._deadline - time.monotonic())))
        except RuntimeError as error:
            if time.monotonic() < self._deadline - 0.01:
                raise
            absent = [rank for rank, key in keys.items() if rank is not None and not self._store.check([key])]
            who = f"ranks {absent}" if absent else "the other ranks"
            raise dist.DistStoreError(f"timed out after {self._timeout} while waiting for {who} to join") from error
