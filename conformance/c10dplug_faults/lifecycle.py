"""Aborts, timeouts, errors and shutdown."""

from __future__ import annotations

import os
from typing import Any

from torch._C._distributed_c10d import ErrorType

from c10dplug.bridge.common import Common
from c10dplug.runtime.failures import Board
from c10dplug.runtime.group import Group
from c10dplug.runtime.ledger import Ledger
from c10dplug.runtime.link import Link
from c10dplug.runtime.work import Work
from c10dplug_faults.model import around, disable, fault
from c10dplug_faults.works import hold_the_gil, is_of


@fault("ABORT-1[all_reduce-wait]", "ABORT-2")
def abort_does_nothing() -> None:
    """abort() has no effect."""
    disable(Group, "abort")


@fault("ABORT-1[gather-future]")
def failure_misses_one_future() -> None:
    """The future of a failed gather never completes."""

    @around(Work, "settle")
    def settle(good: Any, self: Work, error: Any = None, *args: Any) -> None:
        if error is not None and is_of(self, "gather"):
            self._callbacks = ()
        good(self, error, *args)


@fault("ABORT-3[exit]")
def abort_kills_the_process() -> None:
    """abort() ends the process."""
    around(Group, "abort")(lambda good, self: os.abort())


@fault("END-1[twice]")
def second_shutdown_raises() -> None:
    """A group cannot be shut down twice."""

    @around(Group, "shutdown")
    def shutdown(good: Any, self: Group) -> None:
        if not self.accepting:
            raise RuntimeError("already finalized")
        good(self)


@fault("END-2[all_reduce]")
def destroy_holds_the_gil() -> None:
    """Shutdown waits for pending work with the GIL held."""
    around(Ledger, "drain")(lambda good, self, *args: hold_the_gil() if self.pending else good(self, *args))


@fault("END-2[broadcast]")
def destroy_drops_pending_work() -> None:
    """Shutdown is an abort."""
    around(Group, "shutdown")(lambda good, self: self.abort())


@fault("END-3")
def destroy_leaves_the_communicator() -> None:
    """The communicator outlives its group."""
    kept: list[object] = []
    around(Link, "__init__")(
        lambda good, self, info, context, it: good(self, info, context, it) or kept.append(it.backend)
    )


@fault("ERR-1", "ERR-2[send_recv-wait]")
def messages_have_no_timeout() -> None:
    """A send or a receive waits for ever."""

    @around(Ledger, "admit")
    def admit(good: Any, self: Ledger, operation: Any, *args: Any, **more: Any) -> None:
        operation.timeout = 1e9 if operation.messages else operation.timeout
        good(self, operation, *args, **more)


@fault("ERR-2[barrier-blocking]")
def set_timeout_ignored() -> None:
    """A group keeps the timeout that it was created with."""
    disable(Common, "set_timeout")


@fault("ERR-3[reduce_scatter_tensor]")
def expired_wait_returns() -> None:
    """A wait whose timeout passes returns as if it had succeeded."""
    around(Work, "_await")(lambda good, self, seconds: good(self, seconds) or True)


@fault("ERR-4")
def future_result_always_success() -> None:
    """get_future_result() gives SUCCESS after a timeout."""
    around(Work, "settle")(lambda good, self, error=None, outcome=None: good(self, error))


@fault("ERR-2[all_reduce-wait]")
def get_error_always_success() -> None:
    """get_error() gives SUCCESS after a timeout."""
    disable(Group, "error_type", result=ErrorType.SUCCESS)


@fault("ERR-5")
def failure_not_published() -> None:
    """A rank that fails tells nobody."""
    around(Board, "publish")(lambda good, self, token, failure, seconds: failure)


@fault("ERR-6[killed-all_reduce]", "ERR-7")
def errors_swallowed() -> None:
    """An operation whose peer has died completes."""
    around(Group, "give_up")(lambda good, self, operation, error: self.ledger.retire(operation))
    disable(Group, "check")
