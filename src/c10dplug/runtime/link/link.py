"""One communicator. Nothing else calls its hooks."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from c10dplug.derive.wire import Staged, deadlock_free_key
from c10dplug.errors import PluginError
from c10dplug.hookspec import FINISHED, BackendInfo, GroupContext, GroupHooks
from c10dplug.loading.plugin import Manager
from c10dplug.operations import OPERATIONS
from c10dplug.runtime.engine.operation import FRAMEWORK, LIBRARY, Operation, Step, Transfer
from c10dplug.runtime.health import Health, Stopped
from c10dplug.runtime.link.comparing import Comparison
from c10dplug.runtime.link.fitting import Fitter
from c10dplug.runtime.link.interception import intercept
from c10dplug.runtime.link.mailbox import Mailbox
from c10dplug.runtime.link.owner import Owner
from c10dplug.runtime.link.tracing import is_tracing, trace
from c10dplug.runtime.process.threads import naps
from c10dplug.signatures import signature_of

_OPTIONAL = "async_op", "signature"
LONGEST_NAP_SECONDS = 0.001
SLICE_SECONDS = 0.05  # The longest that a patient poll is asked to wait.

_log = logging.getLogger("c10dplug")


class _Current(threading.local):
    operation: Operation  # The one that this thread drives. Derivations reach the link without it.


current = _Current()


class Link:
    """Calls a communicator's hooks under the threading and completion rules that it declared.

    Every handle goes into the current operation before anything else can raise, and leaves it only to be waited for.
    """

    def __init__(
        self, info: BackendInfo, context: GroupContext, communicator: object, health: Health, owner: Owner | None
    ) -> None:
        self.info, self.rank, self.size, self.global_ranks = info, context.rank, context.size, context.global_ranks
        self.communicator = communicator
        self.manager = Manager(GroupHooks)
        self.manager.register(communicator, "communicator")
        self._hook, self._health = self.manager.hook, health
        self.owner = owner
        if is_tracing():
            intercept(self.manager, communicator, partial(trace, f"{health.backend} {health.where}"))
        if owner:
            intercept(self.manager, communicator, partial(owner.relay, health, bool(self._hook.poll.get_hookimpls())))
        self.fitter, self.comparison = Fitter(info), Comparison(info.streams, context.rank, context.global_ranks)
        self.coalesces = bool(self._hook.supports_coalescing())
        self._mailbox = Mailbox(context.rank, blocks=not info.streams)
        self._blocking = info.blocking
        self._nothing_left = None if info.blocking else FINISHED
        self.needs_order = not self.coalesces and (info.blocking or info.streams or not info.concurrent_p2p)
        # These hooks have one implementation each, so pluggy's dispatch would only add microseconds.
        found = {name: getattr(self._hook, name).get_hookimpls() for name in OPERATIONS}
        self._hooks = {name: _positional(name, each[0]) for name, each in found.items() if each}
        self._told_of_async_op = {name for name in self._hooks if "async_op" in found[name][0].argnames}
        self._told_of_signature = {name for name in self._hooks if "signature" in found[name][0].argnames}
        poll = next(iter(self._hook.poll.get_hookimpls()), None)
        self.polls_patiently = poll is not None and "seconds" in poll.argnames
        if poll is not None and not self.polls_patiently:
            self._hooks["poll"] = lambda handle, seconds: poll.function(handle)
        self._turn = threading.RLock()
        # For other plugins the executors make one call at a time as it is.
        if self.coalesces or (not info.thread_safe and (info.concurrent_p2p or poll is not None)):
            self._hooks = {name: _in_turn(self._turn, hook) for name, hook in self._hooks.items()}
        self._poll = self._hooks.get("poll")
        if poll is not None and self.polls_patiently:
            self._poll = _in_order(poll, ("handle", "seconds"))

    # Data

    def try_hook(self, name: str, *args: Any) -> bool:
        hook = self._hooks.get(name)
        if hook is None:
            return False
        if self._health.failure is not None:
            raise Stopped
        operation = current.operation
        copies_back: Sequence[Step] = ()
        if self.fitter.fits_collectives:
            args, copies_back = self.fitter.arguments(operation, name, args, self.rank)
        if name in self._told_of_async_op:
            args = (*args, operation.is_async)
        if name in self._told_of_signature:
            args = (*args, signature_of(operation.call, operation.sequence))
        operation.inside = LIBRARY
        result = hook(*args)
        is_over = result is NotImplemented or (result is self._nothing_left and operation.batched is None)
        if not is_over:
            self._record(operation, name, result, None, args)
        self._come_back(operation)
        if result is NotImplemented:
            return False
        if not is_over and not operation.deferring:
            self.complete(operation)
        for step in copies_back:
            self.then(step)
        return True

    def _come_back(self, operation: Operation) -> None:
        """After a failure the program may have its memory back already, so nothing more may be written."""
        operation.inside = FRAMEWORK
        if self._health.failure is not None:
            raise Stopped

    def signature_to_send(self, device: torch.device) -> torch.Tensor | None:
        operation = current.operation
        if operation.compared is not None:
            return None
        operation.compared = set()
        return self.comparison.own(operation, device)

    def compare(self, signatures: torch.Tensor) -> None:
        self.comparison.compare(current.operation, signatures, range(self.size))

    def then(self, step: Step) -> None:
        operation = current.operation
        if operation.deferring:
            operation.steps.append(step)
        else:
            step()

    def then_call(self, step: Step) -> None:
        operation = current.operation
        if operation.deferring:
            operation.steps.append(step)
            operation.calls_later = True
        else:
            step()

    def in_order(self, messages: Sequence[Staged]) -> list[Staged]:
        return sorted(messages, key=lambda message: deadlock_free_key(message, self.rank, self.size))

    def post(self, operation: Operation, messages: Sequence[Staged]) -> None:
        """Call the hooks for some messages, and leave their handles in the operation."""
        if self.needs_order and len(messages) > 1:
            messages = self.in_order(messages)
        for message in messages:
            if self._health.failure is not None:
                raise Stopped
            if message.peer == self.rank:
                poll = self._poll and self._mailbox.is_ready
                operation.handles.append(Transfer(self._mailbox.post(message), poll, message, None))
                continue
            name, operation.peer = "send" if message.outgoing else "recv", message.peer
            arguments = message[1:] if name in self._told_of_signature else message[1:-1]
            operation.inside = LIBRARY
            self._record(operation, name, self._hooks[name](*arguments), message, None)
            operation.peer = None
            self._come_back(operation)

    @contextlib.contextmanager
    def batch(self, operation: Operation) -> Iterator[None]:
        """Have the plugin coalesce the calls made inside. The batch's handle is left in the operation."""
        operation.inside = LIBRARY  # Its turn may be taken by a call that is stuck.
        with self._turn:
            self._hook.start_coalescing()
            members: list[object] = []
            deferring, operation.deferring, operation.batched = operation.deferring, True, members
            try:
                self._come_back(operation)
                yield
            except BaseException:
                with contextlib.suppress(Exception):  # The member's error is the cause.
                    self._end_batch(operation, members)
                raise
            else:
                self._end_batch(operation, members)
                self._come_back(operation)
            finally:
                operation.deferring = deferring

    def _end_batch(self, operation: Operation, members: list[object]) -> None:
        operation.inside = LIBRARY
        result = self._hook.end_coalescing()  # If it raises, the operation goes on holding the members' tensors.
        operation.batched = None
        self._record(operation, "end_coalescing", result, None, members)
        if not self._blocking and result is not FINISHED:
            # First, because a member's handle may mean nothing until the batch has ended.
            operation.handles.insert(0, operation.handles.pop())

    def _record(self, operation: Operation, hook: str, result: Any, message: Staged | None, arguments: object) -> None:
        is_over = result is self._nothing_left
        is_handle = not is_over and hasattr(result, "wait")
        if is_handle:
            operation.handles.append(Transfer(result, self._poll, message, arguments))
            if self._blocking:
                raise PluginError(f"hook {hook} returned a handle, though the plugin declares blocking=True")
        if operation.batched is not None:
            operation.batched.append(message or arguments)
            if message is not None and not message.outgoing:
                operation.source = message.peer
        elif is_over or self._blocking:
            _note_source(operation, message, result)
        elif not is_handle:
            raise PluginError(f"hook {hook} returned {result!r}; return a Handle, or declare blocking=True")

    # Handles

    def complete(self, operation: Operation, first: int | None = None) -> None:
        """Wait for the handles of an operation, or for the `first` few."""
        handles = operation.handles
        others = () if first is None else tuple(handles[first:])
        if self._poll is None:
            while len(handles) > len(others):
                self._finish(operation, 0)
            return
        pauses = naps(LONGEST_NAP_SECONDS)
        # A library that only tests may move no more than it is asked about, so it is asked about all.
        seconds, spared = (SLICE_SECONDS, len(others)) if self.polls_patiently else (0.0, 0)
        while not self.advance(operation, seconds, spared) and not any(handles[0] is other for other in others):
            if not seconds:
                time.sleep(next(pauses))

    def advance(self, operation: Operation, seconds: float, spared: int = 0) -> bool:
        """Poll an operation's handles but the last `spared`, finish those that are ready, and say whether all were.

        With `seconds` it waits that long for each in turn, and stops at the first that is not ready by then.
        """
        index = 0
        while index < len(operation.handles) - spared:
            handle, poll, message, _ = operation.handles[index]
            operation.inside = LIBRARY
            try:
                is_ready = poll is None or poll(handle, seconds)
            except BaseException:  # As with `wait`, a handle that raises has ended.
                operation.peer = message.peer if message else None
                del operation.handles[index]
                raise
            self._come_back(operation)
            if is_ready:
                self._finish(operation, index)
            elif seconds or (message is None and index == 0):
                return False  # The members of a batch come after the batch.
            else:
                index += 1
        return len(operation.handles) <= spared

    def _finish(self, operation: Operation, index: int) -> None:
        operation.inside = LIBRARY
        transfer = operation.handles.pop(index)
        try:
            result = transfer.handle.wait()
        except BaseException:
            operation.peer = transfer.message.peer if transfer.message else None
            raise
        self._come_back(operation)
        operation.progress += 1
        _note_source(operation, transfer.message, result)

    # The other hooks

    def has(self, hook: str) -> bool:
        return hook in self._hooks if hook in OPERATIONS else bool(getattr(self._hook, hook).get_hookimpls())

    def takes_signature(self, hook: str) -> bool:
        return hook in self._told_of_signature

    def call(self, hook: str, **arguments: Any) -> Any:
        return getattr(self._hook, hook)(**arguments)

    def notify(self, hook: str, **arguments: Any) -> None:
        """Call a hook whose failure changes nothing."""
        try:
            self.call(hook, **arguments)
        except BaseException:
            _log.exception("%s: hook %s raised", self._health.backend, hook)

    def abort(self) -> None:
        self._mailbox.close()
        self.notify("abort")

    def shut_down(self) -> None:
        """Also drop every reference to the communicator, so that its resources go even if the group object is kept."""
        self.notify("shutdown")
        if self.owner:
            self.owner.call(self._let_go)
            self.owner.release()
        else:
            self._let_go()

    def _let_go(self) -> None:
        for plugin in self.manager.get_plugins():
            self.manager.unregister(plugin)
        self._hooks.clear()
        self._mailbox.close()
        self.communicator = self._poll = None


def _note_source(operation: Operation, message: Staged | None, result: object) -> None:
    if message is None or message.outgoing:
        return
    if message.peer is not None:
        operation.source = message.peer
    elif type(result) is int:
        operation.source = result
    else:
        raise PluginError(f"a receive from any source ended with {result!r}, not the sender's rank")


def _in_turn(turn: threading.RLock, hook: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with turn:
            return hook(*args)

    return call


def _positional(name: str, implementation: Any) -> Callable[..., Any]:
    """Adapt a hook so that it takes the parameters of its specification in order, the optional ones if it wants."""
    wanted = implementation.argnames
    given = tuple(each for each in OPERATIONS[name].parameters if each not in _OPTIONAL or each in wanted)
    return _in_order(implementation, given)


def _in_order(implementation: Any, given: tuple[str, ...]) -> Callable[..., Any]:
    function, wanted = implementation.function, implementation.argnames
    if wanted == given:
        return function
    if wanted == given[:-1]:
        return lambda *args: function(*args[:-1])
    positions = [given.index(parameter) for parameter in wanted]
    return lambda *args: function(*[args[position] for position in positions])
