"""Put a group of the runtime into this release's bridge, and that into a ProcessGroup."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from c10dplug.bridge import version
from c10dplug.bridge.common.exports import with_exports
from c10dplug.bridge.patching import adopt
from c10dplug.loading.plugin import Variant
from c10dplug.runtime.group import Group

if version.HAS_PYTHON_BACKEND:
    from c10dplug.bridge.elastic.backend import ElasticBackend as Bridge
    from c10dplug.bridge.elastic.group import ElasticGroup
else:
    from c10dplug.bridge.torch213.process_group import PluginProcessGroup as Bridge

_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM


def backend_class(variant: Variant) -> Any:
    return with_exports(Bridge, variant)


def backend_for(group: Group, stands_in_for: str | None, store: Any) -> Any:
    return backend_class(group.variant)(group, stands_in_for, store)


def enclose(backend: Any, description: str) -> Any:
    """Return a ProcessGroup with this backend alone. It is in none of torch's tables."""
    context = backend._group.context
    if not version.HAS_PYTHON_BACKEND:
        group = backend
    else:
        is_elastic = backend.supports_reconfigure
        group = ElasticGroup(backend) if is_elastic else dist.ProcessGroup(backend._store, context.rank, context.size)
        adopt(group)
        if context.device.index is not None:
            group.bound_device_id = context.device
        group._register_backend(context.device, _CUSTOM, backend)
        group._set_default_backend(_CUSTOM)
    group._set_group_name(context.name)
    group._set_group_desc(description)
    backend._group.describe(description)
    return group
