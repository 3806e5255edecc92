"""Ends the process when a group with streams fails, unless the program has said that it handles failures.

With streams a wait returns before its operation has run. Raising at the next call is too late: the abort releases the
kernels that are queued behind the operation, and they read what it left. Nor is it enough to watch what was waited for
here, since an aborted kernel also lets those of the peers finish, with garbage. So the process ends without an abort.
"""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from operator import methodcaller

from c10dplug.runtime.engine.ledger import Ledger
from c10dplug.runtime.health import Failure, Health, Kind, Stopped
from c10dplug.runtime.lifecycle.board import POLL_SECONDS, Seat
from c10dplug.runtime.lifecycle.post_mortem import PostMortem
from c10dplug.runtime.process.threads import has_ended, pool
from c10dplug.runtime.recorder.recorder import setting

VARIABLE = "C10DPLUG_HANDLE_FAILURES"
NOTICE_SECONDS = 2 * POLL_SECONDS + 0.1  # By then a peer with an operation in flight has acted on a failure notice.
_FLUSH_SECONDS = 2.0
_YES = "1", "y", "yes", "t", "true"

_log = logging.getLogger("c10dplug")


def waits_block(device_type: str) -> bool:
    return device_type == "cuda" and setting("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")[1].lower() in _YES


def variables_spare_the_process(device_type: str) -> bool:
    mode = setting("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING")[1] if device_type == "cuda" else ""
    return setting(VARIABLE)[1].lower() in _YES or mode in ("0", "2") or waits_block(device_type)


class FailStop:
    """Decides once whether the process outlives its group's failure. The abort and every error wait for that."""

    def __init__(
        self,
        device_type: str,
        seat: Seat,
        ledger: Ledger,
        health: Health,
        post_mortem: PostMortem,
        device_finishes: Callable[[], bool],
    ) -> None:
        self._seat, self._ledger, self._health, self._post_mortem = seat, ledger, health, post_mortem
        self._device_finishes = device_finishes
        self._is_spared = variables_spare_the_process(device_type)
        self._deciding = threading.RLock()
        await_dump = health.before_errors

        def before_errors() -> None:
            await_dump()
            self.decide()

        health.before_errors = before_errors

    def spare(self) -> None:
        """The program is ending the group itself."""
        self._is_spared = True

    def decide(self) -> None:
        """Return only if the process may live."""
        with self._deciding:
            if self._is_spared or self._health.is_handled or (failure := self._health.failure) is None:
                return
            if self._has_unfinished_results():
                self._stop(failure)
            self._is_spared = True

    def _has_unfinished_results(self) -> bool:
        if self._ledger.has_graphs:  # Nothing tells us of a replay.
            return True
        pending = list(self._ledger.pending)  # After a failure, those that reached the device stay until the abort.
        if any(not isinstance(each.error, Stopped | None) for each in pending):  # A hook has raised, so its call can.
            return not self._device_finishes()
        return bool(pending)

    def _stop(self, failure: Failure) -> None:
        health = self._health
        try:
            if failure.kind is not Kind.REMOTE_ERROR:
                self._seat.publish(failure)
            say_last(
                f"{health.backend}: ending the process, so that no unfinished result is used. The group failed "
                f"{health.where}: {health._reason()}. To get an error instead, set {VARIABLE}=1"
            )
            self._post_mortem.let_peers_dump()
        finally:
            # This process may host the store, so it stays until the peers have read it. The store's thread needs no
            # GIL. Keeping that, with no bytecode between the two calls, stops the program meanwhile.
            steps = partial(ctypes.PyDLL(None).usleep, round(NOTICE_SECONDS * 1e6)), partial(os._exit, 1)
            list(map(methodcaller("__call__"), steps))


def say_last(message: str) -> None:
    """Log it, and flush what `os._exit` would lose. A handler or a pipe that is stuck is left behind."""

    def flush_logs() -> None:
        _log.critical("%s", message)
        logging.shutdown()

    def flush_output() -> None:
        for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
            with contextlib.suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        ctypes.CDLL(None).fflush(None)

    for flush in flush_logs, flush_output:
        has_ended(pool.submit(flush, surely=True), _FLUSH_SECONDS)
