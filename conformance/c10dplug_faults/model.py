"""What a fault is, and the tool with which most are made."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_MODULES = (
    *("data", "arguments", "works", "registry", "messages", "lifecycle", "streams", "cuda", "tools"),
    *("limits", "process", "numerics", "combinations", "elastic", "symmetric", "safety", "repeats", "groups"),
    "reported",
)
_faults: dict[str, Fault] = {}


@dataclass(frozen=True)
class Fault:
    name: str
    description: str
    inject: Callable[[], None]
    #: The cases, or whole clauses, that are meant to catch it. Each has to.
    caught_by: tuple[str, ...]
    backend: str
    #: The torch releases on which it can be made, from the first to before the second.
    releases: tuple[tuple[int, int], tuple[int, int]]
    #: Whether repeated calls still go by their plans, which take them past most of the runtime.
    keeps_plans: bool


def fault(
    *caught_by: str,
    backend: str = "plug-gloo",
    since: tuple[int, int] = (2, 8),
    before: tuple[int, int] = (99, 0),
    keeps_plans: bool = False,
) -> Callable[[Callable[[], None]], Fault]:
    def define(inject: Callable[[], None]) -> Fault:
        name, description = inject.__name__, inject.__doc__ or ""
        _faults[name] = Fault(name, description, inject, caught_by, backend, (since, before), keeps_plans)
        return _faults[name]

    return define


def all_faults() -> dict[str, Fault]:
    for module in _MODULES:
        importlib.import_module(f"{__package__}.{module}")
    return _faults


def around(owner: Any, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Replace functions of a class or module by one that gets the original as its first argument."""

    def replace(faulty: Callable[..., Any]) -> Callable[..., Any]:
        for name in names:
            good = getattr(owner, name)
            setattr(owner, name, functools.wraps(good)(lambda *args, _good=good, **more: faulty(_good, *args, **more)))
        return faulty

    return replace


def disable(owner: Any, *names: str, result: object = None) -> None:
    around(owner, *names)(lambda *_, **__: result)
