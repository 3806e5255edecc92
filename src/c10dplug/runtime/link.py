"""One communicator: calls its hooks under the threading and completion rules that it declared."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from c10dplug.derive.wire import Message, Transfers, deadlock_free_key
from c10dplug.errors import PluginError
from c10dplug.hookspec import BackendInfo, GroupContext, GroupHooks
from c10dplug.loading.checks import DATA_HOOKS, parameters_of
from c10dplug.loading.plugin import Manager
from c10dplug.runtime.mailbox import Mailbox
from c10dplug.runtime.threads import Lanes

DERIVED_TAG = 2**31 - 1
_PARAMETERS = parameters_of(GroupHooks)


class Unfinished(Exception):
    """A hook or handle raised (the cause), and the library may still be using the buffers of `handles`."""

    def __init__(self, message: Message | None, handles: Sequence[Any]) -> None:
        self.peer = message.peer if message else None
        self.handles = handles


class Pending:
    """Calls that have been made, and the local steps that follow them."""

    __slots__ = ("arguments", "handles", "source", "steps", "thread")

    def __init__(self) -> None:
        self.handles: list[tuple[Any, Message | None]] = []
        self.arguments: list[object] = []  # A library reads the staged tensors of a batch after their hooks return.
        self.steps: list[Callable[[], object]] = []
        self.source: int | None = None
        self.thread = 0

    def finish(self) -> int | None:
        """Wait for the calls and run the steps. Return the sender of the last receive."""
        for index, (handle, message) in enumerate(self.handles):
            try:
                self.note(message, handle.wait())
            except BaseException as error:
                raise Unfinished(message, [handle for handle, _ in self.handles[index + 1 :]]) from error
        for step in self.steps:
            step()
        return self.source

    def note(self, message: Message | None, result: object) -> None:
        if message is None or message.outgoing:
            return
        if message.peer is not None:
            self.source = message.peer
        elif type(result) is int:
            self.source = result
        else:
            raise PluginError(f"a receive from any source ended with {result!r}, not the sender's rank")


class Link:
    def __init__(self, info: BackendInfo, context: GroupContext, communicator: object) -> None:
        self.rank, self.size = context.rank, context.size
        self.communicator = communicator
        self.manager = Manager(GroupHooks)
        self.manager.register(communicator, "communicator")
        self.hook = self.manager.hook
        self.async_op = False
        self.coalesces = bool(self.hook.supports_coalescing())
        self.mailbox = Mailbox(context.rank, blocks=not info.streams)
        self._blocking = info.blocking
        self._needs_order = not self.coalesces and (info.blocking or info.streams or not info.concurrent_p2p)
        # Without concurrent messages the executors make one call at a time as it is.
        self._takes_turns = self.coalesces or (info.concurrent_p2p and not info.thread_safe)
        self._turn: Any = threading.RLock() if self._takes_turns else contextlib.nullcontext()
        self._batch: Pending | None = None
        self._lanes = Lanes()
        # The data hooks have one implementation each, so pluggy's dispatch would only add microseconds.
        implementations = {name: getattr(self.hook, name).get_hookimpls() for name in DATA_HOOKS}
        self._hooks = {name: _positional(name, found[0]) for name, found in implementations.items() if found}
        self._told_of_async_op = {name for name in self._hooks if "async_op" in implementations[name][0].argnames}

    def disconnect(self) -> None:
        """Drop every reference to the communicator, so that its resources go even if the group object is kept."""
        for plugin in self.manager.get_plugins():
            self.manager.unregister(plugin)
        self._hooks.clear()
        self.communicator = None

    def try_hook(self, name: str, *args: Any) -> bool:
        hook = self._hooks.get(name)
        if hook is None:
            return False
        if name in self._told_of_async_op:
            args = (*args, self.async_op)
        if self._takes_turns:
            with self._turn:
                result, batch = hook(*args), self._batch
        else:
            result, batch = hook(*args), None
        if result is NotImplemented:
            return False
        if batch is not None:
            batch.arguments.append(args)
            if result is not None and not self._blocking:
                batch.handles.append((result, None))
        elif not self._blocking:
            _handle(name, result).wait()
        return True

    def then(self, step: Callable[[], object]) -> None:
        batch = self._batch
        if batch is not None and batch.thread == threading.get_ident():
            batch.steps.append(step)
        else:
            step()

    @contextlib.contextmanager
    def batch(self, pending: Pending) -> Iterator[None]:
        """Have the plugin coalesce the calls made inside, if it can. `pending` then completes them."""
        if not self.coalesces:
            yield
            return
        with self._turn:
            self.hook.start_coalescing()
            pending.thread = threading.get_ident()
            self._batch = pending
            try:
                yield
            finally:
                self._batch = None
                result = self.hook.end_coalescing()
        if not self._blocking:
            pending.handles.insert(0, (_handle("end_coalescing", result), None))

    def post(self, messages: Sequence[Message], pending: Pending, *, detach: bool = False) -> None:
        """Call the hooks for some messages. With `detach`, blocking hooks run on threads of their own."""
        if self._needs_order and len(messages) > 1:
            messages = sorted(messages, key=lambda message: deadlock_free_key(message, self.rank, self.size))
        for message in messages:
            try:
                self._post(message, pending, detach)
            except BaseException as error:
                raise Unfinished(message, [handle for handle, _ in pending.handles]) from error

    def _post(self, message: Message, pending: Pending, detach: bool) -> None:
        if message.peer == self.rank:
            pending.handles.append((self.mailbox.post(message), message))
            return
        name = "send" if message.outgoing else "recv"
        if detach and self._blocking:
            detached = _Detached(lambda: self._hooks[name](*message[1:]))
            self._lanes.submit((name, message.peer, message.tag), detached.run)
            pending.handles.append((detached, message))
            return
        with self._turn:
            result = self._hooks[name](*message[1:])
            batched = self._batch is not None
        if batched and (result is None or self._blocking):
            pending.arguments.append(message)
            pending.source = pending.source if message.outgoing else message.peer
        elif self._blocking:
            pending.note(message, result)
        else:
            pending.handles.append((_handle(name, result), message))


class DerivedWire:
    """Carries derived operations apart from the user's messages: on a reserved tag, or on a link of their own."""

    def __init__(self, link: Link, tag: int) -> None:
        self.rank, self.size = link.rank, link.size
        self._link, self._tag = link, tag

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        messages = [Message(False, tensor, peer, self._tag) for tensor, peer in receives if tensor.numel()]
        messages += [Message(True, tensor, peer, self._tag) for tensor, peer in sends if tensor.numel()]
        pending = Pending()
        if self._link.coalesces and len(messages) > 1:
            with self._link.batch(pending):
                self._link.post(messages, pending)
        else:
            self._link.post(messages, pending)
        pending.finish()


class _Detached:
    """The handle of a blocking call that runs on another thread."""

    def __init__(self, call: Callable[[], object]) -> None:
        self._calls = [call]
        self._future: Future[object] = Future()

    def run(self) -> None:
        try:
            self._future.set_result(self._calls.pop()())
        except BaseException as error:
            self._future.set_exception(error)

    def wait(self) -> object:
        return self._future.result()


def _handle(hook: str, result: Any) -> Any:
    if not hasattr(result, "wait"):
        raise PluginError(f"hook {hook} returned {result!r}; return a Handle, or declare blocking=True")
    return result


def _positional(name: str, implementation: Any) -> Callable[..., Any]:
    """Adapt a hook so that it takes the parameters of its specification in their order, `async_op` only if it wants."""
    function, wanted = implementation.function, implementation.argnames
    given = tuple(parameter for parameter in _PARAMETERS[name] if parameter != "async_op" or parameter in wanted)
    if wanted == given:
        return function
    if wanted == given[:-1]:
        return lambda *args: function(*args[:-1])
    positions = [given.index(parameter) for parameter in wanted]
    return lambda *args: function(*[args[position] for position in positions])
