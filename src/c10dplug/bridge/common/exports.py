"""A vendor's extra methods, such as NCCL's register_mem_pool, offered where users of torch look for them."""

from __future__ import annotations

import functools

from c10dplug.errors import PluginError
from c10dplug.loading.plugin import Variant

_LEFT_TO_PLUGINS = frozenset({"suspend", "resume", "memory_stats"})  # The framework's only say that they are missing.


def with_exports(bridge: type, variant: Variant) -> type:
    exports = tuple(variant.info.exports)
    if taken := [name for name in exports if hasattr(bridge, name) and name not in _LEFT_TO_PLUGINS]:
        raise PluginError(
            f"{variant.plugin.label}: exports lists {', '.join(map(repr, taken))}, which a process group's backend "
            "has already. Give the export another name"
        )
    return _subclass(bridge, exports) if exports else bridge


@functools.cache
def _subclass(bridge: type, exports: tuple[str, ...]) -> type:
    return type(bridge)(bridge.__name__, (bridge,), {name: _export(name) for name in exports})


def _export(name: str) -> property:
    """A property, because dynamo refuses a group that has a ``__getattr__``."""
    return property(lambda self: getattr(self._group.communicator, name))
