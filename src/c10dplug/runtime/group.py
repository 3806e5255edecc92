"""One rank's side of one group: its wiring, and what the bridge asks of it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from math import inf
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist

from c10dplug.devices import synchronize
from c10dplug.hookspec import GroupContext, ReduceOp
from c10dplug.loading.plugin import Manager, Variant
from c10dplug.runtime.engine.batch import Batches
from c10dplug.runtime.engine.callbacks import letting_others_pass, running
from c10dplug.runtime.engine.completions import CompletionHook, Completions
from c10dplug.runtime.engine.deadlines import Deadlines, in_gloos_words
from c10dplug.runtime.engine.executor import Executor
from c10dplug.runtime.engine.host import HostExecutor
from c10dplug.runtime.engine.lone import LoneCalls
from c10dplug.runtime.engine.queue import Lone, Queue
from c10dplug.runtime.engine.runner import Runner
from c10dplug.runtime.engine.streams import StreamExecutor
from c10dplug.runtime.health import Failure, Health, Phase, Stopped
from c10dplug.runtime.lifecycle.closing import Closing
from c10dplug.runtime.lifecycle.connection import Connection
from c10dplug.runtime.lifecycle.diagnosis import Arrivals
from c10dplug.runtime.lifecycle.dump import Dump
from c10dplug.runtime.lifecycle.monitor import Monitor
from c10dplug.runtime.lifecycle.stores import STORE_SECONDS
from c10dplug.runtime.lifecycle.stream_closing import StreamClosing
from c10dplug.runtime.link.opening import Create
from c10dplug.runtime.link.wire import derived_tag
from c10dplug.runtime.operation import ENDED, FAILED, Operation
from c10dplug.runtime.plan.fusion import Fusion
from c10dplug.runtime.plan.plans import Plan, can_plan
from c10dplug.runtime.plan.requests import Requests
from c10dplug.runtime.plan.validation import Validator
from c10dplug.runtime.process.signals import held
from c10dplug.runtime.recorder.recorder import Log
from c10dplug.signatures import Call

__all__ = ["Group", "Lone", "letting_others_pass"]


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
        self.name, self.observers = variant.plugin.name, observers
        self._connection: Connection = Connection(variant, context, parent._connection if parent else None, token)
        self.context = self._connection.context
        self.health: Health = self._connection.health
        self.where = self.health.where
        self.health.is_handled = parent is not None and parent.health.is_handled
        try:
            dump = Dump(self.health)
            collectives = self._connection.open(create, observers)
            self.variant, self.info = self._connection.variant, self._connection.info
            self._wire(collectives, dump)
        except BaseException as error:
            raise self._connection.give_up(error)  # noqa: B904

    def _wire(self, collectives: Any, dump: Dump) -> None:
        info, context, health, connection = self.info, self.context, self.health, self._connection
        self.link = connection.links[0]
        check = Validator(self.variant, context.device, context.size, derived_tag(info))
        self.requests = Requests(check, collectives, self.link, context)
        fuses = not self.link.coalesces and not self.observers  # Observers compare the user's own sizes.
        self.fusion = Fusion(self.requests, collectives, self.link, context.size, fuses)
        self.queue = queue = Queue(info, health, context.timeout.total_seconds(), Log(self.name, context))
        self._deadlines = Deadlines(queue)
        dump.listen(connection.notices)
        self._runner = runner = Runner(self.link, queue, health, partial(connection.notices.poll, STORE_SECONDS))
        self.executor: Executor
        if info.streams:
            self.executor = streams = StreamExecutor(connection, runner, queue, self._deadlines)
            self.call_alone, self.wait_alone = streams.call_alone, streams.wait_alone
        else:
            self.executor = host = HostExecutor(self.link, runner, queue, health)
            lone_calls = LoneCalls(self.link, runner, host, queue)
            self.call_alone, self.wait_alone = lone_calls.call, lone_calls.wait
        self.operation_of = queue.operation_of
        self.has_finished, self.follow = self.executor.has_finished, self.executor.follow
        self.watch_owner, self.promise = self.executor.watch_owner, queue.callbacks.promise
        self.batches, self._callbacks = Batches(self.name), queue.callbacks
        self._collectives = collectives
        self._registers = self.link.has("register_work") or self.link.has("release_work")
        self.plans: dict[Hashable, Any] = {}  # The bridge's, which knows what makes calls alike.
        self.completions: Completions | None = None
        self._monitored_barriers = itertools.count(1)
        self.monitor = Monitor(connection, queue, self.executor, self._deadlines)
        closing = StreamClosing if info.streams else Closing
        self.closing = closing(connection, queue, self.executor, runner.cleanup, self.monitor, dump)

    def inherit_settings(self, earlier: Group) -> None:
        """Take over what the program has set on an earlier life of the group."""
        self.timeout, self.completions = earlier.timeout, earlier.completions
        self.health.abort_hooks.update(earlier.health.abort_hooks)
        self.describe(earlier.queue.log.description)

    def plan_for(self, model: Operation) -> Plan | None:
        if not can_plan(model, self.info.dtypes):
            return None
        plan = Plan(model, self._collectives, self.link, self.context.rank)
        _, _, dtype, op, _, _ = plan.call
        plan.goes_alone = (
            self.link.fitter.leaves_alone
            and not (self._registers or self.link.only_tests or self.link.synchronizing or self.completions)
            and (plan.message is None or plan.message.peer not in (None, self.context.rank))
            and self._collectives.is_native(plan.hook, dtype, ReduceOp.__members__.get(op or ""))
        )
        return plan

    def configure(self, operation: Operation, config: Mapping[str, Any]) -> None:
        operation.collectives = [partial(self.link.with_config, config, run) for run in operation.collectives]

    @held
    def issue(self, operation: Operation, async_op: bool) -> None:
        """Set an operation going. Without `async_op`, also wait for it."""
        operation.is_async = async_op
        if self.link.synchronizing:
            synchronize(operation.inputs or operation.outputs)
        if running.turn is not None and operation.is_collective:
            self._callbacks.before_collective(running.turn, operation)
        if self.completions is not None:
            self.completions.follow(operation)
        if async_op and self._registers:
            self._runner.register(operation)
        was_told, is_refused = self.health.told, False
        try:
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
            self.finish(operation)
        elif operation.waited_at_once:  # Here, or a signal could come first, and the program would have no work.
            operation.is_async = False
            self.wait(operation, inf)

    def finish(self, operation: Operation) -> None:
        """Wait as a blocking call does."""
        self.wait(operation, inf)
        if operation.state is FAILED:
            raise self.health.error_for(operation)

    def wait(self, operation: Operation, seconds: float) -> bool:
        """Return True when the caller may use the results, or the operation has failed. Return False if time is up."""
        if operation.state >= ENDED:
            return True
        if operation.ticket:
            return self.executor.wait(operation, seconds)
        with self._callbacks.waiting_for(operation):
            return self.executor.wait(operation, seconds)

    def wait_expired(self, operation: Operation, seconds: float) -> BaseException:
        words = f"Operation timed out! {in_gloos_words(operation, seconds)}"
        what = f"{self.name}: {operation} {self.where}"
        return dist.DistBackendError(f"{what}: wait timed out after {seconds:g} s; it is still running. {words}")

    def wait_for_all(self, *, messages: bool) -> None:
        with self.queue.lock:
            pending = list(self.queue.pending if messages else (*self.queue.timed, *self._callbacks.deferred))
        for operation in pending:
            self.follow(operation)
            operation.await_end(inf)
        if self.completions is not None:
            self.completions.flush(self.queue.timeout)

    @held
    def monitored_barrier(self, seconds: float, names_all: bool) -> None:
        if self.health.phase is not Phase.OPEN:
            raise self.health.error_for("monitored_barrier")
        operation = self.requests.barrier()
        operation.timeout = seconds  # For a first call with streams, which waits inside `issue`.
        arrivals = Arrivals(self.context, self._connection.store, next(self._monitored_barriers), seconds, names_all)
        arrivals.arrive(self.queue.last_sequence)
        deadline = monotonic() + seconds
        if not (seconds and self.executor.finish_comparing(seconds)) and (complaint := arrivals.complaint()):
            self.health.time_out(complaint)
        else:
            self.executor.finish_comparing(inf)
            self.issue(operation, True)
            operation.timeout += self.queue.timeout
            operation.is_async = False
            if not self.wait(operation, max(0.0, deadline - monotonic())):
                if complaint := arrivals.complaint():
                    self.health.time_out(complaint)
                self.wait(operation, inf)
            if operation.state is not FAILED:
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
        return self.queue.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self.queue.timeout = self._connection.timeout.seconds = seconds

    def extend_timeout(self, seconds: float) -> None:
        """Add torch's ephemeral timeout."""
        self._deadlines.extend(seconds)

    def set_completion_hook(self, hook: CompletionHook) -> None:
        self.completions = Completions(hook)
        self.plans.clear()  # A lone call would not report to it.

    @property
    def last_sequence(self) -> int:
        return self.queue.last_sequence

    def describe(self, description: str) -> None:
        """Give the flight recorder torch's description of the group."""
        self.queue.log.description = description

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

    def settle(self) -> Failure | None:
        """Call it before the program learns that an operation has ended. Return the failure, if there is one."""
        self.health.settle()
        return self.health.failure

    def error_for(self, what: object) -> BaseException:
        return self.health.error_for(what)

    def spare_the_process(self) -> None:
        """The program is about to abort the group, so a failure before then does not end the process."""
        self.closing.spare_the_process()

    def abort(self) -> None:
        self.closing.abort()

    def finish_unless_spared(self, reason: str) -> None:
        """Wait for the calls that `retire` could not cut short."""
        self.closing.finish_unless_spared(reason)

    def retire(self, reason: str) -> None:
        """Close a group that another replaces."""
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

    def compare(self, call: Call, signatures: torch.Tensor) -> None:
        """Enqueue the comparison of `call` with every rank's signature, as a derived collective does."""
        operation = Operation(call[0], [signatures], [], (partial(self.link.compare, signatures),), call)
        operation.is_collective = False
        self.issue(operation, False)
