"""Give the caller a plugin's work itself on torch 2.14 and 2.15, not the *holder*, the C++ object that wraps it."""

from __future__ import annotations

from typing import Any

from torch._C import _distributed_c10d as c10d

from c10dplug.bridge.backend import issued
from c10dplug.runtime.signals import held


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
    in_flight = c10d._allow_inflight_collective_as_graph_input()
    try:
        return unwrap(stock, *args, **kwargs)
    finally:
        c10d._set_allow_inflight_collective_as_graph_input(in_flight)  # The backend may have turned it off.
