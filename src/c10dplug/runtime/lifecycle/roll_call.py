"""Finds out who is missing from a `monitored_barrier`. The store is read only if the barrier is late or fails."""

from __future__ import annotations

import contextlib
from typing import Any

from c10dplug.hookspec import GroupContext
from c10dplug.runtime.lifecycle.stores import STORE_SECONDS, in_time

_STORE_SECONDS = 2.0


class RollCall:
    """One rank's part in one barrier. Its texts have stock Gloo's phrases, in which ranks are the group's."""

    def __init__(self, context: GroupContext, store: Any, number: int, seconds: float, names_all: bool) -> None:
        self._context, self._store, self._number = context, store, number
        self._seconds, self._names_all = seconds, names_all

    def answer(self) -> None:
        with contextlib.suppress(RuntimeError):  # A barrier that is on time needs no store.
            key, store = f"roll-call/{self._context.rank}", self._store
            in_time(store, STORE_SECONDS, lambda: store.set(key, str(self._number)))

    def complaint(self) -> str:
        """Name the ranks that have not answered as often as this one, if there are any."""
        rank, ranks, milliseconds = self._context.rank, self._context.global_ranks, round(self._seconds * 1000)
        parts = []
        if absent := self._absent():
            named = f"Ranks {', '.join(map(str, absent))}" if self._names_all else f"Rank {absent[0]}"
            late = ", ".join(f"rank {ranks[peer]}" for peer in absent)
            parts.append(f"{late} did not arrive within {self._seconds:g} s")
            parts.append(f"{named} failed to pass monitoredBarrier in {milliseconds} ms")
        if not self._seconds and len(ranks) > 1:
            parts.append(f"Rank {rank} timed out in monitoredBarrier after 0 ms")
        return ". ".join(parts)

    def own_part(self) -> str:
        """Say what became of this rank. On stock Gloo, rank 0 is the monitor."""
        if (rank := self._context.rank) == 0:
            return self.complaint()
        return (
            f"Rank {rank} successfully reached monitoredBarrier, "
            "but received errors while waiting for send/recv from rank 0"
        )

    def _absent(self) -> list[int]:
        peers, store = range(self._context.size), self._store

        def ask() -> list[int]:
            return [each for each in peers if store.add(f"roll-call/{each}", 0) < self._number]

        with contextlib.suppress(Exception):
            return in_time(store, _STORE_SECONDS + len(peers) / 100, ask)
        return []
