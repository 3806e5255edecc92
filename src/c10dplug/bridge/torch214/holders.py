"""Give the caller a plugin's work itself on torch 2.14 and 2.15, not the *holder*, the C++ object that wraps it."""

from __future__ import annotations

from typing import Any

from c10dplug.bridge.common import registry
from c10dplug.bridge.torch214.backend import issued
from c10dplug.runtime.process.signals import held


def unwrap(stock: Any, *args: Any, **kwargs: Any) -> Any:
    return _call(stock, args, kwargs)


@held  # pybind looks for signals while it finds our method, and leaks the caller's frames if a handler raises there.
def _call(stock: Any, args: Any, kwargs: Any) -> Any:
    issued.expected = True
    try:
        holder = stock(*args, **kwargs)
        return issued.work or holder
    finally:
        issued.expected, issued.work = False, None


def unwrap_barrier(stock: Any, *args: Any, **kwargs: Any) -> Any:
    with registry.in_flight(registry.in_flight_context()):  # The backend may turn it off.
        return unwrap(stock, *args, **kwargs)
