"""Puts a function around every hook of a communicator, and around the waits of its handles."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from c10dplug.hookspec import FINISHED
from c10dplug.loading.plugin import Manager
from c10dplug.operations import OPERATIONS

#: Takes the hook's name, its arguments by name, and the call to make.
Around = Callable[[str, Mapping[str, Any], Callable[[], Any]], Any]

WAIT = "wait"


class _Handle:
    def __init__(self, handle: Any, hook: str, around: Around) -> None:
        self.inner, self._hook, self._around = handle, hook, around

    def __repr__(self) -> str:
        return f"<{self._hook} {id(self):#x}>"

    def wait(self) -> object:
        return self._around(WAIT, {"handle": self}, self._wait_and_let_go)

    def _wait_and_let_go(self) -> object:
        handle, self.inner = self.inner, None
        return handle.wait()


def intercept(manager: Manager, communicator: object, around: Around) -> None:
    for caller in manager.get_hookcallers(communicator) or ():
        for implementation in caller.get_hookimpls():
            function = partial(_call, around, caller.name, implementation.argnames, implementation.function)
            implementation.function = function  # type: ignore[misc]


def _call(around: Around, hook: str, names: tuple[str, ...], function: Callable[..., Any], *values: Any) -> Any:
    def call() -> Any:
        result = function(*(value.inner if isinstance(value, _Handle) else value for value in values))
        is_handle = (hook in OPERATIONS or hook == "end_coalescing") and hasattr(result, "wait")
        return _Handle(result, hook, around) if is_handle and result is not FINISHED else result

    return around(hook, dict(zip(names, values, strict=True)), call)
