"""torch's functions that accept only its own backends. `stock` is the one replaced."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from c10dplug.bridge.common.access import find_backend
from c10dplug.bridge.common.backend import Common


def _ours(group: Any) -> Common | None:
    return find_backend(dist.GroupMember.WORLD if group is None else group)


def monitored_barrier(stock: Any, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
    backend = _ours(group)
    if backend is None:
        return stock(group, timeout, wait_all_ranks)
    return backend.monitored_barrier(timeout, wait_all_ranks)


def set_pg_timeout(stock: Any, timeout: Any, group: Any = None) -> None:
    backend = _ours(group)
    if backend is None:
        return stock(timeout, group)
    return backend.set_timeout(timeout)
