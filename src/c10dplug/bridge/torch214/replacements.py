"""Methods of ProcessGroup that do not reach a Python backend. `stock` is the one replaced."""

from __future__ import annotations

from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge import version
from c10dplug.bridge.common.access import backends_in, find_backend
from c10dplug.bridge.common.backend import Common
from c10dplug.bridge.patching import adopt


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


def ask_of_wrapped_backend(stock: Any, backend: Any) -> Any:
    return stock(getattr(backend._group.communicator, "backend", backend) if isinstance(backend, Common) else backend)
