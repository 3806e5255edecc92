"""The board in the store, through which the ranks of a group tell each other of failures."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, ClassVar

from c10dplug.hookspec import GroupContext
from c10dplug.runtime.health import Failure, Health, Kind, Phase, summary
from c10dplug.runtime.lifecycle import leftovers
from c10dplug.runtime.lifecycle.leftovers import BELL, HEALTHY, key_of
from c10dplug.runtime.lifecycle.stores import STORE_SECONDS, in_time, own_client, peek, root_of
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import NoThread, has_ended, pool

__all__ = ["POLL_SECONDS", "STORE_SECONDS", "Board", "Seat"]

POLL_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 60.0
_REASON_LIMIT = 2000
_SLICES = 10
_LATEST = "c10dplug/board/latest"  # The token of the last group to fail, unless its program wanted that.
_SILENT = "it does not answer"


class Board:
    """A key in the job's root store for each group, which takes its first notice, and a bell that follows any notice.

    All the groups of a process share it, so a poll is one request: has the bell changed? One helper at a time talks
    to the store, in rounds. A round sends and reads for everyone who asked before it began.
    """

    _boards: ClassVar[dict[int, Board]] = {}
    _lock: ClassVar[threading.RLock] = threading.RLock()
    _known: ClassVar[deque[str]] = deque(maxlen=1024)  # The tokens of this process's own groups that have failed.

    def __init__(self, root: Any, client: Any) -> None:
        self._root, self._store = root, client
        self._seats: set[Seat] = set()
        self._outbox: deque[Callable[[], object]] = deque()
        self._next_round: Future[None] | None = None
        self._is_talking = False
        self._next_poll, self._pause = 0.0, POLL_SECONDS
        self._bell: str | None = None  # As it was when `_latest` was read.
        self._latest: str | None = None
        self.lost: str | None = None  # Why the last round failed, or that this one hangs.

    @classmethod
    @held
    def join(cls, context: GroupContext, token: str, health: Health, parent: Seat | None) -> Seat:
        root, board = root_of(context.store), None
        while True:
            with cls._lock:
                if board := parent.board if parent else cls._boards.get(id(root), board):
                    cls._boards[id(board._root)] = board
                    board._seats.add(seat := Seat(board, token, context, health))
                    return seat
            seconds = context.timeout.total_seconds()
            board = cls(root, in_time(root, seconds, partial(own_client, root, context.timeout)))

    @held
    def leave(self, seat: Seat) -> None:
        with self._lock:
            self._seats.discard(seat)
            if not self._seats:
                self._boards.pop(id(self._root), None)
                self._root = self._store = None  # A store frees its port or its file with its last reference.

    def poll(self, wait_seconds: float = 0.0) -> None:
        """Look for news in the background, unless that was done a moment ago.

        With `wait_seconds`, look anew in any case, and wait for the answer, unless the store is known to be lost.
        """
        now = time.monotonic()
        if now >= self._next_poll or (wait_seconds and not self.lost):
            self._next_poll = now + self._pause
            self._await(self._ask(pool.run), wait_seconds)

    def post(self, message: Callable[[Any], object]) -> None:
        """Have `message` called with the store. If that hangs, it stays in the outbox."""
        if (store := self._store) is not None:
            self._outbox.append(partial(message, store))
            self._await(self._ask(pool.run_surely), STORE_SECONDS)

    @held
    def _ask(self, run: Callable[[Callable[[], None]], None]) -> Future[None] | None:
        with self._lock:
            next_round = self._next_round = self._next_round or Future()
            was_talking, self._is_talking = self._is_talking, True
        if not was_talking:
            try:
                run(self._serve)
            except NoThread:
                self._is_talking = False
                return None
        return next_round

    def _await(self, next_round: Future[None] | None, seconds: float) -> None:
        if next_round is None or not seconds or self.lost is _SILENT:
            return
        # In slices, so that a pause of this process is not taken for one of the store's.
        if not any(has_ended(next_round, seconds / _SLICES) for _ in range(_SLICES)):
            with self._lock:
                if self._is_talking:
                    self.lost = _SILENT

    def _serve(self) -> None:
        with self._lock:
            this_round, self._next_round = self._next_round or Future(), None
        lost = self._talk(self._read_news)
        with self._lock:
            self.lost, self._pause = lost, min(2 * self._pause, _LONGEST_RETRY_SECONDS) if lost else POLL_SECONDS
            self._is_talking, is_wanted = False, self._next_round is not None or bool(self._outbox)
        if is_wanted:  # On another helper, since a group takes a while to fail.
            self._ask(pool.run_surely if self._outbox else pool.run)
        try:
            for seat in self._seats.copy():
                seat.deliver()
        finally:
            this_round.set_result(None)

    def _talk(self, conversation: Callable[[Any], None]) -> str | None:
        """Return why it failed."""
        try:
            while self._outbox:
                self._outbox.popleft()()
            if (store := self._store) is not None:
                conversation(store)
        except Exception as error:
            return summary(error)
        return None

    def _read_news(self, store: Any) -> None:
        bell, seats = peek(store, BELL), self._seats.copy()
        listener = next(filter(None, (seat.on_failure_elsewhere for seat in seats)), None)
        latest = self._latest
        if listener and bell != self._bell:  # Before the seats, so that a failure of one of them is known by then.
            self._bell, latest = bell, peek(store, _LATEST)
        for seat in seats:
            seat.read(store, bell)
        # What the first reading finds is older than the board.
        if listener and self._latest not in (None, latest) and latest not in self._known:
            listener()
        self._latest = latest

    @classmethod
    def forget_all(cls) -> None:
        cls._boards, cls._lock = {}, threading.RLock()


class Seat:
    """One group's place at the board."""

    def __init__(self, board: Board, token: str, context: GroupContext, health: Health) -> None:
        self.board, self.health, self._token = board, health, token
        self.leavers: set[int] = set()  # The global ranks that will receive nothing more. Read while draining.
        self.on_failure_elsewhere: Callable[[], object] | None = None  # In a group that this process is not in.
        self._address, self._size = leftovers.address_of(context.store), context.size
        self._first: Failure | None = None
        self._last_read = "", False
        self._has_published = self._has_announced = self._has_left = False
        health.first_of = self.publish

    def publish(self, failure: Failure) -> Failure:
        """Post a failure unless the group has one already, and return the group's first."""
        self._has_published = True  # The caller fails the group itself, with its own cause.
        if self._first is None and not self._has_left:
            self.board.post(partial(self._post_failure, failure))
        return failure if self._first is None or self._first.rank == failure.rank else self._first

    def announce_leaving(self) -> None:
        if not self._has_announced and not self._has_left:
            self._has_announced = True
            self.board.post(self._post_leaving)

    def announce_retiring(self, reason: str) -> None:
        """This fails nobody, so a peer may finish its last collective. But it explains whatever fails from now on."""
        if not self._has_left:
            notice = _notice(Failure(Kind.COMM_ERROR, self.health.rank, reason, deliberate=True), is_final=False)
            self.board.post(lambda store: store.compare_set(key_of(self._token), HEALTHY, notice))

    @held
    def leave(self) -> None:
        with Board._lock:
            if not self._has_left:
                self._has_left = True
                self.board.leave(self)
                leftovers.note_closed(self._address, self._token, self._size)

    def deliver(self) -> None:
        if self._first is not None and not self._has_published:
            self.health.fail(self._first, None)

    def read(self, store: Any, bell: str) -> None:
        is_draining = self.health.phase is Phase.DRAINING
        if not bell or self._first is not None or self._last_read == (bell, is_draining):
            return
        failure, is_final = _parse(peek(store, key_of(self._token)) or leftovers.archived(store, self._token))
        if is_final:
            self._learn(failure)
        if is_draining:
            self.leavers.update(map(int, filter(str.isdecimal, peek(store, key_of(self._token, "leavers")).split())))
        self._last_read = bell, is_draining

    def _post_failure(self, own: Failure, store: Any) -> None:
        key, notice = key_of(self._token), _notice(own)
        state = store.compare_set(key, HEALTHY, notice).decode(errors="replace")
        if state in (HEALTHY, ""):  # That is how stores say that the key is gone.
            self._learn(_parse(leftovers.archived(store, self._token))[0])
            return
        first, is_final = _parse(state)
        self._learn(first)
        if first is not None and not is_final:
            store.compare_set(key, state, _notice(first))
        elif state == notice and not own.deliberate:
            store.set(_LATEST, self._token)
        leftovers.ring(store)  # Also after another's notice, whose writer may have died before it rang.

    def _post_leaving(self, store: Any) -> None:
        store.append(key_of(self._token, "leavers"), f"{self.health.rank} ")
        leftovers.ring(store)

    def _learn(self, first: Failure | None) -> None:
        Board._known.append(self._token)
        self._first = self._first or first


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


os.register_at_fork(after_in_child=Board.forget_all)
