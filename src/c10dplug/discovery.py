"""The entry point that `import torch` calls, and the ways around torch's. It imports nothing until needed."""

from __future__ import annotations

import atexit
import sys
from typing import TYPE_CHECKING, Any

from c10dplug.bridge import autoload
from c10dplug.bridge.autoload import parse_backend

if TYPE_CHECKING:
    from datetime import timedelta

    import torch
    import torch.distributed as dist

__all__ = ["create_group", "install", "parse_backend", "register_plugin"]


def install() -> None:
    """Let torch find plugins by name. `import torch` does this, unless ``TORCH_DEVICE_BACKEND_AUTOLOAD=0``."""
    if autoload.install():
        atexit.register(_close_groups)  # Registered this early, it runs after the program's own exit handlers.


def register_plugin(name: str, plugin: object) -> None:
    """Make a module or object with the process hooks available as the backend `name`, without packaging it."""
    from c10dplug.errors import PluginError
    from c10dplug.loading import catalog

    if name in autoload.known_to_torch() and name not in catalog.names():
        raise PluginError(f"the backend name {name!r} is taken by torch or by a backend registered with it")
    catalog.add(name, plugin)
    install()


def create_group(
    name: str,
    store: dist.Store,
    rank: int,
    size: int,
    *,
    timeout: timedelta | None = None,
    device: torch.device | str | None = None,
    options: Any = None,
) -> dist.ProcessGroup:
    """Connect `size` ranks that meet in `store` on the plugin `name`. It neither needs nor makes a default group.

    `device` is a device type, or with an index the device to bind to. `options` is what ``pg_options`` would be. Close
    the group with its ``shutdown()``.
    """
    install()
    return autoload.create_standalone_group(name, store, rank, size, timeout, device, options)


def _close_groups() -> None:
    if exiting := sys.modules.get("c10dplug.runtime.process.exiting"):
        exiting.close_all()
