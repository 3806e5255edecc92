"""Failure notices, through which the ranks of a group tell each other of failures.

Each group has a key in the job's root store, which takes its first notice. One more key, the revision, changes after
any notice, so a poll is one request however many groups a process has.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from c10dplug.hookspec import GroupContext
from c10dplug.runtime.health import Failure, Health, Kind, Phase, summary
from c10dplug.runtime.lifecycle import leftovers
from c10dplug.runtime.lifecycle.leftovers import HEALTHY, key_of, new_token
from c10dplug.runtime.lifecycle.stores import STORE_SECONDS, own_client, peek, root_of
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import Job, Recurring, pool, wait_until

POLL_SECONDS = 0.25
NOTICE_SECONDS = 2 * POLL_SECONDS + 0.1  # By then a peer with an operation in flight has acted on a notice.
_LONGEST_RETRY_SECONDS = 60.0
_REASON_LIMIT = 2000
_SLICES = 10
_REVISION = "c10dplug/notices/revision"
_LATEST = "c10dplug/notices/latest"  # The token of the last group to fail, unless its program wanted that.

_pollers: dict[int, _Poller] = {}  # By the id of the root store.
_lock = threading.RLock()
_own_failures: deque[str] = deque(maxlen=1024)  # The tokens of this process's groups.
os.register_at_fork(after_in_child=_pollers.clear)
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Notices:
    """Sends and receives those of one group."""

    def __init__(self, context: GroupContext, token: str) -> None:
        self.token, self._address, self._size = token, leftovers.address_of(context.store), context.size
        self.leavers: set[int] = set()  # The global ranks that will receive nothing more. Read while draining.
        self.outside_listeners: list[Job] = []  # Called when a group fails that this process is not in.
        self._first: Failure | None = None
        self._last_read = "", False
        self._has_published = self._has_announced = False

    @held
    def subscribe(self, context: GroupContext, health: Health, parent: Notices | None) -> None:
        """From now on a peer's notice fails `health`."""
        self._health, root, new = health, root_of(context.store), None
        while True:
            with _lock:
                if poller := parent._poller if parent else _pollers.get(id(root), new):
                    self._poller: _Poller = poller
                    _pollers[id(poller.root)] = poller
                    poller.groups.add(self)
                    return
            new = _Poller(root, own_client(root, context.timeout))

    @held
    def unsubscribe(self) -> None:
        with _lock:
            if self in (poller := self._poller).groups:
                poller.groups.remove(self)
                leftovers.note_closed(self._address, self.token, self._size)
            if not poller.groups:
                _pollers.pop(id(poller.root), None)
                poller.root = poller.client = None  # A store frees its port or its file with its last reference.

    @property
    def store_error(self) -> str | None:
        return "it does not answer" if self._poller.is_hung() else self._poller.error

    @property
    def is_store_lost(self) -> bool:
        """One that is only slow is not."""
        return self._poller.error is not None

    def poll(self, seconds: float = 0.0) -> None:
        """Look for notices in the background, unless that was done a moment ago.

        With `seconds`, look anew in any case, and wait for the answer, unless the store is known to be lost.
        """
        poller, now = self._poller, time.monotonic()
        if now >= poller.next_poll or (seconds and not self.store_error):
            poller.next_poll = now + poller.pause
            poller.exchange(pool.run, seconds)
        if seconds:
            self._deliver()

    def publish(self, failure: Failure) -> Failure:
        """Post a failure unless the group has one already, and return the group's first."""
        self._has_published = True  # The caller fails the group itself, with its own cause.
        if self._first is None:
            self.send(partial(self._post_failure, failure))
        return failure if self._first is None or self._first.rank == failure.rank else self._first

    def announce_leaving(self) -> None:
        def post(store: Any) -> None:
            store.append(key_of(self.token, "leavers"), f"{self._health.rank} ")
            store.set(_REVISION, new_token())

        if not self._has_announced:
            self._has_announced = True
            self.send(post)

    def announce_retiring(self, reason: str) -> None:
        """This fails nobody, so a peer may finish its last collective. But it explains whatever fails from now on."""
        notice = _notice(Failure(Kind.COMM_ERROR, self._health.rank, reason, deliberate=True), is_final=False)
        self.send(lambda store: store.compare_set(key_of(self.token), HEALTHY, notice))

    def send(self, message: Callable[[Any], object]) -> None:
        """Have `message` called with the store. If that hangs, it stays in the outbox."""
        if (store := self._poller.client) is not None and self in self._poller.groups:
            self._poller.outbox.append(partial(message, store))
            self._poller.exchange(pool.run_surely, STORE_SECONDS)

    def _post_failure(self, own: Failure, store: Any) -> None:
        key, notice = key_of(self.token), _notice(own)
        state = store.compare_set(key, HEALTHY, notice).decode(errors="replace")
        if state in (HEALTHY, ""):  # That is how stores say that the key is gone.
            self._learn(_parse(leftovers.archived(store, self.token))[0])
            return
        first, is_final = _parse(state)
        self._learn(first)
        if first is not None and not is_final:
            store.compare_set(key, state, _notice(first))
        elif state == notice and not own.deliberate:
            store.set(_LATEST, self.token)
        store.set(_REVISION, new_token())  # Also after another's notice, whose writer may have died before this.

    def read(self, store: Any, revision: str) -> None:
        is_draining = self._health.phase is Phase.DRAINING
        if not revision or self._first is not None or self._last_read == (revision, is_draining):
            return
        failure, is_final = _parse(peek(store, key_of(self.token)) or leftovers.archived(store, self.token))
        if is_final:
            self._learn(failure)
            pool.run_surely(self._deliver)  # A group takes a while to fail, and the others need the poller.
        if is_draining:
            self.leavers.update(map(int, filter(str.isdecimal, peek(store, key_of(self.token, "leavers")).split())))
        self._last_read = revision, is_draining

    def _learn(self, first: Failure | None) -> None:
        _own_failures.append(self.token)
        self._first = self._first or first

    def _deliver(self) -> None:
        if self._first is not None and not self._has_published:
            self._health.fail(self._first, None)


class _Poller:
    """The one helper that talks to a root store, for all the groups of the process."""

    def __init__(self, root: Any, client: Any) -> None:
        self.root, self.client = root, client
        self.groups: set[Notices] = set()
        self.outbox: deque[Job] = deque()
        self.next_poll, self.pause = 0.0, POLL_SECONDS
        self.error: str | None = None  # Of the last exchange.
        self.is_hung: Callable[[], bool] = bool
        self._exchanges = Recurring(self._send_and_read)
        self._revision: str | None = None  # As it was when `_latest` was read.
        self._latest: str | None = None

    def exchange(self, start: Callable[[Job], None], seconds: float) -> None:
        has_ended = self._exchanges.wake(start)
        # In slices, so that a pause of this process is not taken for one of the store's.
        if seconds and not self.is_hung() and not any(wait_until(has_ended, seconds / _SLICES) for _ in range(_SLICES)):
            self.is_hung = lambda: not has_ended()

    def _send_and_read(self) -> bool:
        try:
            while self.outbox:
                self.outbox.popleft()()
            if (store := self.client) is not None:
                self._read(store)
            self.error, self.pause = None, POLL_SECONDS
        except Exception as error:
            self.error, self.pause = summary(error), min(2 * self.pause, _LONGEST_RETRY_SECONDS)
        return bool(self.outbox)

    def _read(self, store: Any) -> None:
        revision, groups, latest = peek(store, _REVISION), self.groups.copy(), self._latest
        listeners = [listener for group in groups for listener in group.outside_listeners]
        if listeners and revision != self._revision:  # Before the groups, so that a failure of one is known by then.
            self._revision, latest = revision, peek(store, _LATEST)
        for group in groups:
            group.read(store, revision)
        # What the first reading finds is older than the poller.
        if listeners and self._latest not in (None, latest) and latest not in _own_failures:
            pool.run_surely(listeners[0])
        self._latest = latest


def _notice(failure: Failure, is_final: bool = True) -> str:
    fields = {"rank": failure.rank, "reason": failure.reason[:_REASON_LIMIT], "connecting": failure.while_connecting}
    return json.dumps(fields | {"deliberate": failure.deliberate, "final": is_final})


def _parse(notice: str) -> tuple[Failure | None, bool]:
    """Return the failure, and whether it ends the group on every rank."""
    with contextlib.suppress(ValueError, KeyError, TypeError):  # Anyone can write to the store.
        fields = json.loads(notice)
        connecting, deliberate = bool(fields["connecting"]), bool(fields["deliberate"])
        failure = Failure(Kind.REMOTE_ERROR, int(fields["rank"]), str(fields["reason"]), connecting, deliberate)
        return failure, bool(fields["final"])
    return None, False
