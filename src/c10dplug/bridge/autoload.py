"""Make torch find plugins by name. This runs in every `import torch`, which it must neither break nor slow."""

from __future__ import annotations

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from c10dplug.bridge import applying, probing
from c10dplug.bridge.patches import GROUP_HELPER, PATCHES, REPLACE
from c10dplug.bridge.patching import When

Requested = Sequence[tuple[str | None, str]]


class _State:
    installed = False
    #: torch's own backends, and those registered with it before c10dplug was loaded.
    builtin: frozenset[str] = frozenset()
    #: Why no plugin can run, if that showed at import.
    problem = ""
    has_named_a_plugin = False
    #: Of the function that makes groups.
    signature: inspect.Signature


_state = _State()


def install() -> bool:
    """Patch torch, or warn that this torch cannot be. Return whether this call made plugins available."""
    import torch.distributed as dist

    if _state.installed or not dist.is_available():
        return False
    _state.installed = True
    try:
        _state.builtin = known_to_torch()
        applying.check(PATCHES, When.IMPORT)
        _state.signature = probing.signature(probing.find(GROUP_HELPER), backend=3, device_id=9)
        applying.apply(PATCHES, When.IMPORT)
    except Exception as error:
        _state.problem = probing.explain(error)
        _warn(f"c10dplug's backends are unavailable: {_state.problem}")
    else:
        with contextlib.suppress(Exception):
            applying.apply(PATCHES, When.IMPORT_IF_ABLE)
    return not _state.problem


def known_to_torch() -> frozenset[str]:
    """Name the backends that torch has, or has had registered."""
    import torch.distributed as dist

    constants = (value for name, value in vars(dist.Backend).items() if name.isupper() and isinstance(value, str))
    return frozenset(getattr(dist.Backend, "backend_list", constants))


def parse_backend(backend: str) -> list[tuple[str | None, str]]:
    """Split torch's backend string into (device type, name) pairs."""
    pairs = (part.rpartition(":") for part in backend.lower().split(","))
    return [(device or None, name) for device, _, name in pairs]


def create_group(stock: Any, *args: Any, **kwargs: Any) -> Any:
    call = _state.signature.bind_partial(*args, **kwargs)
    backend, bound = call.arguments.get("backend"), call.arguments.get("device_id")
    requested = _requested(backend)
    if backend and (text := os.environ.get(REPLACE, "").strip()):
        from c10dplug.bridge import substitution

        plugins = substitution.parse(text, _state.builtin)
        meant = substitution.defaults() if backend == "undefined" else requested
        if stock_names := {plugins[name]: name for _, name in meant if name in plugins}:
            requested = substitution.substitute(meant, plugins)
            call.arguments["backend"] = substitution.spell(requested)
            with substitution.advising(text):
                result = _create_with_plugins(requested, stock_names, bound, lambda: stock(*call.args, **call.kwargs))
            substitution.keep_name(result[0], backend, stock_names)
            return result
    if not _plugins_among(requested):
        return stock(*args, **kwargs)
    return _create_with_plugins(requested, {}, bound, lambda: stock(*args, **kwargs))


def _create_with_plugins(
    requested: Requested, stock_names: dict[str, str], bound: Any, create: Callable[[], Any]
) -> Any:
    from c10dplug.loading import catalog

    ours = _plugins_among(requested)
    _check_host(ours[0][1])  # Before the plugin is loaded, which would fail less clearly.
    with probing.blaming_torch(ours[0][1]):
        from c10dplug.bridge import creation

    variants = [catalog.load(name).variant(device) for device, name in ours]
    observers = catalog.requested_observers()
    others = [name for device, name in requested if (device, name) not in ours]
    return creation.create_group(variants, others, stock_names, observers, bound, create)


def create_standalone_group(name: str, *arguments: Any) -> Any:
    if _state.problem:
        raise probing.refusal(name, _state.problem)
    _check_host(name)
    with probing.blaming_torch(name):
        from c10dplug.bridge import standalone

    return standalone.create_group(name, *arguments)


def _check_host(plugin: str) -> None:
    if os.name != "posix":  # The guard against signals and the ways to end a process call its C library.
        raise probing.refusal(plugin, "c10dplug needs a POSIX system, such as Linux. On Windows, use WSL")
    with probing.blaming_torch(plugin):
        from c10dplug.bridge import table

        table.check_for_groups()
    if not _state.has_named_a_plugin and (text := probing.untested()):
        _warn(text)
    _state.has_named_a_plugin = True


def empty_strided_p2p(stock: Any, size: Any, stride: Any, dtype: Any, device: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    if torch._C._distributed_c10d._SymmetricMemory.get_backend(torch.device(device)) is not None:
        return stock(size, stride, dtype, device, *args, **kwargs)
    from c10dplug.bridge.symmetric import api

    return api.empty_strided_p2p(stock, size, stride, dtype, device, *args, **kwargs)


def _requested(backend: object) -> Requested:
    if not backend:
        return []
    if backend != "undefined":
        return parse_backend(str(backend))
    import torch

    accelerator = torch.accelerator.current_accelerator()
    device = "cpu" if accelerator is None else accelerator.type
    defaults = torch.distributed.Backend.default_device_backend_map
    if defaults.get(device, "fake") == "fake":  # torch's own defaults stay as they are.
        from c10dplug.loading import catalog

        if (name := catalog.default_for(device)) is not None:
            defaults[device] = name
    return [(device, defaults.get(device, "undefined"))]


def _plugins_among(requested: Requested) -> Requested:
    if not (foreign := [(device, name) for device, name in requested if name not in _state.builtin]):
        return []
    from c10dplug.loading import catalog

    return [(device, name) for device, name in foreign if name in catalog.names()]


def _warn(text: str) -> None:
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:  # Warnings are errors here, and this one must end no import and no job.
        warnings.showwarning(warning, RuntimeWarning, __file__, 0)
