"""Progress for the messages of a library that only tests."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

import torch

from c10dplug.runtime.link.link import Link
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.process.threads import Recurring, naps, pool

_LONGEST_NAP_SECONDS = 0.001


class Poller:
    """Such a library may move no more than it is asked about, and the engine above waits for one handle at a time.

    So one helper asks about all.
    """

    def __init__(self, link: Link) -> None:
        self._link, self._polling, self._naps = link, Recurring(self._poll), naps(_LONGEST_NAP_SECONDS)
        self._posted: deque[tuple[Operation, threading.Lock]] = deque()

    def add(self, operation: Operation) -> Callable[[], None]:
        """Return what waits until its handles have ended, or one has raised."""
        ended, operation.inference = threading.Lock(), torch.is_inference_mode_enabled()

        def wait() -> None:
            ended.acquire()
            if operation.error is not None:
                raise operation.error

        ended.acquire()
        self._naps = naps(_LONGEST_NAP_SECONDS)
        self._posted.append((operation, ended))
        self._polling.wake(pool.run_surely)
        return wait

    def _poll(self) -> bool:
        for _ in range(len(self._posted)):
            operation, ended = self._posted.popleft()
            try:
                with torch.inference_mode(operation.inference):
                    has_ended = self._link.complete(operation, None, 0.0)
            except BaseException as error:
                operation.error, has_ended = error, True
            if has_ended:
                ended.release()
            else:
                self._posted.append((operation, ended))
        if self._posted:
            time.sleep(next(self._naps))
        return bool(self._posted)
