"""The patches of torch, made when the first plugin group is created. docs/torch.md lists them with their reasons.

Each leaves the groups of other backends to the stock code.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge import version
from c10dplug.bridge.access import find_backend
from c10dplug.bridge.calls import collective_methods
from c10dplug.bridge.common import Common
from c10dplug.bridge.functional import reroute_functional_ops
from c10dplug.bridge.lazy_views import pass_lazy_views_through
from c10dplug.bridge.symmetric_memory import lend_store_to_rendezvous

_python: Any = dist.distributed_c10d


def apply(device_type: str) -> None:
    _patch_once()
    if not version.HAS_PYTHON_BACKEND:
        reroute_functional_ops(device_type)
    if version.SYMMETRIC_MEMORY_NEEDS_CPP_STORE and device_type in ("cuda", "xpu"):
        lend_store_to_rendezvous()


@functools.cache
def _patch_once() -> None:
    _replace_function("_coalescing_manager", _coalescing_manager)
    if version.HAS_PYTHON_BACKEND:
        pass_lazy_views_through()
        for name in "_register_on_completion_hook", "_has_hooks":
            _replace_method(name, _on_our_backend(name))
    else:
        _replace_function("batch_isend_irecv", _batch_isend_irecv)
        _replace_function("monitored_barrier", _monitored_barrier)
        _replace_function("_set_pg_timeout", _set_pg_timeout)
    if version.HAS_PYTHON_BACKEND and not version.HOLDER_FORWARDS_ALL:
        _replace_method("gather_single", _gather_single)
        _replace_method("gather_into_tensor", _gather_single)
        for name in (*collective_methods(), "_end_coalescing"):
            _unwrap_holder(name)
        _replace_method("split_group", _split_group)


def _replace_function(name: str, replacement: Callable[..., Any]) -> None:
    """Rebind a function of distributed_c10d, also in the modules that have imported it by name."""
    stock = getattr(_python, name)

    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return stock(*args, **kwargs)
        return replacement(stock, *args, **kwargs)

    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(name) is stock:
            setattr(module, name, patched)


def _replace_method(name: str, replacement: Callable[..., Any]) -> None:
    stock = getattr(c10d.ProcessGroup, name)
    setattr(
        c10d.ProcessGroup, name, functools.wraps(stock)(lambda *args, **kwargs: replacement(stock, *args, **kwargs))
    )


def _ours(group: Any, device: Any = None) -> Common | None:
    return find_backend(dist.GroupMember.WORLD if group is None else group, device)


@contextlib.contextmanager
def _coalescing_manager(stock: Any, group: Any = None, *args: Any, **kwargs: Any) -> Iterator[Any]:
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


def _batch_isend_irecv(stock: Any, p2p_op_list: Any) -> Any:
    _python._check_p2p_op_list(p2p_op_list)
    backend = _ours(p2p_op_list[0].group)
    if backend is None:
        return stock(p2p_op_list)
    return [backend._as_one_batch(lambda: stock(p2p_op_list))]


def _monitored_barrier(stock: Any, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
    backend = _ours(group)
    if backend is None:
        return stock(group, timeout, wait_all_ranks)
    return backend.monitored_barrier(_python.timedelta(seconds=timeout) if isinstance(timeout, float) else timeout)


def _set_pg_timeout(stock: Any, timeout: Any, group: Any = None) -> None:
    backend = _ours(group)
    if backend is None:
        return stock(timeout, group)
    return backend.set_timeout(timeout)


def _on_our_backend(name: str) -> Callable[..., Any]:
    def method(stock: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        backend = find_backend(group)
        return stock(group, *args, **kwargs) if backend is None else getattr(backend, name)(*args, **kwargs)

    return method


def _gather_single(stock: Any, group: Any, output: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    backend = find_backend(group, input.device)
    if backend is None:
        return stock(group, output, input, *args, **kwargs)
    work = backend.gather_single(output, input, *args, **kwargs)
    if work is not None and work.registered:  # The dispatcher, which would have done this, was bypassed.
        c10d._register_work(output, work)
    return work


def _split_group(stock: Any, group: Any, ranks: Any, *args: Any, **kwargs: Any) -> Any:
    backend = find_backend(group)
    if backend is None or group.rank() in ranks:
        return stock(group, ranks, *args, **kwargs)
    return backend._group.split(ranks, None)


def _unwrap_holder(name: str) -> None:
    from c10dplug.bridge.backend import issued

    stock = getattr(c10d.ProcessGroup, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        issued.expected = True
        try:
            holder = stock(*args, **kwargs)
            return issued.work or holder
        finally:
            issued.expected, issued.work = False, None

    def barrier(*args: Any, **kwargs: Any) -> Any:
        in_flight = c10d._allow_inflight_collective_as_graph_input()
        try:
            return method(*args, **kwargs)
        finally:
            c10d._set_allow_inflight_collective_as_graph_input(in_flight)

    setattr(c10d.ProcessGroup, name, functools.wraps(stock)(barrier if name == "barrier" else method))
