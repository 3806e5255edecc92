"""Have torch's functions take a group that is in none of its tables, as one of ``c10dplug.create_group`` is."""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge import applying
from c10dplug.bridge.common.leases import Lease
from c10dplug.bridge.elastic.patches import PATCHES
from c10dplug.bridge.patching import When, is_ours
from c10dplug.bridge.probing import blaming_torch

_python: Any = dist.distributed_c10d
_groups = weakref.WeakSet[Any]()
_plugins = weakref.WeakKeyDictionary[Any, str]()  # Of those groups, and of groups that pass their calls to one.


def answer_for(group: Any, plugin: str) -> None:
    """It lasts until the group is dropped, since a closed one needs it for its errors."""
    Lease(When.FIRST_STANDALONE).at_most_as_long_as(group)
    _plugins[group] = plugin
    with blaming_torch(plugin):
        applying.apply(PATCHES, When.FIRST_STANDALONE)


def register_name(group: Any, backend: Any) -> None:
    """Functional collectives find a group by its name."""
    try:
        c10d._register_process_group(group.group_name, group)
    except RuntimeError:  # Another member is a thread of this process.
        group._set_group_name(f"{group.group_name}-{group.rank()}")
        c10d._register_process_group(group.group_name, group)
    _groups.add(group)
    weakref.finalize(backend, c10d._unregister_process_group, group.group_name).atexit = False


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
