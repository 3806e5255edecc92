"""Make `init_process_group` find plugins. This runs in every `import torch`, so it imports nothing until needed."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from typing import Any


def install() -> None:
    """Let torch find plugins by name. `import torch` does this, unless ``TORCH_DEVICE_BACKEND_AUTOLOAD=0``."""
    import torch.distributed as dist

    if not dist.is_available():
        return
    c10d: Any = dist.distributed_c10d
    stock = c10d._new_process_group_helper
    if getattr(stock, "finds_plugins", False):
        return
    builtin = frozenset(dist.Backend.backend_list)

    @functools.wraps(stock)
    def create_group(*args: Any, **kwargs: Any) -> Any:
        requested = _requested(str(args[3] if len(args) > 3 else kwargs["backend"]))
        if all(name in builtin for _, name in requested):
            return stock(*args, **kwargs)
        return _create_group(requested, builtin, stock, args, kwargs)

    create_group.finds_plugins = True  # type: ignore[attr-defined]
    c10d._new_process_group_helper = create_group
    atexit.register(_close_groups)  # Registered this early, it runs after the program's own exit handlers.


def register_plugin(name: str, plugin: object) -> None:
    """Make a module or object with the process hooks available as the backend `name`, without packaging it."""
    import torch.distributed as dist

    from c10dplug.errors import PluginError
    from c10dplug.loading import catalog

    if name in dist.Backend.backend_list and name not in catalog.names():
        raise PluginError(f"the backend name {name!r} is taken by torch or by a backend registered with it")
    catalog.add(name, plugin)
    install()


def parse_backend(backend: str) -> list[tuple[str | None, str]]:
    """Split torch's backend string into (device type, name) pairs."""
    pairs = (part.rpartition(":") for part in backend.lower().split(","))
    return [(device or None, name) for device, _, name in pairs]


def _requested(backend: str) -> list[tuple[str | None, str]]:
    if backend != "undefined":
        return parse_backend(backend)
    import torch

    device = torch._C._get_accelerator().type
    defaults = torch.distributed.Backend.default_device_backend_map
    if defaults.get(device, "fake") == "fake":  # torch's own defaults stay as they are.
        from c10dplug.loading import catalog

        if (name := catalog.default_for(device)) is not None:
            defaults[device] = name
    return [(device, defaults.get(device, backend))]


def _create_group(
    requested: list[tuple[str | None, str]], builtin: frozenset[str], stock: Any, args: Any, kwargs: Any
) -> Any:
    from c10dplug.loading import catalog

    ours = [(device, name) for device, name in requested if name not in builtin and name in catalog.names()]
    if not ours:
        return stock(*args, **kwargs)

    from c10dplug.bridge.creation import create_group

    variants = [catalog.load(name).variant(device) for device, name in ours]
    watchers = filter(None, os.environ.get("C10DPLUG_OBSERVERS", "").lower().replace(" ", "").split(","))
    observers = {name: catalog.load_observer(name) for name in watchers}
    others = [name for device, name in requested if (device, name) not in ours]
    return create_group(variants, others, observers, stock, args, kwargs)


def _close_groups() -> None:
    if watchdog := sys.modules.get("c10dplug.runtime.watchdog"):
        watchdog.close_all()
