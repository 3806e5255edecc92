"""Put a group of the runtime into this release's bridge, and that into a ProcessGroup."""

from __future__ import annotations

from typing import Any

from c10dplug.bridge import version
from c10dplug.bridge.common.access import named
from c10dplug.bridge.common.exports import with_exports
from c10dplug.loading.plugin import Variant
from c10dplug.runtime.group import Group

if version.HAS_PYTHON_BACKEND:
    from c10dplug.bridge.elastic.backend import ElasticBackend as Bridge
    from c10dplug.bridge.elastic.group import group_around
else:
    from c10dplug.bridge.torch213.process_group import PluginProcessGroup as Bridge


def backend_class(variant: Variant) -> Any:
    return with_exports(Bridge, variant)


def backend_for(group: Group, stands_in_for: str | None, store: Any) -> Any:
    return backend_class(group.variant)(group, stands_in_for, store)


def enclose(backend: Any, description: str) -> Any:
    """Return a ProcessGroup with this backend alone. It is in none of torch's tables."""
    return named(group_around(backend) if version.HAS_PYTHON_BACKEND else backend, backend, description)
