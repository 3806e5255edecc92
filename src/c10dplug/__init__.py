"""Write PyTorch distributed backends as Python plugins."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from c10dplug.bridge.common.access import GroupBackend, backend_of
    from c10dplug.discovery import create_group, install, register_plugin
    from c10dplug.errors import PluginError, UnsupportedError
    from c10dplug.hookspec import FINISHED, Allocator, BackendInfo, GroupContext, Handle, ReduceOp, hookimpl
    from c10dplug.signatures import SIGNATURE_BYTES, Disagreement

__all__ = [
    "FINISHED",
    "SIGNATURE_BYTES",
    "Allocator",
    "BackendInfo",
    "Disagreement",
    "GroupBackend",
    "GroupContext",
    "Handle",
    "PluginError",
    "ReduceOp",
    "UnsupportedError",
    "backend_of",
    "create_group",
    "hookimpl",
    "install",
    "register_plugin",
]

_HOMES = {
    "GroupBackend": "bridge.common.access",
    "backend_of": "bridge.common.access",
    "create_group": "discovery",
    "install": "discovery",
    "register_plugin": "discovery",
    "PluginError": "errors",
    "UnsupportedError": "errors",
    "Disagreement": "signatures",
    "SIGNATURE_BYTES": "signatures",
}

if not TYPE_CHECKING:
    # Every `import torch` imports this package, so the names load on first use.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'hookspec')}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
