"""Leaks from the work registry, and tensors that live too long or not long enough."""

from __future__ import annotations

import atexit
import gc
import importlib
import os
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge.common import registry
from c10dplug.bridge.common.work import Work
from c10dplug.runtime.group import Group
from c10dplug_faults.model import around, disable, fault
from c10dplug_faults.works import is_of, skip_wait

_kept: list[object] = []


def _leak_an_entry(group: Group) -> None:
    _kept.append(tensor := torch.empty(1))
    c10d._register_work(tensor, Work.finished(group, ()))


@fault(
    *("REG-1[functional.all_reduce-outside]", "REG-5[all_reduce]", "REG-6[all_reduce]"),
    *("REG-7[eager-all_reduce-size5]", "REG-12", "REG-13[all_reduce]"),
)
def every_work_registered() -> None:
    """The backend registers every work itself, under a tensor of its own."""
    around(Group, "issue")(lambda good, self, *args: good(self, *args) or _leak_an_entry(self))


@fault("REG-3[all_reduce]", "REG-14[at_once]", before=(2, 16))
def wait_never_unregisters() -> None:
    """wait() leaves the work in the registry."""
    disable(registry, "remove")


@fault("REG-3[scatter]", before=(2, 16))
def one_op_never_unregisters() -> None:
    """The wait of a scatter leaves its work in the registry."""
    around(registry, "remove")(lambda good, work, tensors: is_of(work, "scatter") or good(work, tensors))


@fault("REG-11[shared]", before=(2, 16))
def wait_drains_the_storage() -> None:
    """wait() unregisters through wait_tensor, which also waits for later works."""
    around(registry, "remove")(lambda good, work, ts: [torch.ops._c10d_functional.wait_tensor(t) for t in ts])


@fault(
    "REG-2[functional.all_reduce-thread]",
    "REG-4[all_reduce-wait_tensor_thread]",
    "WORK-1[reduce-thread]",
    since=(2, 11),
)
def wait_from_another_thread_does_not_wait() -> None:
    """A work is known only to the thread that issued it."""
    skip_wait(lambda work, timeout: threading.current_thread() is not threading.main_thread())


@fault("MODE-2", since=(2, 10))
def subclass_intercepts_wait_tensor() -> None:
    """LocalTensorMode answers wait_tensor itself."""
    mode = importlib.import_module("torch.distributed._local_tensor").LocalTensorMode

    @around(mode, "__torch_dispatch__")
    def dispatch(good: Any, self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if "wait_tensor" in str(func) else good(self, func, types, args, kwargs)


@fault("REG-9[all_reduce]")
def python_half_collected() -> None:
    """After a full collection, the works that only C++ holds do nothing."""
    collections: list[object] = []
    gc.callbacks.append(lambda phase, info: info["generation"] == 2 and collections.append(phase))
    skip_wait(lambda work, timeout: bool(collections))


@fault("REG-8[functional-alive]")
def crash_at_exit() -> None:
    """A work that is still registered at exit crashes the process."""
    atexit.register(lambda: c10d._get_work_registry_size() and os.abort())


@fault("LIFE-1[all_reduce-early_ranks]")
def tensors_not_kept() -> None:
    """all_reduce keeps only its tensor's address."""

    @around(dist, "all_reduce")
    def all_reduce(good: Any, tensor: torch.Tensor, *args: Any) -> Any:
        storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, tensor.nbytes)
        return good(tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride()), *args)


@fault("LIFE-2[all_reduce-callback]")
def callback_keeps_the_work() -> None:
    """A work whose future was asked for is never freed."""
    around(Work, "get_future")(lambda good, self: (good(self), _kept.append(self))[0])


@fault("LIFE-2[all_gather-blocking]")
def blocking_call_stashes() -> None:
    """The tensors of a blocking call are stashed for a wait that never comes."""
    around(Group, "issue")(
        lambda good, self, op, async_op: (async_op or _kept.append(op.inputs), good(self, op, async_op))[1]
    )


@fault("LIFE-3[broadcast]")
def released_only_by_wait() -> None:
    """A work that nobody waits for keeps its tensors."""
    unwaited: dict[int, Work] = {}
    around(Work, "__init__")(lambda good, self, *args: unwaited.update({id(self): self}) or good(self, *args))
    around(Work, "wait")(lambda good, self, *args: (good(self, *args), unwaited.pop(id(self), None))[0])


def _arena() -> Any:
    return importlib.import_module("c10dplug_shm.arena").Arena


@fault("MEM-1[float32-size5-all_ranks]", backend="plug-shm")
def allocations_overlap() -> None:
    """Every allocation starts at the same address."""
    disable(_arena(), "_find_room", result=0)


@fault("MEM-2", backend="plug-shm")
def allocations_leak() -> None:
    """The allocator frees nothing."""
    disable(_arena(), "_free")
