"""The one thread that makes all the calls of a library that declares ``single_thread``."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from c10dplug.operations import OPERATIONS
from c10dplug.runtime.health import Health, Stopped
from c10dplug.runtime.link.hooks import WAIT
from c10dplug.runtime.process.threads import start_helper

T = TypeVar("T")

_LOOK_SECONDS = 0.05

_of_plugins: dict[str, Owner] = {}
os.register_at_fork(after_in_child=_of_plugins.clear)


class Owner:
    """A daemon, like every helper. That of a whole plugin lives as long as the process."""

    def __init__(self) -> None:
        self._inbox = queue.SimpleQueue[Callable[[], None] | None]()
        self._users = [None]  # Appending and popping need no lock.
        self._thread: int | None = None
        self._has_ended, self._process = False, os.getpid()
        start_helper(self._serve)

    @classmethod
    def for_communicator(cls, plugin: str, scope: str) -> Owner:
        if scope == "communicator":
            return cls()
        return (_of_plugins.get(plugin) or _of_plugins.setdefault(plugin, cls())).share()

    def share(self) -> Owner:
        self._users.append(None)
        return self

    def release(self) -> None:
        self._users.pop()
        if not self._users:
            self._inbox.put(None)

    def construct(self, connect: Callable[[], T]) -> T:
        try:
            return self.call(connect)
        except BaseException:
            self.release()
            raise

    def _serve(self) -> None:
        self._thread = threading.get_ident()
        while job := self._inbox.get():
            job()
            del job  # It holds tensors.
        self._thread, self._has_ended = None, True

    def call(self, function: Callable[[], T], gives_up: Callable[[], bool] = bool) -> T:
        """Raises `Stopped` if `gives_up` says so while the thread is busy with another call."""
        if threading.get_ident() == self._thread:
            return function()
        future: Future[T] = Future()
        inference = torch.is_inference_mode_enabled()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    with torch.inference_mode(inference):
                        future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)

        self._inbox.put(job)
        while not _has_ended(future):
            if (gives_up() or self._has_ended or os.getpid() != self._process) and future.cancel():
                raise Stopped
        return future.result()

    def relay(self, health: Health, polls: bool, hook: str, _: Mapping[str, Any], call: Callable[[], Any]) -> Any:
        """With `poll` the program's threads come here, and another group may be keeping the owner."""
        if hook == "poll":
            try:
                return self.call(call, lambda: True)
            except Stopped:
                return False
        can_be_left = hook in OPERATIONS or (polls and hook == WAIT)
        return self.call(call, lambda: can_be_left and health.failure is not None)


def _has_ended(future: Future[Any]) -> bool:
    # Not the future's own wait: a signal's handler could run while that holds the future's lock.
    if not future.done():
        latch = threading.Lock()
        latch.acquire()
        future.add_done_callback(lambda _: latch.release())
        latch.acquire(timeout=_LOOK_SECONDS)
    return future.done()
