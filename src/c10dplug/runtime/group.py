"""One rank's side of one group: its wiring, and what the bridge asks of it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from c10dplug.hookspec import GroupContext
from c10dplug.loading.plugin import Manager, Variant
from c10dplug.runtime.engine.batch import Batches
from c10dplug.runtime.engine.callbacks import Callbacks, running, waiting
from c10dplug.runtime.engine.completions import Completions
from c10dplug.runtime.engine.executor import Executor
from c10dplug.runtime.engine.gate import Gate
from c10dplug.runtime.engine.host import HostExecutor
from c10dplug.runtime.engine.ledger import Ledger
from c10dplug.runtime.engine.operation import ENDED, Operation
from c10dplug.runtime.engine.runner import Runner
from c10dplug.runtime.engine.streams import StreamExecutor
from c10dplug.runtime.health import Failure, Health, Phase, Stopped
from c10dplug.runtime.lifecycle.closing import Closing
from c10dplug.runtime.lifecycle.connection import Connection, Create
from c10dplug.runtime.lifecycle.diagnosis import Arrivals
from c10dplug.runtime.lifecycle.dump import Dump
from c10dplug.runtime.lifecycle.monitor import Monitor
from c10dplug.runtime.lifecycle.stores import STORE_SECONDS
from c10dplug.runtime.plan.fusion import Fusion
from c10dplug.runtime.plan.requests import Requests
from c10dplug.runtime.plan.validation import Validator
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.process.threads import Job
from c10dplug.runtime.recorder.recorder import open_log


class Group:
    """Builds the parts, and hands each what it needs. The state is all theirs, and none refers back to the group."""

    @held  # Or a handler could leave the peers halfway through connecting.
    def __init__(
        self,
        variant: Variant,
        context: GroupContext,
        observers: Mapping[str, Manager],
        parent: Group | None = None,
        create: Create | None = None,
        token: str | None = None,
    ) -> None:
        """With a `token`, the ranks have met already."""
        self.variant, self.info, self.name, self.observers = variant, variant.info, variant.plugin.name, observers
        self._connection: Connection = Connection(variant, context, parent._connection if parent else None, token)
        self.context = self._connection.context
        self.health: Health = self._connection.health
        self.health.is_handled = parent is not None and parent.health.is_handled
        try:
            dump = Dump(self.health)
            self._wire(self._connection.open(create or variant.create_communicator, observers), dump)
        except BaseException as error:
            raise self._connection.give_up(error)  # noqa: B904

    def _wire(self, collectives: object, dump: Dump) -> None:
        info, context, health, connection = self.info, self.context, self.health, self._connection
        self.link = connection.links[0]
        check = Validator(self.variant, context.device, context.size)
        self.requests = Requests(check, collectives, self.link, context)
        fuses = not self.link.coalesces and not self.observers  # Observers compare the user's own sizes.
        self.fusion = Fusion(self.requests, collectives, self.link, context.size, fuses)
        self.ledger = ledger = Ledger(info, health, context.timeout.total_seconds(), open_log(self.name, context))
        dump.listen(connection.notices)
        self._runner = runner = Runner(self.link, ledger, health, partial(connection.notices.poll, STORE_SECONDS))
        self.executor: Executor = (
            StreamExecutor(info, connection, runner, ledger, health)
            if info.streams
            else HostExecutor(self.variant, runner, ledger, health)
        )
        self.batches, self.callbacks = Batches(self.name), Callbacks()
        self.completions: Completions | None = None
        self._gate = Gate(self.callbacks, self.executor, runner, health)
        self._monitored_barriers = itertools.count(1)
        self.monitor = Monitor(connection, ledger, self.executor, self.callbacks, self._gate)
        self.closing = Closing(connection, ledger, self.executor, runner, self.monitor, dump)

    def inherit_settings(self, earlier: Group) -> None:
        """Take over what the program has set on an earlier life of the group."""
        self.ledger.timeout, self.completions = earlier.ledger.timeout, earlier.completions
        self.health.abort_hooks.update(earlier.health.abort_hooks)
        if self.ledger.log is not None and earlier.ledger.log is not None:
            self.ledger.log.description = earlier.ledger.log.description

    @held
    def issue(self, operation: Operation, async_op: bool) -> None:
        """Set an operation going. Without `async_op`, also wait for it."""
        operation.is_async, gate = async_op, self._gate
        if (turn := running.turn) is not None and operation.is_collective:
            self.callbacks.before_collective(turn, operation)
        if self.completions is not None:
            self.completions.follow(operation)
        if async_op and self._runner.tells_of_works:
            self._runner.register(operation)
        may_be_held = (gate.open_futures or gate.held) and (operation.is_collective or not self.info.concurrent_p2p)
        was_told, is_refused = self.health.told, False
        try:
            if not (may_be_held and gate.holds(operation)):
                self.executor.submit(operation)
        except BaseException as error:
            self._runner.refuse(operation, error)
            if not (is_refused := isinstance(error, Stopped)):
                raise
        if is_refused:
            self.health.tell()
            # A failure can come just before an asynchronous call or just after it. Either way its work breaks the news.
            if was_told or self.health.failure is None or self.info.streams:
                raise self.health.error_for(operation)
        if not async_op:
            if operation.state is not ENDED:
                self.wait(operation, None)
            if operation.failed:
                raise self.health.error_for(operation)

    def wait(self, operation: Operation, seconds: float | None) -> bool:
        if operation.ticket or running.turn is None:
            return self.executor.wait(operation, seconds)
        with waiting(running.turn, lambda: bool(operation.ticket)):  # The gate holds it.
            return self.executor.wait(operation, seconds)

    @held
    def promise(self, operation: Operation, complete: Job, gates: bool) -> None:
        """Have `complete` called, in its turn, when the operation has ended. For `gates`, see `Gate`."""
        gates = gates and operation.is_collective and not self.info.streams
        if gates:
            self._gate.count_future(operation)
        self.callbacks.promise(operation, complete, gates)

    def wait_for_all(self, *, messages: bool) -> None:
        with self.ledger.lock:
            pending = list(self.ledger.pending if messages else self.ledger.timed)
        for operation in (*pending, *self._gate.held.copy()):
            self.executor.follow(operation)
            operation.await_end(None)
        if self.completions is not None:
            self.completions.flush(self.ledger.timeout)

    @held
    def monitored_barrier(self, seconds: float, names_all: bool) -> None:
        if self.health.phase is not Phase.OPEN:
            raise self.health.error_for("monitored_barrier")
        operation = self.requests.barrier()
        operation.timeout = seconds + self.ledger.timeout
        arrivals = Arrivals(self.context, self._connection.store, next(self._monitored_barriers), seconds, names_all)
        arrivals.arrive()
        if not seconds and (complaint := arrivals.complaint()):
            self.health.time_out(complaint)
        else:
            self.issue(operation, True)
            if operation.state is not ENDED and not self.wait(operation, seconds):
                if complaint := arrivals.complaint():
                    self.health.time_out(complaint)
                self.wait(operation, None)
            if not operation.failed:
                return
        raise self.health.error_for("monitored_barrier", arrivals.own_part())

    def split(self, ranks: Sequence[int], context: GroupContext | None) -> Group | None:
        """Make the subgroup that `context` describes. Without one, only tell the plugin that this rank stays out."""

        def create(child: GroupContext | None) -> object:
            return self.link.call("split", ranks=ranks, context=child)

        if has_hook := "split" in self.variant.hooks:
            self.wait_for_all(messages=not self.info.concurrent_p2p)
        if self.health.phase is not Phase.OPEN:
            raise self.health.error_for("split")
        if context is not None:
            return Group(self.variant, context, self.observers, self, create if has_hook else None)
        if has_hook:
            self._connection.call_in_time(lambda: create(None), bool)
        return None

    # Settings

    @property
    def timeout(self) -> float:
        return self.ledger.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self.ledger.timeout = seconds

    def extend_timeout(self, seconds: float) -> None:
        """Add torch's ephemeral timeout."""
        self.ledger.extend_timeout(seconds)

    @property
    def last_sequence(self) -> int:
        return self.ledger.last_sequence

    def describe(self, description: str) -> None:
        """Give the flight recorder torch's description of the group."""
        if self.ledger.log is not None:
            self.ledger.log.description = description

    # Failing and closing

    @property
    def handles_failures(self) -> bool:
        """Whether the program has made the group in a way that says so."""
        return self.health.is_handled

    @handles_failures.setter
    def handles_failures(self, value: bool) -> None:
        self.health.is_handled = value

    @property
    def abort_hooks(self) -> dict[int, Callable[[], object]]:
        return self.health.abort_hooks

    @property
    def is_open(self) -> bool:
        return self.health.phase is Phase.OPEN

    def failure(self) -> Failure | None:
        """Ask the peers and the library now. The program counts as told."""
        return self.monitor.failure()

    def error_for(self, what: object) -> BaseException:
        return self.health.error_for(what)

    def spare_the_process(self) -> None:
        """The program is about to abort the group, so a failure before then does not end the process."""
        self.closing.spare_the_process()

    def abort(self) -> None:
        self.closing.abort()

    def retire(self, reason: str) -> None:
        """Close a group that another replaces, without waiting for peers."""
        self.closing.retire(reason)

    def shutdown(self, since: float | None) -> BaseException | None:
        """Drain and close, with a grace that began at `since`. Return a failure that the program has yet to raise."""
        return self.closing.shutdown(since)

    def shut_down_with(self, owner: object) -> None:
        """Shut down in the background if the program drops `owner` while the group is open."""
        weakref.finalize(owner, self.closing.shut_down_unattended).atexit = False

    # The plugin

    @property
    def communicator(self) -> object:
        """None once the group has closed."""
        return self.link.communicator

    def ask(self, hook: str, **arguments: Any) -> Any:
        """Call a hook that moves no bytes."""
        if self.link.communicator is None:
            raise RuntimeError(f"{self.name}: {self.health.why_closed}")
        return self.link.call(hook, **arguments)

    # Symmetric memory

    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        self.issue(self.requests.all_gather([output], input), False)

    def signal(self, hook: str, word: torch.Tensor, seconds: float | None) -> None:
        """Enqueue ``put_signal`` or ``wait_signal``, as an operation that is timed like any other."""
        operation = Operation(hook, [word], [word], (partial(self.link.call, hook, word=word),))
        operation.is_collective, operation.timeout = False, seconds
        self.issue(operation, False)
