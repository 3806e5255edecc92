"""Finds out who is missing from a `monitored_barrier`. The store is read only once the barrier is late."""

from __future__ import annotations

import contextlib

from c10dplug.runtime.connection import Connection


class RollCall:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._calls = 0

    def answer(self) -> None:
        self._calls += 1
        with contextlib.suppress(RuntimeError):  # A barrier that is on time needs no store.
            self._connection.store.set(f"roll-call/{self._connection.context.rank}", str(self._calls))

    def absent(self) -> list[int]:
        """Return the global ranks that have not answered as often as this one."""
        store, ranks = self._connection.store, self._connection.context.global_ranks
        if store is None:
            return []
        return [rank for peer, rank in enumerate(ranks) if store.add(f"roll-call/{peer}", 0) < self._calls]
