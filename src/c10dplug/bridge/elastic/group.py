"""The ProcessGroup of ``enable_reconfigure=True``, from torch 2.14.

torch's own reads its rank and size from the C++ half of its backend, where Python cannot change them.
"""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch.distributed as dist

from c10dplug.bridge import patches, version
from c10dplug.bridge.dynamo import hide, hide_methods
from c10dplug.bridge.torch214.backend import PluginBackend, issued


@hide_methods
class ElasticGroup(dist.ProcessGroup):
    """It overrides no collective, so calls still pass through the dispatcher to the backend."""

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
