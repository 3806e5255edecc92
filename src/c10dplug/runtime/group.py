"""One rank's side of one group: its communicator, the way of an operation through it, and its end."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType, WorkResult

from c10dplug.derive.collectives import Collectives, as_bytes
from c10dplug.derive.wire import Message
from c10dplug.hookspec import GroupContext
from c10dplug.loading.checks import COLLECTIVES
from c10dplug.loading.plugin import Manager, Variant
from c10dplug.runtime import staging, watchdog
from c10dplug.runtime.failures import POLL_SECONDS, Board, Failure, first_line
from c10dplug.runtime.host import HostExecutor
from c10dplug.runtime.ledger import Ledger
from c10dplug.runtime.link import DERIVED_TAG, DerivedWire, Link, Pending, Unfinished
from c10dplug.runtime.observers import Observed
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.rendezvous import agree_on_token, roll_call
from c10dplug.runtime.requests import Requests, coalesce
from c10dplug.runtime.streams import StreamExecutor
from c10dplug.runtime.threads import pool
from c10dplug.runtime.validation import Validator
from c10dplug.runtime.work import Work

_STORE_SECONDS = 0.5  # How long a failure waits for the store, which may be gone.
_ABORT_SECONDS = 1.0
_log = logging.getLogger("c10dplug")


class Group:
    def __init__(
        self,
        variant: Variant,
        context: GroupContext,
        observers: Mapping[str, Manager],
        parent: Group | None = None,
        connect: Callable[[GroupContext], object] | None = None,
    ) -> None:
        self.variant, self.info, self.name = variant, variant.info, variant.plugin.name
        self.observers = observers
        self.timeout = context.timeout.total_seconds()
        self.global_rank = context.global_ranks[context.rank]
        self.failure: Failure | None = None
        self.accepting = True
        self._cause: BaseException | None = None
        self._state = threading.Lock()
        self._aborted, self._closed = threading.Event(), threading.Event()
        self._closing = False
        self._batch: tuple[Work, list[Operation]] | None = None
        self._roll_calls = itertools.count()

        self._token = agree_on_token(
            dist.PrefixStore("c10dplug", context.store), context.rank, context.size, context.timeout
        )
        self._store: Any = dist.PrefixStore(self._token, context.store)
        self.context = dataclasses.replace(context, store=None)
        self._links: list[Link] = []
        try:
            self._connect(connect or variant.create_communicator)
        except BaseException:
            self._call_on_links("shutdown")
            raise
        self.ledger = Ledger(self)
        self._executor = StreamExecutor(self) if self.info.streams else HostExecutor(self)
        self._board: Board = Board.join(context.store, self._token, self.fail, parent._board if parent else None)
        watchdog.watch(self)

    def _connect(self, connect: Callable[[GroupContext], object]) -> None:
        context, hooks = self.context, self.variant.hooks
        self.link = self._add_link("main", connect)
        wire = None
        if self.info.tags:
            wire = DerivedWire(self.link, DERIVED_TAG)
        elif "send" in hooks and not hooks.issuperset(COLLECTIVES):
            wire = DerivedWire(self._add_link("derived", self.variant.create_communicator), 0)
        collectives: Any = Collectives(self.info, context, self.link, wire)
        if self.observers:
            collectives = Observed(collectives, self.link, self._context_for("observers"), self.observers)
        check = Validator(self.variant, context.device, context.size)
        self.requests = Requests(check, collectives, self.link.then, context.rank, context.size)

    def _context_for(self, prefix: str) -> GroupContext:
        return dataclasses.replace(self.context, store=dist.PrefixStore(prefix, self._store))

    def _add_link(self, prefix: str, connect: Callable[[GroupContext], object]) -> Link:
        self._links.append(Link(self.info, self.context, self.variant.checked(connect(self._context_for(prefix)))))
        return self._links[-1]

    # The way of an operation

    def issue(self, operation: Operation, async_op: bool) -> Work | None:
        """Start an operation. Without `async_op`, also wait for it and return None."""
        if self._batch is not None:
            self._batch[1].append(operation)
            return self._batch[0] if async_op else None
        if not async_op and self._executor.try_inline(operation):
            return None
        work = self._submit(operation, self._new_work(operation), async_op)
        if async_op:
            return work
        work.wait()
        return None

    def _new_work(self, operation: Operation) -> Work:
        results = operation.inputs if operation.name == "send" else operation.outputs
        name, prefix = operation.name, self._where
        return Work(results, lambda sequence: f"{self.name}: {name} (sequence number {sequence}) {prefix()}")

    def _submit(self, operation: Operation, work: Work, async_op: bool) -> Work:
        operation.work, operation.is_async = work, async_op
        self._executor.submit(operation, async_op)
        return work

    def run(self, operation: Operation, async_op: bool) -> None:
        for tensor in operation.outputs:
            if tensor.is_inference() and not torch.is_inference_mode_enabled():
                with torch.inference_mode():  # Otherwise such a tensor cannot be written to.
                    return self.run(operation, async_op)
        self.link.async_op = async_op
        if operation.coalesced or operation.messages:
            pending = Pending()
            self.start(operation, pending, False)
            self.finish(operation, pending)
        else:
            operation.collectives[0]()

    def start(self, operation: Operation, pending: Pending, detach: bool) -> None:
        with self.link.batch(pending) if operation.coalesced else contextlib.nullcontext():
            for collective in operation.collectives:
                collective()
            self.link.post([self._staged(message, pending) for message in operation.messages], pending, detach=detach)

    def finish(self, operation: Operation, pending: Pending) -> None:
        with torch.inference_mode(any(map(torch.Tensor.is_inference, operation.outputs))):
            source = pending.finish()
        if operation.work is not None:
            operation.work.source = source

    def _staged(self, message: Message, pending: Pending) -> Message:
        tensor = message.tensor
        if not tensor.numel():  # Still a message, since the receiver waits for it.
            return message._replace(tensor=torch.zeros(1, dtype=torch.uint8, device=tensor.device))
        flat = staging.read(tensor) if message.outgoing else staging.room([tensor])
        if not message.outgoing:
            staging.deliver(flat, [tensor], pending.steps.append)
        return message._replace(tensor=flat if flat.dtype in self.info.dtypes else as_bytes(flat))

    def attempt(self, operation: Operation, step: Callable[..., None], *args: Any) -> bool:
        """Run a step that calls the plugin. If it raises, fail the group and retire the operation."""
        try:
            step(*args)
        except BaseException as error:
            self.give_up(operation, error)
            return False
        return True

    def give_up(self, operation: Operation, error: BaseException) -> None:
        unfinished = error if isinstance(error, Unfinished) else Unfinished(None, ())
        cause = (error.__cause__ if error is unfinished else None) or error
        if self.failure is None:
            peer = "" if unfinished.peer is None else f" with rank {self.context.global_ranks[unfinished.peer]}"
            self._report(f"{operation}{peer} raised {type(cause).__name__}: {first_line(cause)}", cause)
        for handle in unfinished.handles:  # The library may write to the buffers until these end.
            with contextlib.suppress(Exception):
                handle.wait()
        traceback.clear_frames(cause.__traceback__)  # The group keeps the cause, but not its tensors.
        self.ledger.retire(operation)
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None

    # Coalescing

    def start_batch(self) -> None:
        if self._batch is not None:
            raise RuntimeError(f"{self.name}: a coalescing block is open already, and they do not nest")
        work = self._new_work(coalesce("batch", ()))
        work.launched = False
        self._batch = work, []

    def end_batch(self) -> Work:
        if self._batch is None:
            raise RuntimeError(f"{self.name}: no coalescing block is open")
        (work, members), self._batch = self._batch, None
        operation = coalesce("batch", members)
        work.results, work.launched = operation.outputs, True
        if not members:
            work.settle()
            return work
        return self._submit(operation, work, True)

    def discard_batch(self) -> None:
        """Forget a batch that an exception cut short. None of it has reached the plugin."""
        if self._batch is not None:
            (work, _), self._batch = self._batch, None
            work.launched = True
            work.settle(
                RuntimeError(f"{self.name}: the batch was not sent, because its block raised"), WorkResult.UNKNOWN
            )

    def monitored_barrier(self, seconds: float) -> None:
        operation = self.requests.barrier()

        def check() -> None:
            if not self.accepting:
                raise self.error_for(operation)

        check()
        store = dist.PrefixStore(f"roll-call/{next(self._roll_calls)}", self._store)
        if absent := roll_call(store, self.context.rank, self.context.global_ranks, seconds, check):
            names = ", ".join(f"rank {rank}" for rank in absent)
            raise dist.DistBackendError(f"{self.name}: monitored_barrier: {names} did not arrive within {seconds:g} s")
        self.issue(operation, False)  # The store's host must not leave while others still read from it.

    # Failure

    def _where(self) -> str:
        return f"on rank {self.global_rank} in group {self.context.name!r}"

    def error_for(self, operation: Operation) -> BaseException:
        failure = self.failure
        if failure is None:
            reason = "the group has been shut down"
        elif failure.kind == ErrorType.REMOTE_ERROR:
            reason = f"rank {failure.rank} failed first: {failure.reason}"
        else:
            reason = failure.reason
        error = dist.DistBackendError(f"{self.name}: {operation} {self._where()} failed: {reason}")
        error.__cause__ = self._cause
        return error

    def fail_work(self, operation: Operation, work: Work) -> None:
        timed_out = self.failure is not None and self.failure.kind == ErrorType.TIMEOUT
        work.settle(self.error_for(operation), WorkResult.TIMEOUT if timed_out else WorkResult.COMM_ERROR)

    def error_type(self) -> Any:
        if self.accepting:
            self._board.poll(_STORE_SECONDS)
            self._ask_plugin_for_error()
        return ErrorType.SUCCESS if self.failure is None else self.failure.kind

    def _report(self, reason: str, cause: BaseException | None = None) -> None:
        """Fail on a local error. That is often the echo of a peer's failure, which the store then reveals."""
        local = Failure(ErrorType.COMM_ERROR, self.global_rank, reason)
        self.fail(self._board.publish(self._token, local, _STORE_SECONDS), cause)

    def fail(self, failure: Failure, cause: BaseException | None = None) -> None:
        with self._state:
            if self.failure is not None or self._closing:
                return
            self.failure, self._cause, self.accepting = failure, cause, False
        pool.run(lambda: self._abort_plugin(failure))
        self.ledger.fail_all()

    def _abort_plugin(self, failure: Failure) -> None:
        # Published first, so that peers who see their connections close can tell why.
        if failure.kind != ErrorType.REMOTE_ERROR:
            self._board.publish(self._token, failure, _STORE_SECONDS)
        self._leave_board()
        self.link.mailbox.close()
        self._call_on_links("abort")
        self._aborted.set()
        self.close_if_drained()

    def abort(self) -> None:
        self.fail(Failure(ErrorType.COMM_ERROR, self.global_rank, "the group was aborted"))
        if self.failure is not None:
            self._aborted.wait(_ABORT_SECONDS)

    def check(self, now: float) -> None:
        """Called by the watchdog, which every group shares, so this must neither block nor raise."""
        if not self.ledger.pending:
            return
        try:
            self._executor.check()
        except Exception as error:
            self.fail(Failure(ErrorType.COMM_ERROR, self.global_rank, f"the device reported {first_line(error)}"))
        if self.failure is not None:
            return
        self._ask_plugin_for_error()
        for operation in list(self.ledger.pending):
            age, limit = now - operation.issued, operation.timeout or self.timeout
            if age > limit and operation in self.ledger.pending:
                lost = f"; the store was lost too ({self._board.lost})" if self._board.lost else ""
                self.fail(
                    Failure(ErrorType.TIMEOUT, self.global_rank, f"{operation} timed out after {limit:g} s{lost}")
                )
            elif age > POLL_SECONDS:  # Only a group that is kept waiting costs the store anything.
                self._board.poll()

    def _ask_plugin_for_error(self) -> None:
        for link in self._links if "get_error" in self.variant.hooks else ():
            try:
                reason = link.hook.get_error()
            except Exception as error:
                reason = f"hook get_error raised {error!r}"
            if reason:
                self.fail(Failure(ErrorType.COMM_ERROR, self.global_rank, str(reason)))

    # The end

    def shutdown(self) -> None:
        self.accepting = False
        self.discard_batch()
        self.ledger.drain()
        self._close_within(self.timeout)

    def close_at_exit(self, grace_seconds: float) -> bool:
        """Return whether a call is left that nothing can end."""
        self.accepting = False
        if not self.ledger.drain(grace_seconds):
            self.fail(Failure(ErrorType.COMM_ERROR, self.global_rank, "the process exited with work pending"))
        self._close_within(watchdog.EXIT_GRACE_SECONDS)
        watchdog.forget(self)
        return bool(self.ledger.pending) and not self.info.interruptible

    def _close_within(self, seconds: float) -> None:
        if self.failure is None:
            pool.run(self._close)
        start = time.monotonic()
        # After a failure the plugin may be stuck for good, and it is closed whenever its last call returns.
        while not self._closed.wait(0.05):
            if time.monotonic() - start > (seconds if self.failure is None else _ABORT_SECONDS):
                _log.warning("%s: the communicator %s has not closed; leaving it behind", self.name, self._where())
                break
        pool.dismiss_idle()

    def close_if_drained(self) -> None:
        if self._aborted.is_set() and not self.ledger.pending and not self._closing:
            pool.run(self._close)

    def _close(self) -> None:
        with self._state:
            if self._closing or (self.failure is not None and (self.ledger.pending or not self._aborted.is_set())):
                return
            self._closing = True
        watchdog.forget(self)
        self._leave_board()
        self._call_on_links("shutdown")
        while self._links:
            self._links.pop().disconnect()
        self._closed.set()

    def _leave_board(self) -> None:
        self._board.leave(self._token)
        self._store = None

    def _call_on_links(self, hook: str) -> None:
        for link in list(self._links):
            try:
                getattr(link.hook, hook)()
            except Exception:
                _log.exception("%s: hook %s raised", self.name, hook)

    def split(self, ranks: Sequence[int], context: GroupContext | None) -> Group | None:
        """Make the subgroup that `context` describes. Without one, only tell the plugin that this rank stays out."""
        if not self.accepting:
            raise self.error_for(Operation("split", (), ()))
        if "split" not in self.variant.hooks:
            return None if context is None else Group(self.variant, context, self.observers, self)
        self.ledger.drain()
        if context is None:
            self.link.hook.split(ranks=ranks, context=None)
            return None
        return Group(
            self.variant, context, self.observers, self, lambda c: self.link.hook.split(ranks=ranks, context=c)
        )
