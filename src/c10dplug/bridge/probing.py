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
    except (AttributeError, ImportError):
        return False
    return True


def missing(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if not exists(path)]


def release() -> tuple[int, int]:
    match = re.match(r"(\d+)\.(\d+)", _version())
    if match is None or (found := (int(match[1]), int(match[2]))) < OLDEST:
        raise Mismatch("has no version number from {}.{} on, by which to choose a bridge".format(*OLDEST))
    return found


def argument_reader(function: Callable[..., Any], name: str, usual_position: int) -> Callable[[Any, Any], Any]:
    """Return what picks one argument from the `args` and `kwargs` of a call, or None if it was left out."""
    parameters = inspect.signature(function).parameters
    if name in parameters:
        by_keyword = parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
        position = sys.maxsize if by_keyword else list(parameters).index(name)
    elif any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
        position = usual_position  # Another library has wrapped the function.
    else:
        raise Mismatch(f"lacks the parameter {name!r} of {function.__name__}")
    return lambda args, kwargs: args[position] if len(args) > position else kwargs.get(name)


def explain(error: Exception) -> str:
    """Say which torch this is, and what is wrong with it."""
    what = error if isinstance(error, Mismatch) else f"is not as c10dplug expects ({type(error).__name__}: {error})"
    return f"torch {_version()} {what}. Upgrade c10dplug, or install a torch that it supports"


def _version() -> str:
    return str(getattr(importlib.import_module("torch"), "__version__", "(unknown)"))
