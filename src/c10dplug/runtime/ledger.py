"""The operations of a group that are in flight, from admission to the release of their tensors."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from c10dplug.runtime.operation import Operation
from c10dplug.runtime.threads import Lanes

if TYPE_CHECKING:
    from c10dplug.runtime.group import Group

CompletionHook = Callable[[str, int, float, float], None]
"""Takes an operation's name, its sequence number, and the times of its issue and its end, as from `time.time`."""

_log = logging.getLogger("c10dplug")


class Ledger:
    """Single dictionary operations are atomic, which keeps locks off the path of a call."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.pending: dict[Operation, None] = {}
        self._queued: dict[Operation, bool] = {}
        self._registered: dict[Operation, object] = {}
        # Ranks issue different messages, so those are counted apart, and collectives get one number on all ranks.
        self._collectives, self._messages = itertools.count(1), itertools.count(1)
        self.last_sequence = 0
        self.completion_hook: CompletionHook | None = None
        self._reports = Lanes()
        self._hook = group.link.hook
        self._tells_plugin = bool(self._hook.register_work.get_hookimpls() or self._hook.release_work.get_hookimpls())

    def admit(self, operation: Operation, started: bool) -> None:
        if operation.collectives:
            operation.sequence = self.last_sequence = next(self._collectives)
        else:
            operation.sequence = next(self._messages)
        operation.issued = time.monotonic()
        work = operation.work
        if work is not None:
            work.sequence = operation.sequence
            if self._tells_plugin and operation.is_async and self._group.accepting:
                self._hook.register_work(work=work, inputs=operation.inputs, outputs=operation.outputs)
                self._registered[operation] = work
        self.pending[operation] = None
        if not started:
            self._queued[operation] = True
        # Checked last: a failure that comes after this line finds the operation, and one before it is found here.
        if not self._group.accepting:
            self._queued.pop(operation, None)
            self.retire(operation, abandoned=True)
            raise self._group.error_for(operation)

    def start(self, operation: Operation) -> bool:
        """Claim a queued operation. A failure of the group may have taken it first."""
        return self._queued.pop(operation, False)

    def release(self, operation: Operation) -> None:
        """Let go of the tensors."""
        work = self._registered.pop(operation, None)
        if work is not None:
            try:
                self._hook.release_work(work=work)
            except Exception:
                _log.exception("%s: hook release_work raised", self._group.name)
        operation.drop_tensors()

    def unwatch(self, operation: Operation) -> None:
        self.pending.pop(operation, None)

    def retire(self, operation: Operation, abandoned: bool = False) -> None:
        """End an operation that the plugin is done with."""
        group = self._group
        if operation.work is None and self.completion_hook is None:  # It ran on its caller's thread.
            self.pending.pop(operation, None)
            if group.failure is None:
                return
        self.release(operation)
        work, operation.work = operation.work, None
        failed = abandoned or group.failure is not None
        if self.completion_hook is not None and not failed:
            self._report(self.completion_hook, operation)
        if work is not None:
            if failed:
                group.fail_work(operation, work)
            else:
                work.settle()
        self.pending.pop(operation, None)
        if group.failure is not None:
            group.close_if_drained()

    def fail_all(self) -> None:
        for operation in list(self.pending):
            if self.start(operation):
                self.retire(operation)
            elif (work := operation.work) is not None:
                self._group.fail_work(operation, work)  # Its tensors stay until the plugin's call returns.

    def drain(self, seconds: float = float("inf")) -> bool:
        """Wait for what is pending now, or for the group to fail. The watchdog bounds this by the timeout."""
        start = time.monotonic()
        for operation in list(self.pending):
            while operation in self.pending and self._group.failure is None:
                elapsed = time.monotonic() - start
                if elapsed > seconds:
                    return False
                time.sleep(min(0.01, 0.0001 + elapsed / 8))
        if self.completion_hook is not None:
            reported = threading.Event()
            self._reports.submit(None, reported.set)
            return reported.wait(min(seconds, self._group.timeout))
        return True

    def _report(self, hook: CompletionHook, operation: Operation) -> None:
        ended = time.time()
        issued = ended - (time.monotonic() - operation.issued)
        self._reports.submit(None, lambda: hook(operation.name, operation.sequence, issued, ended))
