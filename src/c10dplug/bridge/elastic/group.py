"""The ProcessGroup round a backend, from torch 2.14, where c10dplug has to make it."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch.distributed as dist

from c10dplug.bridge import version
from c10dplug.bridge.dynamo import hide, hide_methods
from c10dplug.bridge.patching import adopt
from c10dplug.bridge.torch214 import patches
from c10dplug.bridge.torch214.backend import PluginBackend, issued

_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM


def group_around(backend: PluginBackend) -> Any:
    """Return a ProcessGroup with this backend alone."""
    context, is_elastic = backend._group.context, backend.supports_reconfigure
    group = adopt(
        ElasticGroup(backend) if is_elastic else dist.ProcessGroup(backend._store, context.rank, context.size)
    )
    if context.device.index is not None:
        group.bound_device_id = context.device
    group._register_backend(context.device, _CUSTOM, backend)
    group._set_default_backend(_CUSTOM)
    return group


@hide_methods
class ElasticGroup(dist.ProcessGroup):
    """For ``enable_reconfigure=True``. torch's own reads its rank and size from C++, where Python cannot change them.

    It overrides no collective, so calls still pass through the dispatcher to the backend.
    """

    def __init__(self, backend: PluginBackend) -> None:
        super().__init__(backend._store, backend.rank(), backend.size())
        self._backend = backend

    def getRank(self) -> int:
        return self._backend._group.context.rank

    def getSize(self) -> int:
        return self._backend._group.context.size


def _unpatched_for_cpp(name: str) -> property:
    """Unlike a plain group's, this one's C++ half looks for overrides, and would call our method back."""

    def get(self: ElasticGroup) -> Any:
        if issued.expected:
            return MethodType(getattr(dist.ProcessGroup, name), self)
        return getattr(super(ElasticGroup, self), name)

    return property(hide(get))


if not version.HOLDER_FORWARDS_ALL:
    for _name in *patches.RETURN_A_WORK, "barrier":
        setattr(ElasticGroup, _name, _unpatched_for_cpp(_name))
