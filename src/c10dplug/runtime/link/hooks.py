"""A communicator's hooks as plain functions, and the proxies that go round all of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from c10dplug.hookspec import FINISHED, GroupHooks
from c10dplug.loading.plugin import Manager
from c10dplug.operations import OPERATIONS

#: Takes the hook's name, its arguments by name, and the call to make.
Proxy = Callable[[str, Mapping[str, Any], Callable[[], Any]], Any]

WAIT = "wait"  # The name under which a proxy sees `Handle.wait`.


class Hook(NamedTuple):
    function: Callable[..., Any]
    parameters: tuple[str, ...]  # Those of its specification that it takes, in its own order.

    def by_name(self, **arguments: Any) -> Any:
        return self.function(*[arguments[name] for name in self.parameters])

    def by_position(self, given: tuple[str, ...]) -> Callable[..., Any]:
        """Return a function of these parameters."""
        function, wanted = self
        if wanted == given:
            return function
        if wanted == given[:-1]:
            return lambda *args: function(*args[:-1])
        positions = [given.index(name) for name in wanted]
        return lambda *args: function(*[args[position] for position in positions])


def hooks_of(communicator: object, proxies: Sequence[Proxy]) -> dict[str, Hook]:
    """The first proxy is the innermost."""
    manager, hooks = Manager(GroupHooks), {}
    manager.register(communicator, "communicator")
    for caller in manager.get_hookcallers(communicator) or ():
        [implementation] = caller.get_hookimpls()
        hook = Hook(implementation.function, implementation.argnames)
        for proxy in proxies:
            hook = hook._replace(function=partial(_through, proxy, caller.name, hook))
        hooks[caller.name] = hook
    manager.unregister(communicator)  # A manager lives until the next garbage collection.
    return hooks


def _through(proxy: Proxy, name: str, hook: Hook, *values: Any) -> Any:
    def call() -> Any:
        result = hook.function(*(value.inner if isinstance(value, _Handle) else value for value in values))
        is_handle = (name in OPERATIONS or name == "end_coalescing") and hasattr(result, "wait")
        return _Handle(result, name, proxy) if is_handle and result is not FINISHED else result

    return proxy(name, dict(zip(hook.parameters, values, strict=True)), call)


class _Handle:
    def __init__(self, handle: Any, hook: str, proxy: Proxy) -> None:
        self.inner, self._hook, self._proxy = handle, hook, proxy

    def __repr__(self) -> str:
        return f"<{self._hook} {id(self):#x}>"

    def wait(self) -> object:
        return self._proxy(WAIT, {"handle": self}, self._wait_and_let_go)

    def _wait_and_let_go(self) -> object:
        handle, self.inner = self.inner, None
        return handle.wait()
