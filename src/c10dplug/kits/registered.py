"""Constructing a backend that torch knows by name, as ``init_process_group`` would."""

from __future__ import annotations

import copy
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from c10dplug.errors import PluginError
from c10dplug.hookspec import GroupContext

#: Called with torch's ``DistributedBackendOptions`` and the user's ``pg_options``.
Creator = Callable[[Any, Any], Any]


def create_backend(name: str, context: GroupContext, timeout: timedelta) -> Any:
    create = creator_of(name)
    spec: Any = c10d._DistributedBackendOptions()
    spec.store, spec.group_rank, spec.group_size, spec.timeout = context.store, context.rank, context.size, timeout
    spec.global_ranks_in_group = list(context.global_ranks)
    # A group may have two communicators, and a library may take equal names for one.
    spec.group_id = context.store.compare_set("c10dplug/id", "", f"{context.name}-{uuid.uuid4().hex}").decode()
    # Creators write to the options, and subgroups are given the same object.
    return create(spec, copy.copy(context.options) if hasattr(context.options, "__copy__") else context.options)


def creator_of(name: str) -> Creator:
    """Raise a `PluginError` if there is none."""
    getattr(dist.Backend, "_ensure_backend_registered", bool)(name)  # Loads an entry point, where torch has them.
    if name in (*_BUILT_IN, "mpi", "ucc") and not dist.is_backend_available(name):
        raise PluginError(f"this torch was built without {name}")
    if registered := dist.Backend._plugins.get(name.upper()):
        create = registered.creator_fn
        if registered.extended_api:
            return create
        return lambda spec, _: create(spec.store, spec.group_rank, spec.group_size, spec.timeout)
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    raise PluginError(f"no backend {name!r} is registered with torch: import the module that registers it")


def _with_options(class_name: str) -> Creator:
    def create(spec: Any, options: Any) -> Any:
        kind = getattr(dist.distributed_c10d, class_name)
        options = options or kind.Options()
        options._timeout, options.group_name = spec.timeout, spec.group_id
        options.global_ranks_in_group = spec.global_ranks_in_group
        return kind(spec.store, spec.group_rank, spec.group_size, options)

    return create


#: Older releases construct these in line, and have no creator for them.
_BUILT_IN: dict[str, Creator] = {
    "gloo": lambda spec, _: dist.ProcessGroupGloo(spec.store, spec.group_rank, spec.group_size, spec.timeout),
    "nccl": _with_options("ProcessGroupNCCL"),
    "xccl": _with_options("ProcessGroupXCCL"),
}
