"""Which ranks of a group with streams could still be harmed by a peer's abort."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable
from typing import Any

from c10dplug.hookspec import GroupContext
from c10dplug.liveness import Process, own_place
from c10dplug.runtime.lifecycle.leftovers import KEPT_UNTIL, key_of
from c10dplug.runtime.lifecycle.notices import POLL_SECONDS, Notices
from c10dplug.runtime.lifecycle.stores import peek

_POLLS = 40  # Ten seconds, counted so that a pause of this process takes none of them.


class Confirmations:
    """A list in the store. Each rank adds a line that names its process, and later one that says that it is safe."""

    def __init__(self, notices: Notices, context: GroupContext) -> None:
        self._notices = notices
        self._key, self._kept = key_of(notices.token, "confirmations"), key_of(notices.token, KEPT_UNTIL)
        self._rank, self._ranks = context.global_ranks[context.rank], context.global_ranks
        self._has_confirmed, self._safe = False, {self._rank}
        self._add([own_place(), os.getpid()])

    def confirm(self) -> None:
        """Say that no unfinished result can do harm here: the group or the process ends, or the program is told."""
        if not self._has_confirmed:
            self._has_confirmed = True
            self._add(None)

    def keep(self) -> None:
        """Have no rank delete the list until `await_peers` has returned."""
        self._post(lambda store: store.set(self._kept, str(time.time() + 2 * _POLLS * POLL_SECONDS)))

    def await_peers(self) -> str | None:
        """Wait until each peer has confirmed or died, or return why one may not know.

        Silence proves nothing. The device of a paused process goes on, and the process reads the result when it wakes.
        """
        for _ in range(_POLLS):
            self._notices.send(self._read)
            if not (silent := [rank for rank in self._ranks if rank not in self._safe]):
                self._post(lambda store: store.set(self._kept, "0"))  # Not every store can delete.
                return None
            if self._notices.is_store_lost:
                break
            time.sleep(POLL_SECONDS)
        return "The store does not answer" if self._notices.store_error else f"Ranks {silent} do not answer"

    def _add(self, process: object) -> None:
        self._post(lambda store: store.append(self._key, json.dumps([self._rank, process]) + "\n"))

    def _post(self, request: Callable[[Any], object]) -> None:
        if len(self._ranks) > 1:  # Without the group's first key, one of these would outlive the others.
            self._notices.send(lambda store: store.check([key_of(self._notices.token)]) and request(store))

    def _read(self, store: Any) -> None:
        for line in peek(store, self._key).splitlines():
            with contextlib.suppress(ValueError, TypeError, ImportError):  # A stray line, or no psutil.
                rank, process = json.loads(line)
                if process is None or Process(*process).has_died():
                    self._safe.add(rank)
