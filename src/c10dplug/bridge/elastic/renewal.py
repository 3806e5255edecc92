"""What torch remembers of the default group's members, which goes stale when they change."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge import probing
from c10dplug.bridge.common.access import backends_in
from c10dplug.symmetric import matmuls

_python: Any = dist.distributed_c10d
# A new mesh equals an old one of the same shape, so these would answer with this process's old coordinates.
_DTENSOR = "torch.distributed.tensor"
_CACHES = (
    # Not through the module `debug`: importing that collides with the imports of NCCL's watchdog after an error.
    f"{_DTENSOR}.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear",
    "torch._C._clear_DTensor_sharding_propagator_cache",
    f"{_DTENSOR}._redistribute.clear_redistribute_planner_cache",
    f"{_DTENSOR}._redistribute._gen_transform_infos.cache_clear",
)


def after_reconfigure(store: Any, size: int, groups_named: int) -> None:
    world = _python._world
    for subgroup in _retire_subgroups():
        _forget_unless_kept(subgroup)
    matmuls.forget_closed_workspaces()
    # new_group meets in this store, under a name from this count.
    world.pg_map[world.default_pg] = world.pg_map[world.default_pg][0], store
    world.group_count = groups_named
    world.pg_group_ranks[world.default_pg] = {rank: rank for rank in range(size)}
    forget_meshes()


def _retire_subgroups() -> list[weakref.ref[Any]]:
    """Close the plugins' subgroups, and return those that have no other backend."""
    world, closed = _python._world, []
    for group in [each for each in world.pg_names if each is not world.default_pg]:
        for backend in (backends := backends_in(group)):
            backend._group.retire("its ranks are those from before a reconfigure")
        if backends and len(backends) == len(group._device_types):
            closed.append(weakref.ref(group))
    return closed


def _forget_unless_kept(subgroup: weakref.ref[Any]) -> None:
    """Take a group out of torch's tables. One that outlives this is the program's to destroy, and is put back."""
    world, name = _python._world, _python._world.pg_names[subgroup()]
    tables = world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config, world.pg_to_tag
    entries = [(table, table.pop(subgroup())) for table in tables if subgroup() in table]
    tags = [tag for tag, groups in world.tags_to_pg.items() if subgroup() in groups]
    for tag in tags:
        world.tags_to_pg[tag].remove(subgroup())
    if (group := subgroup()) is None:
        c10d._unregister_process_group(name)
        for tag in tags:
            if not world.tags_to_pg[tag]:
                del world.tags_to_pg[tag]
        return
    for table, entry in entries:
        table[group] = entry
    for tag in tags:
        world.tags_to_pg[tag].append(group)


def forget_meshes() -> None:
    if _DTENSOR in sys.modules:
        for path in filter(probing.exists, _CACHES):
            probing.find(path)()
