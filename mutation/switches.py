"""Once this is imported, the modules to be mutated are loaded with their switches. It runs in the ranks."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from mutation.sites import SWITCH, with_switches

#: Holds a change's name, then ``CONFINED`` and a scope. Without it the ranks note which changes they come past.
VARIABLE = "MUTANT"
CONFINED = " @ "
EVERYWHERE = "everywhere"
_MODULES = (
    *("c10dplug_gloo.communicator", "c10dplug.derive.collectives", "c10dplug.derive.over_p2p"),
    *("c10dplug.derive.arithmetic", "c10dplug.runtime.plan.staging", "mutation.raw_backend"),
)
_SIZES = {"to 64 B": 64, "to 4 KiB": 4 << 10, "to 256 KiB": 256 << 10, "to 2 MiB": 2 << 20, "above 2 MiB": 1 << 62}

_reached: set[tuple[str, tuple[str, ...]]] = set()
#: The raw backend puts the scopes of the call that a thread is serving here.
serving = threading.local()


def _scopes_of(op: str, tensors: Sequence[Any], form: str) -> tuple[str, ...]:
    nbytes = tensors[0].numel() * tensors[0].element_size() if tensors else 0
    return (
        EVERYWHERE,
        f"op {op}",
        f"size {next(name for name, most in _SIZES.items() if nbytes <= most)}",
        f"form {form}",
    )


def scoped(method: Callable[..., Any]) -> Callable[..., Any]:
    """For the raw backend's methods. Its last argument, if that has ``asyncOp``, says in which form."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **more: Any) -> Any:
        flat = [*args]
        while flat and isinstance(flat[0], list):
            flat[:1] = flat[0]
        options = more.get("opts", args[-1] if args else None)
        form = "asynchronous" if getattr(options, "asyncOp", True) else "blocking"
        tensors = [each for each in flat[:1] if hasattr(each, "numel")]
        serving.scopes = _scopes_of(method.__name__, tensors, "coalesced" if "coalesced" in method.__name__ else form)
        return method(self, *args, **more)

    return call


def _scopes() -> tuple[str, ...]:
    module = sys.modules.get("c10dplug.runtime.operation")
    if operation := module and module.current.operation:
        form = "coalesced" if operation.coalesced else "asynchronous" if operation.is_async else "blocking"
        return _scopes_of(operation.name, operation.inputs or operation.outputs, form)
    return getattr(serving, "scopes", (EVERYWHERE,))


def _is_mutated(change: str) -> bool:
    if (mutant := os.environ.get(VARIABLE)) is None:
        _reached.add((change, _scopes()))
        return False
    return mutant.startswith(change + CONFINED) and mutant.rpartition(CONFINED)[2] in _scopes()


def take_reached(rank: object) -> list[str]:
    """The mutants that would have changed something since the last call."""
    reached = _reached.copy()
    _reached.clear()
    return list({change + CONFINED + scope for change, scopes in reached for scope in scopes})


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)[SWITCH] = _is_mutated
        tree = with_switches(Path(self.path).read_text(encoding="utf-8"), self.name)
        exec(compile(tree, self.path, "exec"), vars(module))


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in _MODULES and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _Loader(name, spec.origin)
            return spec
        return None


sys.meta_path.insert(0, _Finder)
