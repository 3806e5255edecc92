"""What torch remembers of the default group's members, which goes stale when they change."""

from __future__ import annotations

import sys
from typing import Any

import torch.distributed as dist

from c10dplug.bridge import probing
from c10dplug.bridge.access import backends_in

_python: Any = dist.distributed_c10d
# A new mesh equals an old one of the same shape, so these would answer with this process's old coordinates.
_DTENSOR = "torch.distributed.tensor"
_CACHES = (
    f"{_DTENSOR}.debug._clear_sharding_prop_cache",
    f"{_DTENSOR}._redistribute.clear_redistribute_planner_cache",
    f"{_DTENSOR}._redistribute._gen_transform_infos.cache_clear",
)


def after_reconfigure(store: Any, size: int, groups_named: int) -> None:
    """Old subgroups stay in torch's tables, so that the program can still destroy them."""
    world = _python._world
    for group in [each for each in world.pg_names if each is not world.default_pg]:
        for backend in backends_in(group):
            backend._group.closing.retire("its ranks are those from before a reconfigure")
    # new_group meets in this store, under a name from this count.
    world.pg_map[world.default_pg] = world.pg_map[world.default_pg][0], store
    world.group_count = groups_named
    world.pg_group_ranks[world.default_pg] = {rank: rank for rank in range(size)}
    forget_meshes()


def forget_meshes() -> None:
    if _DTENSOR in sys.modules:
        for path in filter(probing.exists, _CACHES):
            probing.find(path)()
