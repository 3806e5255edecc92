"""Which ranks of a group with streams could still be harmed by a peer's abort."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from c10dplug.hookspec import GroupContext
from c10dplug.liveness import Process, own_place
from c10dplug.runtime.lifecycle.leftovers import KEPT_UNTIL, key_of
from c10dplug.runtime.lifecycle.notices import POLL_SECONDS, Notices
from c10dplug.runtime.lifecycle.stores import peek

_POLLS = 40  # Ten seconds, counted so that a pause of this process takes none of them.


class Confirmations:
    """A list in the store. Each rank adds a line that names its process, and later one that says that it is safe.

    That line also names the groups into which the rank may pass what an abort releases. Their ranks count too.
    """

    def __init__(self, notices: Notices, context: GroupContext) -> None:
        self._notices, self._kept = notices, key_of(notices.token, KEPT_UNTIL)
        self._rank, self._size = context.global_ranks[context.rank], context.size
        self._has_confirmed = False
        self._sizes = {notices.token: context.size}  # Of the groups that count, by their tokens.
        self._safe: defaultdict[str, set[int]] = defaultdict(set, {notices.token: {self._rank}})
        self._unsafe = {(notices.token, rank) for rank in context.global_ranks}
        self._add([own_place(), os.getpid()], {})

    def confirm(self, behind: Sequence[Confirmations] = ()) -> None:
        """Say that no unfinished result can do harm here: the group or the process ends, or the program is told."""
        if not self._has_confirmed:
            self._has_confirmed = True
            self._add(None, {each._notices.token: each._size for each in behind if each._size > 1})

    def keep(self) -> None:
        """Have no rank delete the list until `await_peers` has returned."""
        self._post(lambda store: store.set(self._kept, str(time.time() + 2 * _POLLS * POLL_SECONDS)))

    def await_peers(self) -> str | None:
        """Wait until each peer has confirmed or died, or return why one may not know.

        Silence proves nothing. The device of a paused process goes on, and the process reads the result when it wakes.
        """
        for _ in range(_POLLS):
            self._notices.send(self._read)
            if not self._unsettled():
                self._post(lambda store: store.set(self._kept, "0"))  # Not every store can delete.
                return None
            if self._notices.is_store_lost:
                break
            time.sleep(POLL_SECONDS)
        silent = sorted({rank for token, rank in self._unsafe.copy() if rank not in self._safe[token]})
        return "The store does not answer" if self._notices.store_error else f"Ranks {silent} do not answer"

    def _unsettled(self) -> list[str]:
        return [token for token, size in self._sizes.copy().items() if len(self._safe[token]) < size]

    def _add(self, process: object, behind: dict[str, int]) -> None:
        line = json.dumps([self._rank, process, behind]) + "\n"
        self._post(lambda store: store.append(key_of(self._notices.token, "confirmations"), line))

    def _post(self, request: Callable[[Any], object]) -> None:
        if self._size > 1:  # Without the group's first key, one of these would outlive the others.
            self._notices.send(lambda store: store.check([key_of(self._notices.token)]) and request(store))

    def _read(self, store: Any) -> None:
        read: set[str] = set()
        while token := next((each for each in self._unsettled() if each not in read), None):  # A list may name more.
            read.add(token)
            for line in peek(store, key_of(token, "confirmations")).splitlines():
                with contextlib.suppress(ValueError, TypeError, AttributeError, ImportError):  # Stray, or no psutil.
                    rank, process, behind = json.loads(line)
                    self._sizes |= {other: int(size) for other, size in behind.items()}
                    if process is None or Process(*process).has_died():
                        self._safe[token].add(rank)
                    else:
                        self._unsafe.add((token, rank))
