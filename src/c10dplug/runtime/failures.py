"""How a group failed, and the board in the store through which ranks tell each other."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from c10dplug.runtime.threads import pool

POLL_SECONDS = 0.25
_REASON_LIMIT = 2000


@dataclass(frozen=True)
class Failure:
    kind: Any  # An ErrorType.
    rank: int  # The global rank on which it happened.
    reason: str


class Board:
    """Numbered slots in a job's root store, each with the first failure of one group.

    All the groups of a process share it, so a poll is one request: has the next slot been filled?
    """

    _boards: ClassVar[dict[int, Board]] = {}
    _boards_lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, root: Any) -> None:
        self._root = root
        # A TCP client serves one request at a time, and the program may be blocked in one of its own.
        self._store = root.clone() if isinstance(root, dist.TCPStore) else root
        self._listeners: dict[str, Callable[[Failure], None]] = {}
        self._failures: dict[str, Failure] = {}
        self._next_slot = 0
        self._talking = threading.Lock()
        self._polled = 0.0
        self.lost: str | None = None

    @classmethod
    def join(cls, store: Any, token: str, listener: Callable[[Failure], None], parent: Board | None) -> Board:
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        with cls._boards_lock:
            board = parent or cls._boards.get(id(store)) or cls(store)
            cls._boards[id(board._root)] = board
            board._listeners[token] = listener
        return board

    def leave(self, token: str) -> None:
        with self._boards_lock:
            self._failures.pop(token, None)
            if self._listeners.pop(token, None) is not None and not self._listeners:
                self._boards.pop(id(self._root), None)
                self._root = self._store = None  # A store frees its port or its file with its last reference.

    def publish(self, token: str, failure: Failure, seconds: float) -> Failure:
        """Post a failure unless its group has one already, and return the group's first."""
        record = json.dumps({"group": token, "rank": failure.rank, "reason": failure.reason[:_REASON_LIMIT]})

        def post(store: Any) -> None:
            while token in self._listeners and token not in self._failures:
                self._read(store.compare_set(self._key(), "", record), token)

        pool.run_within(seconds, lambda: self._talk(post))
        first = self._failures.get(token, failure)
        return failure if first.rank == failure.rank else first

    def poll(self, wait_seconds: float = 0.0) -> None:
        """Look for news in the background, unless that was done a moment ago or the store is not answering."""
        now = time.monotonic()
        if now - self._polled < POLL_SECONDS or self._talking.locked() or self.lost:
            return
        self._polled = now

        def read_news(store: Any) -> None:
            while store.check([self._key()]):
                self._read(store.get(self._key()))

        pool.run_within(wait_seconds, lambda: self._talk(read_news))

    def _key(self) -> str:
        return f"c10dplug/failure/{self._next_slot}"

    def _read(self, data: bytes, publishing: str | None = None) -> None:
        self._next_slot += 1
        with contextlib.suppress(ValueError, KeyError, TypeError):  # Anyone can write to the store.
            record = json.loads(data)
            token, failure = (
                record["group"],
                Failure(ErrorType.REMOTE_ERROR, int(record["rank"]), str(record["reason"])),
            )
            if (listener := self._listeners.get(token)) is not None:
                self._failures.setdefault(token, failure)
                if token != publishing:
                    listener(failure)

    def _talk(self, conversation: Callable[[Any], None]) -> None:
        with self._talking:
            store = self._store
            if self.lost or store is None:
                return
            try:
                conversation(store)
            except RuntimeError as error:
                self.lost = first_line(error)

    @classmethod
    def forget_all(cls) -> None:
        cls._boards, cls._boards_lock = {}, threading.Lock()


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Board.forget_all)
