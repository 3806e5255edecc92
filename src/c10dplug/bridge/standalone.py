"""A group that needs no default group: what ``c10dplug.create_group`` makes."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from c10dplug.bridge import applying, creation, table
from c10dplug.bridge.common.leases import Lease
from c10dplug.bridge.elastic import unlisted
from c10dplug.bridge.patching import When
from c10dplug.bridge.probing import blaming_torch
from c10dplug.errors import PluginError
from c10dplug.hookspec import GroupContext
from c10dplug.loading import catalog
from c10dplug.loading.plugin import Variant
from c10dplug.runtime.lifecycle import membership


def create_group(name: str, store: Any, rank: int, size: int, timeout: Any, device: Any, options: Any) -> Any:
    timeout = dist.constants.default_pg_timeout if timeout is None else timeout
    _check(name, store, rank, size, timeout)
    device = None if device is None else torch.device(device)
    variant = catalog.load(name.lower()).variant(device and device.type)
    with Lease():
        creation.prepare(variant)
        with blaming_torch(variant.plugin.name):
            applying.check(table.PATCHES, When.FIRST_STANDALONE)
        group = _connect(variant, store, rank, size, timeout, device, options)
    unlisted.answer_for(group, variant.plugin.name)
    return group


def _connect(variant: Variant, store: Any, rank: int, size: int, timeout: Any, device: Any, options: Any) -> Any:
    from c10dplug.bridge.assembly import backend_for, enclose

    context = GroupContext(
        store=dist.PrefixStore("c10dplug-group", store),
        rank=rank,
        size=size,
        global_ranks=tuple(range(size)),
        name="",
        device=device if device and device.type != "cpu" else torch.device(variant.info.device),
        timeout=timeout,
        options=options,
    )
    inner = membership.found(variant, context, catalog.requested_observers())
    group = enclose(backend := backend_for(inner, None, store), "standalone")
    inner.shut_down_with(backend)
    unlisted.register_name(group, backend)
    return group


def _check(name: str, store: Any, rank: int, size: int, timeout: Any) -> None:
    if not isinstance(name, str) or name.lower() not in catalog.names():
        raise PluginError(f"create_group: {name!r} is no installed plugin; they are {', '.join(catalog.names())}")
    if not isinstance(store, dist.Store):
        raise TypeError(f"create_group: the store must be a torch.distributed.Store, not {store!r}")
    if type(rank) is not int or type(size) is not int or not 0 <= rank < size:
        raise ValueError(f"create_group: {rank!r} is no rank in a group of size {size!r}")
    if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
        raise ValueError(f"create_group: the timeout must be a positive timedelta, not {timeout!r}")
