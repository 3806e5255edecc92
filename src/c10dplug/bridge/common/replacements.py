"""What the table in patches.py puts in place of torch's functions and methods. `stock` is the one replaced."""

from __future__ import annotations

import time
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge import version
from c10dplug.bridge.common.access import backends_in, find_backend
from c10dplug.bridge.common.backend import Common, creating, destroying
from c10dplug.bridge.patching import adopt, is_ours
from c10dplug.runtime.engine.callbacks import running, waiting
from c10dplug.runtime.process.signals import held

_python: Any = dist.distributed_c10d


def _ours(group: Any) -> Common | None:
    return find_backend(dist.GroupMember.WORLD if group is None else group)


def _doomed(group: Any) -> list[Any]:
    return list(_python._world.pg_names) if group is None or group is dist.GroupMember.WORLD else [group]


def destroy_process_group(stock: Any, group: Any = None) -> None:
    if any(map(is_ours, _doomed(group))):
        _destroy(stock, group)
    else:
        stock(group)


def abort_process_group(stock: Any, group: Any = None) -> None:
    backends = [backend for each in _doomed(group) for backend in backends_in(each)]
    for backend in backends:  # One may fail while those before it are being aborted.
        backend._group.spare_the_process()
    stock(group)
    for backend in backends:
        backend._lease.end()


@held
def _destroy(stock: Any, group: Any) -> None:
    errors: list[BaseException] = []
    destroying.errors, destroying.since = errors, time.monotonic()
    try:
        stock(group)
    finally:
        destroying.errors = destroying.since = None
    if errors:
        raise errors.pop(0)


def split_source(stock: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    source = None if creating.ours else stock(group, *args, **kwargs)
    return None if isinstance(source, Common) else source


def wait_for_future(stock: Any, future: Any) -> Any:
    if running.turn is None or future.done():
        return stock(future)
    with waiting(running.turn, future.done):
        return stock(future)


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
    if version.SPLITS_FOR_OUTSIDERS or group.rank() in ranks:
        child = stock(group, ranks, *args, **kwargs)
        return child and adopt(child)
    for backend in backends_in(group):
        backend._group.split(ranks, None)
    return None


def add_ephemeral_timeout(stock: Any, group: Any, timeout: Any) -> None:
    stock(group, timeout)
    for backend in backends_in(group):
        backend._add_ephemeral_timeout(timeout)
