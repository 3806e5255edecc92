"""The collective methods of a plugin's ProcessGroup on torch 2.14 and 2.15.

The caller gets the plugin's work itself, not the *holder*, the C++ object that wraps it. And a call that has a plan
skips the dispatcher, which costs as much as all the rest.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from c10dplug.bridge.common import registry
from c10dplug.bridge.common.repeats import MISS, repeating
from c10dplug.bridge.patching import is_ours
from c10dplug.bridge.torch214.backend import PluginBackend, issued
from c10dplug.runtime.process.signals import held

#: By the id of a group: its backend, or None if every call has to go through C++.
_backends: dict[int, PluginBackend | None] = {}


def unwrapping(stock: Any) -> Callable[..., Any]:
    repeat = repeating(stock.__name__)

    def method(group: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            backend = _backends[id(group)]
        except KeyError:
            backend = _note(group, _only_backend(group))
        if repeat and backend is not None and (work := repeat(backend._group, args, kwargs)) is not MISS:
            return work
        return _through_cpp(stock, group, args, kwargs)

    return method


@held  # pybind looks for signals while it finds our method, and leaks the caller's frames if a handler raises there.
def _through_cpp(stock: Any, group: Any, args: Any, kwargs: Any) -> Any:
    issued.expected, in_flight = True, registry.in_flight_context()
    try:
        holder = stock(group, *args, **kwargs)
        return issued.work or holder
    finally:
        issued.expected, issued.work = False, None
        if in_flight:  # For a barrier the backend turns it off.
            registry.set_in_flight_context(True)


def add_hook(stock: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    if is_ours(group):
        _note(group, None)
    return stock(group, *args, **kwargs)


def _only_backend(group: Any) -> PluginBackend | None:
    """Not one that TORCH_DISTRIBUTED_DEBUG has wrapped. A plan fits only tensors of its backend's device."""
    backends = [group._get_backend(device) for device in group._device_types]
    return backends[0] if len(backends) == 1 and isinstance(backends[0], PluginBackend) else None


def _note(group: Any, backend: PluginBackend | None) -> PluginBackend | None:
    if id(group) not in _backends:
        weakref.finalize(group, _backends.pop, id(group)).atexit = False
    _backends[id(group)] = backend
    return backend
