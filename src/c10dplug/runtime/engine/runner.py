"""Takes an operation through the plugin: its start, its finish, and the one path of every error."""

from __future__ import annotations

import contextlib
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from c10dplug.derive.arithmetic import flushes_denormals
from c10dplug.derive.collectives import movable
from c10dplug.derive.wire import Message, Staged
from c10dplug.runtime.engine.ledger import Ledger
from c10dplug.runtime.engine.operation import ENQUEUED, FRAMEWORK, Operation, Step
from c10dplug.runtime.engine.reclaiming import Reclaimer
from c10dplug.runtime.health import Failure, Health, Phase, Stopped, summary
from c10dplug.runtime.link.link import Link, current
from c10dplug.runtime.plan import staging
from c10dplug.runtime.process.threads import Recurring, has_ended, is_helper, pool
from c10dplug.signatures import MESSAGE, signature_of

_LOOK_SECONDS = 0.05
_LONG_PAUSE_SECONDS = 10.0
_SALVAGERS = 4
_SALVAGE = -1  # The driver of an operation that waits for its handles after a failure.


class Runner:
    """Runs the operations that an executor hands it, on the calling thread, which has to be their driver.

    A method that calls the plugin says whether that went well. If not, the group has failed and all waits have ended.
    The driver calls `end` either way.
    """

    def __init__(self, link: Link, ledger: Ledger, health: Health, ask_peers: Callable[[], None]) -> None:
        self._info, self._global_ranks, self._ask_peers = link.info, link.global_ranks, ask_peers
        self._link, self._ledger, self._health = link, ledger, health
        self.polls, self.polls_patiently = link.has("poll"), link.polls_patiently
        self.tells_of_works = link.has("register_work") or link.has("release_work")
        self._reclaimer = Reclaimer(link.info, ledger)
        health.before_telling(self._reclaimer.reclaim)
        self._last_ends = [time.monotonic()] * 2  # Of a message, and of a collective.
        self._wrecks: deque[Operation] = deque()  # Failed operations whose buffers the library may still be using.
        self._abandoned: list[Operation] = []
        self._salvagers = Recurring(self._salvage_next, _SALVAGERS)
        health.listen(self._fail_all)

    def register(self, operation: Operation) -> None:
        """Call `register_work`. Without streams a helper does, so that the caller can leave a hook that is stuck."""
        if self._health.phase is not Phase.OPEN:
            raise self._health.error_for(operation)
        arguments = {"work": operation, "inputs": operation.inputs, "outputs": operation.outputs}
        register = partial(self._link.call, "register_work", **arguments)
        try:
            if self._info.streams or not self._link.has("register_work"):
                register()
            else:
                self._register_on_helper(operation, register)
        except BaseException as error:
            self._give_up(f"hook register_work for {operation}", error)
            self.refuse(operation, error)
            raise self._health.error_for(operation) from error
        operation.registered = True

    def _register_on_helper(self, operation: Operation, register: Step) -> None:
        def clean_up(call: Future[Any]) -> None:
            if call.exception() is None:
                self._link.notify("release_work", work=operation)
            self._ledger.guests.discard(operation)

        self._ledger.guests.add(operation)
        is_left_behind = False
        try:
            is_left_behind = not self._returns_in_time(call := pool.submit(register), operation)
        finally:
            if not is_left_behind:
                self._ledger.guests.discard(operation)
        if is_left_behind:
            call.add_done_callback(lambda _: pool.run_surely(partial(clean_up, call)))
            raise TimeoutError

    def _returns_in_time(self, call: Future[Any], operation: Operation) -> bool:
        limit = operation.timeout or self._ledger.timeout
        deadline = time.monotonic() + limit
        while not has_ended(call, _LOOK_SECONDS):
            if time.monotonic() > deadline:
                self._health.time_out(f"hook register_work for {operation} timed out after {limit:g} s")
            if self._health.failure is not None:
                return False
        call.result()
        return True

    def start(self, operation: Operation) -> bool:
        """Make the first call of an operation whose hooks return handles. It waits for nothing."""
        operation.inference = torch.is_inference_mode_enabled()  # Its scratch tensors will be of that kind.
        if operation.is_collective:
            return self.attempt(operation, self._start)
        return self._attempt_timed(operation, self._start)

    def run(self, operation: Operation) -> bool:
        """Do all that is left of an operation."""
        return self.attempt(operation, self._run)

    def run_message(self, operation: Operation) -> bool:
        """Do all of a message that nothing else waits for yet."""
        return self._attempt_timed(operation, self._run)

    def poll(self, operation: Operation, seconds: float) -> bool:
        """Finish those of its handles that are ready."""
        return self.attempt(operation, lambda _: self._link.advance(operation, seconds))

    def _attempt_timed(self, operation: Operation, action: Callable[[Operation], object]) -> bool:
        """A message's clock runs only while it is waited for, so count it as that while its hook could stick."""
        awaited, key = self._ledger.awaited, threading.get_ident()
        awaited[key] = operation, 0.0
        try:
            return self.attempt(operation, action)
        finally:
            awaited.pop(key, None)

    def attempt(self, operation: Operation, action: Callable[[Operation], object]) -> bool:
        outer, current.operation = getattr(current, "operation", None), operation  # A hook may use another group.
        operation.inside = FRAMEWORK
        # That mode is the thread's, and ranks would get different bits as different threads of theirs add.
        flushed = flushes_denormals() and torch.set_flush_denormal(False)
        try:
            if self._health.failure is not None:
                raise Stopped
            for tensor in operation.outputs:
                if tensor.is_inference():
                    operation.inference = True
            if operation.inference:
                with torch.inference_mode():
                    action(operation)
            else:
                action(operation)
        except BaseException as error:
            peer = "" if operation.peer is None else f" with rank {self._global_ranks[operation.peer]}"
            operation.error, operation.inside = error, None
            try:
                self._give_up(f"{operation}{peer}", error)
            except BaseException:
                self.end(operation)
                raise
            return False
        finally:
            current.operation, operation.inside = outer, None  # type: ignore[assignment]
            if flushed:
                torch.set_flush_denormal(True)
        return True

    def _give_up(self, what: str, error: BaseException) -> None:
        self._health.report(f"{what} raised {summary(error)}", error)
        if not isinstance(error, Exception) and not is_helper():
            raise error  # SystemExit and KeyboardInterrupt come out as themselves.

    def _start(self, operation: Operation) -> None:
        operation.started, calls = True, self._calls(operation)
        if calls:
            operation.deferring = True
            calls[0]()
            operation.deferring = False
        if len(calls) > 1:
            operation.steps += calls[1:]
            operation.calls_later = True

    def _run(self, operation: Operation) -> None:
        steps = operation.steps
        if not operation.started:
            operation.started = True
            if operation.is_collective and not operation.coalesced and operation.collectives:
                operation.collectives[0]()
                return
            steps += self._calls(operation)
        while operation.handles or steps:
            if operation.handles:
                self._link.complete(operation)
            else:
                steps.pop(0)()

    def _calls(self, operation: Operation) -> list[Step]:
        """Each reaches the library at most once before it leaves the rest to a step."""
        calls = list(operation.collectives)
        if operation.messages:
            calls.append(partial(self._post, operation))
        if operation.coalesced and self._link.coalesces:
            return [partial(self._as_one_batch, operation, calls)]
        return calls

    def _as_one_batch(self, operation: Operation, calls: list[Step]) -> None:
        with self._link.batch(operation):
            for call in calls:
                call()

    def _post(self, operation: Operation) -> None:
        messages = [self._staged(message, operation) for message in operation.messages]
        messages, operation.steps[:0] = self._link.fitter.messages(operation, messages)
        self._link.post(operation, messages)

    def _staged(self, message: Message, operation: Operation) -> Staged:
        outgoing, tensor, peer, tag = message
        signature = signature_of((MESSAGE, tensor.numel(), tensor.dtype, None, None, 0))
        if not tensor.numel():  # Still a message, since the receiver waits for it.
            return Staged(outgoing, torch.zeros(1, dtype=torch.uint8, device=tensor.device), peer, tag, signature)
        flat = staging.read(tensor)  # A receive too, since its message may be shorter.
        if not outgoing:
            staging.deliver(flat, [tensor], operation.steps.append)
        return Staged(outgoing, movable(flat, self._info.dtypes), peer, tag, signature)

    # The end

    def end(self, operation: Operation) -> None:
        """End an operation, on success and on every error. This waits for no handle."""
        if operation.checks:
            self._check(operation)
        now, kind = time.monotonic(), operation.is_collective
        pause, self._last_ends[kind] = now - self._last_ends[kind], now
        if (pause > self._ledger.timeout / 2 or pause > _LONG_PAUSE_SECONDS) and self._health.failure is None:
            self._ask_peers()  # They may have given up on this rank, and a library can finish the call all the same.
        if self._health.failure is None or (
            self._reclaimer.is_aborted and not operation.handles and not operation.registered
        ):
            self.release(operation)
            self._ledger.retire(operation)
            return
        with self._ledger.lock:
            operation.end(failed=True)
            self._set_aside(operation)
        self.salvage()

    def _check(self, operation: Operation) -> None:
        """Its wait has returned, so unlike a hook's error this is one that no call is about to raise."""
        checks, operation.checks = operation.checks, ()
        try:
            for check in checks if self._health.failure is None else ():
                check()
        except Exception as error:
            self._health.report(f"{operation} raised {summary(error)}", error)

    def refuse(self, operation: Operation, error: BaseException) -> None:
        """End an operation whose submission has raised."""
        if operation.ticket:  # It has its place in the order, so the group cannot go on without it.
            self._health.report(f"{operation} raised {summary(error)}", error)
            return
        if operation.registered:
            pool.run_surely(partial(self.release, operation))
        else:
            operation.drop_tensors()
        operation.end(failed=True)

    def release(self, operation: Operation) -> None:
        """Let go of the tensors."""
        if self._health.failure is not None:
            self._reclaimer.take_back_loans(operation)
        if operation.registered:
            with self._ledger.lock:
                owed, operation.registered = operation.registered, False
            if owed:
                self._link.notify("release_work", work=operation)
        if operation.error is not None:  # The group keeps the error, but not its tensors.
            traceback.clear_frames(operation.error.__traceback__)
        operation.drop_tensors()

    def _fail_all(self, failure: Failure) -> None:
        ledger = self._ledger
        with ledger.lock:
            ledger.order.clear()
            for operation in list(ledger.pending):
                if operation.is_early:
                    ledger.forget(operation)
                elif not operation.driver and operation.state is not ENQUEUED:
                    if operation.started or operation.registered:
                        self._set_aside(operation)
                    else:
                        operation.drop_tensors()
                        ledger.forget(operation)
                operation.end(failed=True)

    def _set_aside(self, operation: Operation) -> None:
        operation.driver = _SALVAGE
        # Those without handles first, since a handle may never end.
        (self._wrecks.append if operation.handles else self._wrecks.appendleft)(operation)

    def library_aborted(self) -> None:
        """Until now the library could use any buffer of a failed operation, also one whose call has raised."""
        self._reclaimer.is_aborted = True
        self.salvage()

    def salvage(self) -> None:
        if self._reclaimer.is_aborted and self._wrecks:
            self._salvagers.wake()

    def _salvage_next(self) -> bool:
        try:
            operation = self._wrecks.popleft()
        except IndexError:
            return False
        if operation.handles and self.polls and not self.polls_patiently and self._info.interruptible:
            self._abandoned.append(operation)
        else:
            for transfer in operation.handles:
                with contextlib.suppress(BaseException):
                    while transfer.poll is not None and not transfer.poll(transfer.handle, 0.0):
                        if pool.exiting:
                            self._abandoned.append(operation)
                            return False
                        time.sleep(_LOOK_SECONDS)
                    transfer.handle.wait()
            operation.handles.clear()
            self.release(operation)
        self._ledger.retire(operation)
        return True

    def library_closed(self) -> None:
        """Free what the abandoned handles held."""
        while self._abandoned:
            operation = self._abandoned.pop()
            operation.handles.clear()
            self.release(operation)
