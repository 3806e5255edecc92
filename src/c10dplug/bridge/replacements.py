"""What the table in patches.py puts in place of torch's functions and methods. `stock` is the one replaced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge.access import find_backend
from c10dplug.bridge.common import Common

_python: Any = dist.distributed_c10d


def _ours(group: Any) -> Common | None:
    return find_backend(dist.GroupMember.WORLD if group is None else group)


@contextlib.contextmanager
def coalescing_manager(stock: Any, group: Any = None, *args: Any, **kwargs: Any) -> Iterator[Any]:
    opened = False
    try:
        with stock(group, *args, **kwargs) as manager:
            opened = True
            yield manager
    except BaseException:
        if opened and (backend := _ours(group)) is not None:
            _python._world.pg_coalesce_state.pop(group or dist.GroupMember.WORLD, None)
            backend._group.discard_batch()
        raise


def batch_isend_irecv(stock: Any, p2p_op_list: Any) -> Any:
    _python._check_p2p_op_list(p2p_op_list)
    backend = _ours(p2p_op_list[0].group)
    if backend is None:
        return stock(p2p_op_list)
    return [backend._as_one_batch(lambda: stock(p2p_op_list))]


def monitored_barrier(stock: Any, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
    backend = _ours(group)
    if backend is None:
        return stock(group, timeout, wait_all_ranks)
    return backend.monitored_barrier(timeout)


def set_pg_timeout(stock: Any, timeout: Any, group: Any = None) -> None:
    backend = _ours(group)
    if backend is None:
        return stock(timeout, group)
    return backend.set_timeout(timeout)


def ask_our_backend(stock: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    backend = find_backend(group)
    return stock(group, *args, **kwargs) if backend is None else getattr(backend, stock.__name__)(*args, **kwargs)


def _intercepts(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def gather_single(stock: Any, group: Any, output: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    backend = find_backend(group, input.device)
    if backend is None:
        return stock(group, output, input, *args, **kwargs)
    if _intercepts(output) or _intercepts(input):
        from torch.distributed._functional_collectives import AsyncCollectiveTensor

        output, input = (t.trigger_wait() if isinstance(t, AsyncCollectiveTensor) else t for t in (output, input))
        if _intercepts(output) or _intercepts(input):
            return stock(group, output, input, *args, **kwargs)  # The dispatcher hands the call to the subclass.
    work = backend.gather_single(output, input, *args, **kwargs)
    if work is not None and work.registered:  # The dispatcher, which would have done this, was bypassed.
        c10d._register_work(output, work)
    return work


def split_group(stock: Any, group: Any, ranks: Any, *args: Any, **kwargs: Any) -> Any:
    backend = find_backend(group)
    if backend is None or group.rank() in ranks:
        return stock(group, ranks, *args, **kwargs)
    return backend._group.split(ranks, None)
