"""A group that needs no default group: what ``c10dplug.create_group`` makes."""

from __future__ import annotations

import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge import creation, patches
from c10dplug.bridge.autoload import blaming_torch
from c10dplug.bridge.common.leases import Lease
from c10dplug.bridge.patching import When, is_ours
from c10dplug.errors import PluginError
from c10dplug.hookspec import GroupContext
from c10dplug.loading import catalog
from c10dplug.loading.plugin import Variant
from c10dplug.runtime.lifecycle import membership

_python: Any = dist.distributed_c10d
_groups = weakref.WeakSet[Any]()
_plugins = weakref.WeakKeyDictionary[Any, str]()  # Of those groups, and of groups that pass their calls to one.


def create_group(name: str, store: Any, rank: int, size: int, timeout: Any, device: Any, options: Any) -> Any:
    timeout = dist.constants.default_pg_timeout if timeout is None else timeout
    _check(name, store, rank, size, timeout)
    device = None if device is None else torch.device(device)
    variant = catalog.load(name.lower()).variant(device and device.type)
    with Lease():
        creation.prepare(variant)
        with blaming_torch(variant.plugin.name):
            patches.check(When.FIRST_STANDALONE)
        group = _connect(variant, store, rank, size, timeout, device, options)
    answer_for(group, variant.plugin.name)
    return group


def answer_for(group: Any, plugin: str) -> None:
    """Have torch's functions take a group that is in none of its tables. A closed one needs that for its errors."""
    Lease(When.FIRST_STANDALONE).at_most_as_long_as(group)
    _plugins[group] = plugin
    with blaming_torch(plugin):
        patches.apply(When.FIRST_STANDALONE)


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
    weakref.finalize(backend, c10d._unregister_process_group, _register(group)).atexit = False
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


def _register(group: Any) -> str:
    """Functional collectives find a group by its name."""
    try:
        c10d._register_process_group(group.group_name, group)
    except RuntimeError:  # Another member is a thread of this process.
        group._set_group_name(f"{group.group_name}-{group.rank()}")
        c10d._register_process_group(group.group_name, group)
    _groups.add(group)
    return group.group_name


def _is_unlisted(group: Any) -> bool:
    return is_ours(group) and group in _plugins and group not in _python._world.pg_map


def get_global_rank(stock: Any, group: Any, group_rank: int) -> int:
    return group_rank if _is_unlisted(group) else stock(group, group_rank)


def get_backend(stock: Any, group: Any = None) -> Any:
    return _plugins[group] if _is_unlisted(group) else stock(group)


def describe_call(stock: Any, func_name: str, /, *args: Any, **kwargs: Any) -> Any:
    if _is_unlisted(group := kwargs.get("group") or kwargs.get("process_group")):
        return {"func_name": func_name, "backend": _plugins[group]}
    return stock(func_name, *args, **kwargs)


def unregister_all(stock: Any) -> None:
    stock()
    for group in list(_groups):
        c10d._register_process_group(group.group_name, group)
