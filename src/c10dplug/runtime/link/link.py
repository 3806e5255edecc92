"""One communicator, and the rules for calling it."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from c10dplug.derive.wire import Staged, deadlock_free_key
from c10dplug.errors import PluginError
from c10dplug.hookspec import FINISHED, BackendInfo, GroupContext
from c10dplug.operations import OPERATIONS
from c10dplug.runtime.health import Health, Stopped
from c10dplug.runtime.link.comparing import Comparison
from c10dplug.runtime.link.fitting import Fitter
from c10dplug.runtime.link.hooks import Hook, Proxy, hooks_of
from c10dplug.runtime.link.mailbox import Delivery, Mailbox
from c10dplug.runtime.link.owner import Owner
from c10dplug.runtime.link.synchronizing import Synchronizing
from c10dplug.runtime.link.tracing import is_tracing, trace
from c10dplug.runtime.operation import FRAMEWORK, LIBRARY, Operation, Step, current
from c10dplug.runtime.process.threads import pool, wait_until
from c10dplug.signatures import signature_of

SLICE_SECONDS = 0.05  # The longest that a poll is asked to wait.
_LONGEST_NAP_SECONDS = 0.001
_OPTIONAL = "async_op", "signature"

_log = logging.getLogger("c10dplug")


class Link:
    """Calls a communicator's hooks under the threading and completion rules that it declared.

    Every handle goes into its operation before anything else can raise, and leaves it only to be waited for.
    """

    def __init__(
        self, info: BackendInfo, context: GroupContext, communicator: object, health: Health, owner: Owner | None
    ) -> None:
        self.info, self.rank, self.size, self.global_ranks = info, context.rank, context.size, context.global_ranks
        self.communicator, self.owner, self._health = communicator, owner, health
        proxies: list[Proxy] = [partial(trace, f"{health.backend} {health.where}")] if is_tracing() else []
        #: Only for a plugin that serves a device and knows nothing of its streams.
        self.synchronizing = None if info.device == "cpu" or info.streams else Synchronizing(context.device)
        on_each_thread: list[Proxy] = [self.synchronizing] if self.synchronizing else []
        proxies += on_each_thread
        if owner:
            proxies += [partial(owner.relay, health, "poll" in hooks_of(communicator, ())), *on_each_thread]
        hooks = hooks_of(communicator, proxies)
        #: Those that move no data, which take their arguments by name. Observers may wrap them.
        self.hooks: dict[str, Callable[..., Any]] = {name: hooks[name].by_name for name in hooks.keys() - OPERATIONS}
        self.fitter, self.comparison = Fitter(info), Comparison(info, context, health)
        self.coalesces = bool(self.call("supports_coalescing"))
        self.needs_order = not self.coalesces and (info.blocking or info.streams or not info.concurrent_p2p)
        self.only_tests = "poll" in hooks and "seconds" not in hooks["poll"].parameters
        self._mailbox = Mailbox(context.rank, blocks=not info.streams)
        self.nothing_left = None if info.blocking else FINISHED
        self._turn = threading.RLock()
        # For other plugins the executors make one call at a time as it is.
        may_overlap = self.coalesces or (not info.thread_safe and (info.concurrent_p2p or "poll" in hooks))
        self._takes_turns = may_overlap and not info.streams
        self.data_hooks = {name: self._adapted(name, hooks[name]) for name in hooks.keys() & OPERATIONS}
        self.poll = hooks["poll"].by_position(("handle", "seconds")) if "poll" in hooks else None
        if self.poll and self.only_tests:
            self.poll = self._in_turn(self.poll)

    def _adapted(self, name: str, hook: Hook) -> tuple[Callable[..., Any], bool, bool]:
        """Return a function of the specification's parameters, and which of the optional ones it takes."""
        given = tuple(each for each in OPERATIONS[name].parameters if each not in _OPTIONAL or each in hook.parameters)
        return self._in_turn(hook.by_position(given)), "async_op" in given, "signature" in given

    def _in_turn(self, function: Callable[..., Any]) -> Callable[..., Any]:
        turn = self._turn

        def call(*args: Any) -> Any:
            with turn:
                return function(*args)

        return call if self._takes_turns else function

    # Data

    def try_hook(self, name: str, *args: Any) -> bool:
        operation = current.operation
        has_declined, operation.declined = operation.declined, False
        if has_declined or name not in self.data_hooks:
            return False
        if self._health.failure is not None:
            raise Stopped
        copies_back: Sequence[Step] = ()
        if self.fitter.fits_collectives:
            args, copies_back = self.fitter.arguments(operation, name, args, self.rank)
        function, takes_async_op, takes_signature = self.data_hooks[name]
        if takes_async_op:
            args = (*args, operation.is_async)
        if takes_signature:
            args = (*args, signature_of(operation.call, operation.sequence))
        operation.inside = LIBRARY
        if (result := function(*args)) is not NotImplemented:
            self.record(operation, name, result, None, args)
        self._come_back(operation)
        if result is NotImplemented:
            return False
        if operation.handles and not operation.deferring:
            self.complete(operation)
        for step in copies_back:
            self.then(step)
        return True

    def with_config(self, config: Mapping[str, Any], run: Step) -> None:
        self.call("configure", config=config)
        try:
            run()
        finally:
            self.call("configure", config=None)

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
        operation.calls_later |= operation.deferring
        self.then(step)

    def in_order(self, messages: Sequence[Staged]) -> list[Staged]:
        return sorted(messages, key=lambda message: deadlock_free_key(message, self.rank, self.size))

    def post(self, operation: Operation, messages: Sequence[Staged]) -> None:
        """Call the hooks for some messages, and leave their handles in the operation."""
        if self._health.failure is not None:
            raise Stopped
        for message in self.in_order(messages) if self.needs_order and len(messages) > 1 else messages:
            outgoing, tensor, peer, tag, signature = message
            if peer == self.rank:
                operation.handles.append((self._mailbox.post(message), message, None))
                continue
            function, _, takes_signature = self.data_hooks[name := "send" if outgoing else "recv"]
            operation.peer, operation.inside = peer, LIBRARY
            result = function(tensor, peer, tag, signature) if takes_signature else function(tensor, peer, tag)
            self.record(operation, name, result, message, None)
            operation.peer = None
            self._come_back(operation)

    @contextlib.contextmanager
    def batch(self, operation: Operation) -> Iterator[None]:
        """Have the plugin coalesce the calls made inside. The batch's handle is left in the operation."""
        operation.inside = LIBRARY  # Its turn may be taken by a call that is stuck.
        with self._turn:
            self.call("start_coalescing")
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
        result = self.call("end_coalescing")  # If it raises, the operation goes on holding the members' tensors.
        operation.batched = None
        self.record(operation, "end_coalescing", result, None, members)
        if not self.info.blocking and result is not FINISHED:
            # First, because a member's handle may mean nothing until the batch has ended.
            operation.handles.insert(0, operation.handles.pop())

    def record(self, operation: Operation, hook: str, result: Any, message: Staged | None, arguments: object) -> None:
        is_over = result is self.nothing_left
        if is_handle := not is_over and hasattr(result, "wait"):
            operation.handles.append((result, message, arguments))
            if self.info.blocking:
                raise PluginError(f"hook {hook} returned a handle, though the plugin declares blocking=True")
        if operation.batched is not None:
            operation.batched.append(message or arguments)
            if message is not None and not message.outgoing:
                operation.source = message.peer
        elif is_handle:
            return
        elif not is_over and not self.info.blocking:
            raise PluginError(f"hook {hook} returned {result!r}; return a Handle, or declare blocking=True")
        elif message is not None and not message.outgoing:
            operation.source = _source_of(message, result)

    # Handles

    def complete(self, operation: Operation, first: int | None = None, seconds: float = math.inf) -> bool:
        """Wait for the handles of an operation, or for the `first` few. Return False if polling ran out of time."""
        handles = operation.handles
        others = () if first is None else tuple(handles[first:])
        if self.poll is None:
            while len(handles) > len(others):
                self._finish(operation, 0)
            return True
        # A library that only tests may move no more than it is asked about, so it is asked about all.
        patience, spared = (0.0, 0) if self.only_tests else (min(seconds, SLICE_SECONDS), len(others))
        start = time.monotonic()
        while not self._poll_each(operation, patience, spared) and not any(handles[0] is other for other in others):
            if (spent := time.monotonic() - start) >= seconds:
                return False
            if self.only_tests:
                time.sleep(min(spent / 8, _LONGEST_NAP_SECONDS))
        return True

    def _poll_each(self, operation: Operation, seconds: float, spared: int) -> bool:
        """Poll an operation's handles but the last `spared`, finish those that are ready, and say whether all were.

        With `seconds` it waits that long for each in turn, and stops at the first that is not ready by then.
        """
        index, handles = 0, operation.handles
        while index < len(handles) - spared:
            handle, message, _ = handles[index]
            operation.inside = LIBRARY
            try:
                is_ready = self.is_ready(handle, seconds)
            except BaseException:  # As with `wait`, a handle that raises has ended.
                operation.peer = message.peer if message else None
                del handles[index]
                raise
            self._come_back(operation)
            if is_ready:
                self._finish(operation, index)
            elif seconds or (message is None and index == 0):
                return False  # The members of a batch come after the batch.
            else:
                index += 1
        return len(handles) <= spared

    def is_ready(self, handle: Any, seconds: float) -> bool:
        """Say whether `wait` may be called."""
        if self.poll is None:
            return True
        return (self._mailbox.is_ready if type(handle) is Delivery else self.poll)(handle, seconds)

    def _finish(self, operation: Operation, index: int) -> None:
        operation.inside = LIBRARY
        handle, message, _arguments = operation.handles.pop(index)
        try:
            result = handle.wait()
        except BaseException:
            operation.peer = message.peer if message else None
            raise
        self._come_back(operation)
        operation.progress += 1
        if message is not None and not message.outgoing:
            operation.source = _source_of(message, result)

    # The other hooks

    def has(self, hook: str) -> bool:
        return hook in self.data_hooks or hook in self.hooks

    def takes_signature(self, hook: str) -> bool:
        return hook in self.data_hooks and self.data_hooks[hook][2]

    def call(self, hook: str, **arguments: Any) -> Any:
        """Return None if the plugin lacks the hook."""
        function = self.hooks.get(hook)
        return None if function is None else function(**arguments)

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
        self.hooks.clear()
        self.data_hooks.clear()
        self._mailbox.close()
        self.communicator = self.poll = None


def abort_all(links: Sequence[Link]) -> None:
    """Abort them side by side: a device's library may wait for the kernels that another communicator has stuck."""
    aborting = list(links)

    def abort(link: Link) -> None:
        link.abort()
        aborting.remove(link)

    for link in links[1:]:
        pool.run_surely(partial(abort, link))
    abort(links[0])
    wait_until(lambda: not aborting)


def _source_of(receive: Staged, result: object) -> int:
    if receive.peer is not None:
        return receive.peer
    if type(result) is not int:
        raise PluginError(f"a receive from any source ended with {result!r}, not the sender's rank")
    return result
