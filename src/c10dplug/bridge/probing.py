"""Find out whether the installed torch has what c10dplug relies on. Importing this does not import torch."""

from __future__ import annotations

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

OLDEST = 2, 8


class Mismatch(Exception):
    """torch is not as expected. The text goes on from "torch 2.13.0"."""


def find(path: str) -> Any:
    """Return the object with this dotted name, or raise AttributeError or ImportError."""
    first, *rest = path.split(".")
    found = importlib.import_module(first)
    for name in rest:
        if isinstance(found, ModuleType) and not hasattr(found, name):
            found = importlib.import_module(f"{found.__name__}.{name}")
        else:
            found = getattr(found, name)
    return found


def exists(path: str) -> bool:
    try:
        find(path)
    except Exception:  # A module of torch that has failed to import fails differently the second time.
        return False
    return True


def missing(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if not exists(path)]


def release() -> tuple[int, int]:
    match = re.match(r"(\d+)\.(\d+)", _version())
    if match is None or (found := (int(match[1]), int(match[2]))) < OLDEST:
        raise Mismatch("has no version number from {}.{} on, by which to choose a bridge".format(*OLDEST))
    return found


class Argument:
    """One argument of a function, in the `args` and `kwargs` of its calls."""

    def __init__(self, function: Callable[..., Any], name: str, usual_position: int) -> None:
        parameters = inspect.signature(function).parameters
        self._name = name
        if name in parameters:
            by_keyword = parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
            self._position = sys.maxsize if by_keyword else list(parameters).index(name)
        elif any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
            self._position = usual_position  # Another library has wrapped the function.
        else:
            raise Mismatch(f"lacks the parameter {name!r} of {function.__name__}")

    def read(self, args: Any, kwargs: Any) -> Any:
        """Return None if it was left out."""
        return args[self._position] if len(args) > self._position else kwargs.get(self._name)

    def replaced(self, args: Any, kwargs: Any, value: object) -> tuple[Any, Any]:
        if len(args) > self._position:
            return (*args[: self._position], value, *args[self._position + 1 :]), kwargs
        return args, kwargs | {self._name: value}


def explain(error: Exception) -> str:
    """Say which torch this is, and what is wrong with it."""
    what = error if isinstance(error, Mismatch) else f"is not as c10dplug expects ({type(error).__name__}: {error})"
    return f"torch {_version()} {what}. Upgrade c10dplug, or install a torch that it supports"


def _version() -> str:
    return str(getattr(importlib.import_module("torch"), "__version__", "(unknown)"))
