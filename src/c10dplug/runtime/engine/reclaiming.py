"""Gives the program its memory back, before it learns that a group has failed."""

from __future__ import annotations

import os
import threading
import time
import weakref

import torch

from c10dplug.hookspec import BackendInfo
from c10dplug.runtime.engine.ledger import Ledger
from c10dplug.runtime.engine.operation import FRAMEWORK, LIBRARY, Operation
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import naps

_NOTICE_SECONDS = 1.0  # For telling the peers, which comes before the abort.
_ABORT_SECONDS = 5.0
_COPY_SECONDS = 60.0
_LONGEST_NAP_SECONDS = 0.01


class Reclaimer:
    """Nothing writes to the tensors of a failed group once `reclaim` has returned.

    A thread that is in the framework's code stops at its next step. A library that can end its calls gets the time to.
    Any other has only been lent the memory, and a thread that returns from it late stops at once.
    """

    def __init__(self, info: BackendInfo, ledger: Ledger) -> None:
        self._ends_calls, self._streams, self._ledger = info.interruptible, info.streams, ledger
        self.is_aborted = False
        self._swapping = threading.Lock()
        self._swapped = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]()
        self._lock, self._is_done, self._process = threading.RLock(), False, os.getpid()

    @held
    def reclaim(self) -> None:
        if self._is_done or os.getpid() != self._process:
            return
        with self._lock:
            start, pauses = time.monotonic(), naps(_LONGEST_NAP_SECONDS)
            while not self._is_done and time.monotonic() - start < max(map(self._patience, self._pending()), default=0):
                time.sleep(next(pauses))
            for operation in self._pending():
                self.take_back_loans(operation)
            self._is_done = True

    def take_back_loans(self, operation: Operation) -> None:
        """Also call it before a failed operation is released: a call that has raised may still have its buffers."""
        if (loans := operation.loans) is not None:
            with self._swapping:
                loans.reclaim(self._swapped)

    def _pending(self) -> list[Operation]:
        with self._ledger.lock:
            return list(self._ledger.pending)

    def _patience(self, operation: Operation) -> float:
        """Say how long it is worth waiting for an operation, as things stand."""
        if operation.inside is FRAMEWORK and operation.driver != threading.get_ident():
            return _COPY_SECONDS
        if not self.is_aborted:
            return _ABORT_SECONDS if self._ends_calls or self._streams else _NOTICE_SECONDS
        is_with_library = operation.inside is LIBRARY or operation.handles
        return _ABORT_SECONDS if is_with_library and self._ends_calls and operation.loans is None else 0
