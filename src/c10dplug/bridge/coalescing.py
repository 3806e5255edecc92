"""Replacements that keep a batch to the thread that opened it, and leave none open."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch.distributed as dist

from c10dplug.bridge.access import find_backend
from c10dplug.runtime.signals import flow, held

_python: Any = dist.distributed_c10d
_lock = threading.RLock()


def batch_isend_irecv(stock: Any, p2p_op_list: Any) -> Any:
    _python._check_p2p_op_list(p2p_op_list)
    backend = find_backend(p2p_op_list[0].group or dist.GroupMember.WORLD, p2p_op_list[0].tensor.device)
    if backend is None:
        return stock(p2p_op_list)

    def issue_members() -> None:
        for member in p2p_op_list:
            peer = {"group_dst" if member.op is dist.isend else "group_src": member.group_peer}
            member.op(member.tensor, group=member.group, tag=member.tag, **peer)

    return [backend._as_one_batch(issue_members)]


@contextlib.contextmanager
def coalescing_manager(stock: Any, group: Any = None, *args: Any, **kwargs: Any) -> Iterator[Any]:
    resolved = group or dist.GroupMember.WORLD
    backend = find_backend(resolved)
    if backend is None or not _open_block(key := (resolved, flow())):
        with stock(group, *args, **kwargs) as manager:
            yield manager
        return
    try:
        with stock(group, *args, **kwargs) as manager:
            yield manager
    except BaseException:
        backend._discard_batch(key[1])
        raise
    finally:
        _close_block(key)


class _Captured(MutableMapping[Any, Any]):
    """Stands in for torch's table of captured collectives while a plugin's group has a block open.

    torch has one entry for each group, so it would capture the blocking calls of every thread, which then return unrun.
    """

    def __init__(self, stock: dict[Any, Any]) -> None:
        self.stock = stock
        self.blocks: dict[tuple[Any, object], dict[Any, Any]] = {}

    def _table(self, group: Any) -> dict[Any, Any]:
        return self.blocks.get((group, flow()), self.stock)

    def __getitem__(self, group: Any) -> Any:
        return self._table(group)[group]

    def __setitem__(self, group: Any, calls: Any) -> None:
        self._table(group)[group] = calls

    def __delitem__(self, group: Any) -> None:
        del self._table(group)[group]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.stock)

    def __len__(self) -> int:
        return len(self.stock)


@held
def _open_block(key: tuple[Any, object]) -> bool:
    """Return False for a block inside another."""
    with _lock:
        if not isinstance(table := _python._world._pg_coalesce_state, _Captured):
            table = _python._world._pg_coalesce_state = _Captured(table)
        is_new = key not in table.blocks
        table.blocks.setdefault(key, {})
        return is_new


@held
def _close_block(key: tuple[Any, object]) -> None:
    with _lock:
        table = _python._world._pg_coalesce_state
        del table.blocks[key]
        if not table.blocks:
            _python._world._pg_coalesce_state = table.stock
