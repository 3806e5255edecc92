"""Finds out through the store why a collective is late: ranks that disagree, or ranks that are absent."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from c10dplug.hookspec import GroupContext
from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.health import quoting_gloo
from c10dplug.runtime.lifecycle.connection import Connection
from c10dplug.runtime.lifecycle.stores import STORE_SECONDS, in_time
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.process.threads import Recurring
from c10dplug.signatures import OBSERVER, Disagreement, may_agree, sequence_of, signature_of

_WAITING_SECONDS = 0.5
_KEYS = 8  # Ranks that got through the call may be waiting in a later one.
_COUNTING_SECONDS = 2.0
_COLLECTIVES = 2**32  # An arrival is one number, which `add` reads without waiting for its key.


class MismatchCheck:
    """For signatures that never meet, as when each rank takes itself for the root.

    The first rank that is kept waiting leaves its signature in the store, and the others compare.
    """

    def __init__(self, connection: Connection, queue: Queue) -> None:
        self._connection, self._queue, self._health = connection, queue, connection.health
        self._link, self._sequence, self._due = connection.links[0], 0, math.inf
        self._comparing = Recurring(self._compare)

    def check(self, now: float) -> None:
        if (operation := self._oldest_compared()) is None:
            return
        if operation.sequence != self._sequence:
            self._sequence, self._due = operation.sequence, now + _WAITING_SECONDS
        elif now >= self._due:
            self._due = math.inf
            self._comparing.wake()

    def _oldest_compared(self) -> Operation | None:
        with self._queue.lock:
            oldest = next(iter(self._queue.timed), None)
        is_compared = oldest and (oldest.compared is not None or self._link.takes_signature(oldest.call[0]))
        return oldest if is_compared else None

    def _compare(self) -> None:
        operation, store, rank = self._oldest_compared(), self._connection.store, self._health.rank
        if operation is None or store is None or (call := operation.call)[0] == OBSERVER:
            return
        mine, posted = signature_of(call, operation.sequence), ""
        with contextlib.suppress(Exception):  # Without the store, the timeout ends the call.
            while True:
                posted = store.compare_set(
                    f"waiting/{operation.sequence % _KEYS}", posted, f"{rank} {mine.hex()}"
                ).decode()
                peer, digits = posted.split()
                if sequence_of(theirs := bytes.fromhex(digits)) >= operation.sequence:
                    break
            if not may_agree(theirs, mine) and sequence_of(theirs) == operation.sequence:
                self._health.report(str(error := Disagreement({int(peer): theirs, rank: mine})), error)


class Arrivals:
    """Who has come to one `monitored_barrier`. The texts have stock Gloo's phrases, in which ranks are the group's."""

    def __init__(self, context: GroupContext, store: Any, number: int, seconds: float, names_all: bool) -> None:
        self._context, self._store, self._number = context, store, number
        self._seconds, self._names_all = seconds, names_all

    def arrive(self, collectives: int) -> None:
        """`collectives` is how many this rank has issued."""
        with contextlib.suppress(RuntimeError):  # A barrier that is on time needs no store.
            key, store = f"arrivals/{self._context.rank}", self._store
            in_time(store, STORE_SECONDS, lambda: store.set(key, str(self._number * _COLLECTIVES + collectives)))

    def complaint(self) -> str:
        """Name the ranks that have not arrived as often as this one, or that have skipped a collective."""
        rank, ranks, milliseconds = self._context.rank, self._context.global_ranks, round(self._seconds * 1000)
        parts, arrivals = [], self._read()
        issued = {ranks[peer]: count for peer, (number, count) in enumerate(arrivals) if number == self._number}
        if absent := [peer for peer, (number, _) in enumerate(arrivals) if number < self._number]:
            named = f"Ranks {', '.join(map(str, absent))}" if self._names_all else f"Rank {absent[0]}"
            late = ", ".join(f"rank {ranks[peer]}" for peer in absent)
            parts.append(f"{late} did not arrive within {self._seconds:g} s")
            parts.append(quoting_gloo(f"{named} failed to pass monitoredBarrier in {milliseconds} ms"))
        elif len(set(issued.values())) > 1:
            extremes = (find(issued, key=issued.__getitem__) for find in (min, max))
            counts = " and ".join(f"{issued[each]} on rank {each}" for each in extremes)
            parts.append(f"the ranks disagree: the collectives before the barrier number {counts}")
        if not self._seconds and len(ranks) > 1:
            parts.append(quoting_gloo(f"Rank {rank} timed out in monitoredBarrier after 0 ms"))
        return ". ".join(parts)

    def own_part(self) -> str:
        """Say what became of this rank. On stock Gloo, rank 0 is the monitor."""
        if (rank := self._context.rank) == 0:
            return self.complaint()
        return quoting_gloo(
            f"Rank {rank} successfully reached monitoredBarrier, "
            "but received errors while waiting for send/recv from rank 0"
        )

    def _read(self) -> list[tuple[int, int]]:
        peers, store = range(self._context.size), self._store

        def ask() -> list[tuple[int, int]]:
            return [divmod(store.add(f"arrivals/{each}", 0), _COLLECTIVES) for each in peers]

        with contextlib.suppress(Exception):
            return in_time(store, _COUNTING_SECONDS + len(peers) / 100, ask)
        return []
