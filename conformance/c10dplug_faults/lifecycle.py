"""Aborts, timeouts, errors and shutdown."""

from __future__ import annotations

import os
from typing import Any

from c10dplug.bridge.common.backend import Common
from c10dplug.bridge.common.work import Work
from c10dplug.runtime.engine.callbacks import Callbacks
from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.group import Group
from c10dplug.runtime.health import Health, Phase
from c10dplug.runtime.lifecycle.closing import Closing
from c10dplug.runtime.lifecycle.monitor import Monitor
from c10dplug.runtime.lifecycle.notices import Notices
from c10dplug.runtime.link.link import Link
from c10dplug.runtime.link.wire import DerivedWire
from c10dplug.runtime.operation import FAILED, Operation, current
from c10dplug_faults.model import around, disable, fault
from c10dplug_faults.works import hold_the_gil


@fault("ABORT-1[all_reduce-wait]", "ABORT-2")
def abort_does_nothing() -> None:
    """abort() has no effect."""
    disable(Closing, "abort")


@fault("ABORT-1[gather-future]")
def failure_misses_one_future() -> None:
    """The future of a failed gather never completes."""

    @around(Callbacks, "promise")
    def promise(good: Any, self: Callbacks, operation: Operation, complete: Any, in_hook: bool) -> None:
        good(self, operation, lambda: (operation.state is FAILED and operation.name == "gather") or complete(), in_hook)


@fault("ABORT-3[exit]")
def abort_kills_the_process() -> None:
    """abort() ends the process."""
    around(Closing, "abort")(lambda good, self: os.abort())


@fault("END-1[twice]")
def second_shutdown_raises() -> None:
    """A group cannot be shut down twice."""

    @around(Closing, "shutdown")
    def shutdown(good: Any, self: Closing, since: Any) -> None:
        if self._health.phase is not Phase.OPEN:
            raise RuntimeError("already finalized")
        good(self, since)


@fault("END-2[all_reduce]")
def destroy_holds_the_gil() -> None:
    """Shutdown waits for pending work with the GIL held."""
    around(Closing, "close")(lambda good, self, policy: hold_the_gil() if self._queue.pending else good(self, policy))


@fault("END-2[broadcast]")
def destroy_drops_pending_work() -> None:
    """Shutdown is an abort."""
    around(Closing, "shutdown")(lambda good, self, since: self.abort())


@fault("END-3")
def destroy_leaves_the_communicator() -> None:
    """The communicator outlives its group."""
    kept: list[object] = []
    around(Link, "__init__")(
        lambda good, self, info, context, it, *more: good(self, info, context, it, *more) or kept.append(it.backend)
    )


@fault("ERR-1", "ERR-2[send_recv-wait]")
def messages_have_no_timeout() -> None:
    """A send or a receive waits for ever."""

    @around(Queue, "admit")
    def admit(good: Any, self: Queue, operation: Operation) -> bool:
        operation.timeout = 1e9 if operation.messages else operation.timeout
        return good(self, operation)


def _time_first_operations(seconds: float) -> None:
    used: set[Queue] = set()

    @around(Queue, "admit")
    def admit(good: Any, self: Queue, operation: Operation) -> bool:
        if self not in used:
            operation.timeout = seconds
        used.add(self)
        return good(self, operation)


@fault("ERR-9[all_reduce]")
def connecting_has_no_timeout() -> None:
    """A group's first operation waits for ever."""
    _time_first_operations(1e9)


@fault("GRP-9[all_reduce-blocking-last]")
def connecting_gives_up_early() -> None:
    """A group's first operation has a short deadline of its own."""
    _time_first_operations(0.01)


@fault("ERR-2[barrier-blocking]")
def set_timeout_ignored() -> None:
    """A group keeps the timeout that it was created with."""
    disable(Common, "set_timeout")


@fault("ERR-3[reduce_scatter_tensor]")
def expired_wait_returns() -> None:
    """A wait whose timeout passes returns as if it had succeeded."""
    around(Group, "wait")(lambda good, *args: good(*args) or True)


@fault("ERR-4")
def future_result_always_success() -> None:
    """get_future_result() gives SUCCESS after a timeout."""
    disable(Work, "_outcome", result=0)


@fault("ERR-2[all_reduce-wait]")
def get_error_always_success() -> None:
    """get_error() gives SUCCESS after a timeout."""
    disable(Monitor, "failure")


@fault("ERR-5")
def failure_not_published() -> None:
    """A rank that fails tells nobody."""
    around(Notices, "publish")(lambda good, self, failure: failure)


@fault("ERR-6[killed-all_reduce]", "ERR-7")
def errors_swallowed() -> None:
    """An operation whose peer has died completes."""
    disable(Health, "fail")

    @around(DerivedWire, "exchange")
    def exchange(good: Any, *args: Any) -> None:
        try:
            good(*args)
        except RuntimeError:
            current.operation.handles.clear()
