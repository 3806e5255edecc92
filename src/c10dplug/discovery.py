"""The entry point that `import torch` calls, and plugins that are not packaged. It imports nothing until needed."""

from __future__ import annotations

import atexit
import sys

from c10dplug.bridge import autoload
from c10dplug.bridge.autoload import parse_backend

__all__ = ["install", "parse_backend", "register_plugin"]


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


def _close_groups() -> None:
    if watchdog := sys.modules.get("c10dplug.runtime.watchdog"):
        watchdog.close_all()
