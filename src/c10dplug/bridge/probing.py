"""Find out whether the installed torch has what c10dplug relies on. Importing this does not import torch."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator
from inspect import Parameter
from typing import Any

OLDEST = 2, 8
NEWEST_TESTED = 2, 16


class Mismatch(Exception):
    """torch is not as expected. The text goes on from "torch 2.13.0"."""


def find(path: str) -> Any:
    """Return the object with this dotted name, or raise AttributeError or ImportError."""
    # Without the colon, it would try to import from torch.ops, which takes `__path__` for a new namespace.
    return pkgutil.resolve_name(path.replace("torch.ops.", "torch:ops."))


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


def untested() -> str | None:
    """Say so if this torch is newer than any tested. Its names can be checked, and its behaviour cannot."""
    if release() <= NEWEST_TESTED:
        return None
    return (
        f"torch {_version()} is newer than {'.'.join(map(str, NEWEST_TESTED))}, the last that this c10dplug was tested "
        "with. Upgrade c10dplug, or check your backend on this torch with `c10dplug conform`"
    )


def signature(function: Callable[..., Any], **usual_positions: int) -> inspect.Signature:
    """Return a signature by which to find these parameters in the function's calls."""
    found = inspect.signature(function)
    if not (lacking := [name for name in usual_positions if name not in found.parameters]):
        return found
    if all(each.kind is not Parameter.VAR_POSITIONAL for each in found.parameters.values()):
        raise Mismatch(f"lacks the parameter {lacking[0]!r} of {function.__name__}")
    # Another library has wrapped the function.
    names = {position: name for name, position in usual_positions.items()}
    leading = (Parameter(names.get(at, f"_{at}"), Parameter.POSITIONAL_OR_KEYWORD) for at in range(max(names) + 1))
    rest = Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)
    return inspect.Signature([*leading, *rest])


@contextlib.contextmanager
def blaming_torch(plugin: str) -> Iterator[None]:
    """Turn a failure to import the bridge or to patch torch into a PluginError."""
    try:
        yield
    except Exception as error:
        raise refusal(plugin, explain(error)) from error


def refusal(plugin: str, problem: str) -> Exception:
    from c10dplug.errors import PluginError

    return PluginError(f"plugin {plugin!r} cannot run here: {problem}")


def explain(error: Exception) -> str:
    """Say which torch this is and what is wrong with it, unless another package is missing."""
    if isinstance(error, ModuleNotFoundError) and error.name and error.name.partition(".")[0] != "torch":
        return f"the module {error.name} is missing. Install c10dplug again, with its dependencies"
    what = error if isinstance(error, Mismatch) else f"is not as c10dplug expects ({type(error).__name__}: {error})"
    return f"torch {_version()} {what}. Upgrade c10dplug, or install a torch that it supports"


def _version() -> str:
    return str(getattr(importlib.import_module("torch"), "__version__", "(unknown)"))
