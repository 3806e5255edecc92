"""Replacements that keep a batch to the thread that opened it, and leave none open."""

from __future__ import annotations

import threading
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch.distributed as dist

from c10dplug.bridge.common.access import backends_in, find_backend
from c10dplug.bridge.common.backend import Common
from c10dplug.bridge.dynamo import hide_methods
from c10dplug.bridge.patching import is_ours
from c10dplug.runtime.process.signals import flow, held

_python: Any = dist.distributed_c10d
_lock = threading.RLock()


def batch_isend_irecv(stock: Any, p2p_op_list: Any) -> Any:
    first = p2p_op_list[0] if isinstance(p2p_op_list, list) and p2p_op_list else None
    if not isinstance(first, dist.P2POp) or not is_ours(group := first.group or dist.GroupMember.WORLD):
        return stock(p2p_op_list)
    _python._check_p2p_op_list(p2p_op_list)
    backend = find_backend(group, first.tensor.device)
    if backend is None:
        return stock(p2p_op_list)

    def issue_members() -> None:
        for member in p2p_op_list:
            peer = {"group_dst" if member.op is dist.isend else "group_src": member.group_peer}
            member.op(member.tensor, group=member.group, tag=member.tag, **peer)

    return [backend._as_one_batch(issue_members)]


def coalescing_manager(stock: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
    manager, resolved = stock(group, *args, **kwargs), group or dist.GroupMember.WORLD
    backends = backends_in(resolved)
    return _Block(manager, backends, resolved) if backends else manager


@hide_methods
class _Block:
    """Wraps torch's manager so that no instant of an interrupt leaves the batch open."""

    def __init__(self, manager: Any, backends: list[Common], group: Any) -> None:
        self._manager, self._backends, self._group = manager, backends, group
        self._key: tuple[Any, object] | None = None  # It stays None in a block inside another.

    def __enter__(self) -> Any:
        try:
            return self._open()
        except BaseException:
            self._close()
            raise

    @held
    def _open(self) -> Any:
        with _lock:
            if not isinstance(table := _python._world._pg_coalesce_state, _Captured):
                table = _python._world._pg_coalesce_state = _Captured(table)
            if (key := (self._group, flow())) not in table.blocks:
                self._key, table.blocks[key] = key, {}
        return self._manager.__enter__()

    @held
    def __exit__(self, *error: Any) -> Any:
        try:
            return self._manager.__exit__(*error)
        finally:
            self._close()

    @held
    def _close(self) -> None:
        key, self._key = self._key, None
        if key is None:
            return
        for backend in self._backends:
            backend._discard_batch()
        with _lock:
            table = _python._world._pg_coalesce_state
            del table.blocks[key]
            if not table.blocks:
                _python._world._pg_coalesce_state = table.stock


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
