"""The board in the store, through which the ranks of a group tell each other of failures."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar

import torch.distributed as dist

from c10dplug.runtime.health import Failure, Health, Kind, summary
from c10dplug.runtime.signals import held
from c10dplug.runtime.threads import Chore, has_ended, pool

POLL_SECONDS = 0.25
STORE_SECONDS = 0.5  # How long anyone waits for the store, which may be gone.
_LONGEST_RETRY_SECONDS = 60.0
_REASON_LIMIT = 2000
_REMEMBERED = 1024


class Board:
    """Numbered slots in a job's root store, each with one notice about one group.

    All the groups of a process share it, so a poll is one request: has the next slot been filled? Only helper threads
    talk to the store.
    """

    _boards: ClassVar[dict[int, Board]] = {}
    _lock: ClassVar[threading.RLock] = threading.RLock()

    def __init__(self, root: Any) -> None:
        self._root = root
        # A TCP client serves one request at a time, and the program may be blocked in one of its own.
        self._store = root.clone() if isinstance(root, dist.TCPStore) else root
        self._seats: dict[str, Seat] = {}
        self._failures: OrderedDict[str, Failure] = OrderedDict()  # Also of groups that this rank has yet to join.
        self._next_slot = 0
        self._talking = threading.Lock()
        self._reading = Chore(lambda: self._talk(self._read_news))
        self._next_poll, self._pause = 0.0, POLL_SECONDS
        self.lost: str | None = None  # Why the last conversation failed.

    @classmethod
    @held
    def join(cls, store: Any, token: str, health: Health, parent: Seat | None) -> Seat:
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        with cls._lock:
            board = parent.board if parent else cls._boards.get(id(store)) or cls(store)
            cls._boards[id(board._root)] = board
            seat = board._seats[token] = Seat(board, token, health)
        if (failure := board._failures.get(token)) is not None:
            health.fail(failure, None)
        return seat

    @held
    def leave(self, token: str) -> None:
        with self._lock:
            if self._seats.pop(token, None) is not None and not self._seats:
                self._boards.pop(id(self._root), None)
                self._root = self._store = None  # A store frees its port or its file with its last reference.

    def poll(self, wait_seconds: float = 0.0) -> None:
        """Look for news in the background, unless that was done a moment ago."""
        now = time.monotonic()
        if now >= self._next_poll:
            self._next_poll = now + self._pause
            self._reading.start()
            if wait_seconds:
                self._reading.wait(wait_seconds)

    def publish(self, token: str, failure: Failure) -> Failure:
        """Post a failure unless its group has one already, and return the group's first."""
        notice = {
            "rank": failure.rank,
            "reason": failure.reason[:_REASON_LIMIT],
            "connecting": failure.while_connecting,
        }
        if token in self._seats and token not in self._failures:
            self.post(token, notice, lambda: token in self._failures)
        first = self._failures.get(token, failure)
        return failure if first.rank == failure.rank else first

    def post(self, token: str, notice: dict[str, object], is_posted: Callable[[], bool]) -> None:
        record = json.dumps({"group": token, **notice})

        def take_a_slot(store: Any) -> None:
            while not is_posted():
                self._read(store.compare_set(self._key(), "", record), None if "left" in notice else token)

        has_ended(pool.submit(lambda: self._talk(take_a_slot), surely=True), STORE_SECONDS)

    def _key(self) -> str:
        return f"c10dplug/failure/{self._next_slot}"

    def _read_news(self, store: Any) -> None:
        while store.check([self._key()]):
            self._read(store.get(self._key()), None)

    def _read(self, data: bytes, publishing: str | None) -> None:
        self._next_slot += 1
        with contextlib.suppress(ValueError, KeyError, TypeError):  # Anyone can write to the store.
            record = json.loads(data)
            token = str(record["group"])
            if "left" in record:
                self._seats[token].leavers.add(int(record["left"]))
                return
            failure = Failure(Kind.REMOTE_ERROR, int(record["rank"]), str(record["reason"]), bool(record["connecting"]))
            self._failures.setdefault(token, failure)
            if len(self._failures) > _REMEMBERED:
                self._failures.popitem(last=False)
            if token not in self._seats and publishing is None:
                next(filter(None, (seat.on_failure_elsewhere for seat in self._seats.copy().values())), bool)()
            elif token != publishing:  # The publisher fails the group itself, with its own cause.
                self._seats[token].health.fail(failure, None)

    def _talk(self, conversation: Callable[[Any], None]) -> None:
        with self._talking:
            if (store := self._store) is None:
                return
            try:
                conversation(store)
            except Exception as error:
                self.lost, self._pause = summary(error), min(2 * self._pause, _LONGEST_RETRY_SECONDS)
            else:
                self.lost, self._pause = None, POLL_SECONDS

    @classmethod
    def forget_all(cls) -> None:
        cls._boards, cls._lock = {}, threading.RLock()


class Seat:
    """One group's place at the board."""

    def __init__(self, board: Board, token: str, health: Health) -> None:
        self.board, self.health, self._token = board, health, token
        self.leavers: set[int] = set()  # The global ranks that will receive nothing more.
        self.on_failure_elsewhere: Callable[[], object] | None = None  # In a group that this process is not in.
        self._has_left = False
        health.first_of = self.publish

    def publish(self, failure: Failure) -> Failure:
        return self.board.publish(self._token, failure)

    def announce_leaving(self) -> None:
        rank = self.health.rank
        if rank not in self.leavers:
            self.board.post(self._token, {"left": rank}, lambda: rank in self.leavers or self._has_left)

    def leave(self) -> None:
        self._has_left = True
        self.board.leave(self._token)


os.register_at_fork(after_in_child=Board.forget_all)
