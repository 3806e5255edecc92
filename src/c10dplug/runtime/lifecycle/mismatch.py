"""Finds ranks whose derived collectives differ so that no message meets another, as when each takes itself for root."""

from __future__ import annotations

import contextlib
import math

from c10dplug.runtime.engine.ledger import Ledger
from c10dplug.runtime.engine.operation import Operation
from c10dplug.runtime.health import Health
from c10dplug.runtime.lifecycle.connection import Connection
from c10dplug.runtime.process.threads import Recurring
from c10dplug.signatures import OBSERVER, Disagreement, may_agree, sequence_of, signature_of

_WAITING_SECONDS = 0.5
_KEYS = 8  # Ranks that got through the call may be waiting in a later one.


class MismatchCheck:
    """The first rank that is kept waiting in a collective leaves its signature in the store, and the others compare.

    That takes a request or two from each rank that waits.
    """

    def __init__(self, connection: Connection, ledger: Ledger, health: Health) -> None:
        self._connection, self._ledger, self._health = connection, ledger, health
        self._sequence, self._due = 0, math.inf
        self._comparing = Recurring(self._compare)

    def check(self, now: float) -> None:
        if (operation := self._oldest_derived()) is None:
            return
        if operation.sequence != self._sequence:
            self._sequence, self._due = operation.sequence, now + _WAITING_SECONDS
        elif now >= self._due:
            self._due = math.inf
            self._comparing.wake()

    def _oldest_derived(self) -> Operation | None:
        with self._ledger.lock:
            oldest = next(iter(self._ledger.timed), None)
        return None if oldest is None or oldest.compared is None else oldest

    def _compare(self) -> None:
        operation, store, rank = self._oldest_derived(), self._connection.store, self._health.rank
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
