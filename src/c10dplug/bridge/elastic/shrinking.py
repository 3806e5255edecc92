"""``dist.shrink_group`` for a plugin's group."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from c10dplug.bridge.common.access import backends_in, find_backend, named
from c10dplug.bridge.elastic import renewal
from c10dplug.bridge.elastic.group import group_around

_python: Any = dist.distributed_c10d
_WHY_CLOSED = "it was closed by shrink_group"


def shrink_group(
    stock: Any, ranks_to_exclude: list[int], group: Any = None, shrink_flags: int = 0, pg_options: Any = None
) -> Any:
    parent = dist.GroupMember.WORLD if group is None else group
    backend: Any = _backend_to_shrink(parent)
    if backend is None:
        return stock(ranks_to_exclude, group, shrink_flags, pg_options)
    if parent not in _python._world.pg_map:
        raise ValueError("shrink_group takes a group from init_process_group or new_group that is not yet destroyed")
    _python._validate_shrink_inputs(ranks_to_exclude, shrink_flags)
    facts = _python._prepare_shrink_target_group(group)
    excluded = _python._validate_and_process_excluded_ranks(ranks_to_exclude, facts)
    # Old ranks mean nothing in a new default group.
    doomed = list(_python._world.pg_names) if parent is dist.GroupMember.WORLD else [parent]
    groups = [each._group for listed in doomed for each in backends_in(listed)]
    aborts = shrink_flags & _python.SHRINK_ABORT
    for each in groups:  # All of them first, since a peer may abort any at any moment.
        each.spare_the_process() if aborts else each.finish_unless_spared(_WHY_CLOSED)
    for each in groups if aborts else ():
        each.abort()
    child = backend.shrink(excluded, _python.SHRINK_DEFAULT, pg_options)
    for each in groups:
        each.retire(_WHY_CLOSED)
    return _replace(parent, child)


def _backend_to_shrink(group: Any) -> Any:
    """Of a mixed group torch shrinks one backend, and drops the others."""
    bound, accelerator = getattr(group, "bound_device_id", None), torch.accelerator.current_accelerator()
    served = {device.type for device in getattr(group, "_device_types", ())}
    return find_backend(group, next((each for each in (bound, accelerator) if each and each.type in served), "cpu"))


def _replace(parent: Any, backend: Any) -> Any:
    world, context, is_default = _python._world, backend._group.context, parent is dist.GroupMember.WORLD
    name, pairs = world.pg_map[parent][0], world.pg_backend_config[parent].split(",")
    config = next(pair for pair in pairs if pair.startswith(f"{context.device.type}:"))
    group = named(group_around(backend), backend, "default:shrunken" if is_default else f"{parent.group_name}:shrunk")
    _python._abort_process_group(parent)  # Destroying would wait for the peers' libraries.
    if is_default:
        _python._update_default_pg(group)
        renewal.forget_meshes()
    _python._register_pg_in_world(
        group,
        backend_name=config if "," in name else name,
        store=backend._store,
        group_name=context.name,
        backend_config=config,
        rank_mapping={global_rank: rank for rank, global_rank in enumerate(context.global_ranks)},
        add_to_default_tag=True,
    )
    return group
