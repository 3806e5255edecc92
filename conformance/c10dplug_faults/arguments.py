"""Bad arguments that are let through, and modes that are not honoured."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from c10dplug.bridge.common.backend import Common
from c10dplug.runtime.group import Group
from c10dplug.runtime.plan import validation
from c10dplug.runtime.plan.requests import SUM, Requests
from c10dplug.runtime.plan.validation import Validator
from c10dplug_faults.model import around, disable, fault


@fault("ARG-1[broadcast-too_large]")
def root_wraps_around() -> None:
    """A root is taken modulo the group's size."""
    around(Requests, "broadcast")(lambda good, self, tensor, root: good(self, tensor, root % self._size))


@fault("ARG-2[send-too_large]")
def peer_wraps_around() -> None:
    """A peer is taken modulo the group's size."""
    around(Requests, "message")(
        lambda good, self, out, tensor, peer, tag: good(self, out, tensor, peer % self._size, tag)
    )


@fault("ARG-3[all_gather_into_tensor_large]")
def size_unchecked() -> None:
    """Sizes that do not fit reach the library."""
    disable(Validator, "numel")


@fault("ARG-4[all_gather_into_tensor-int32]")
def dtype_unchecked() -> None:
    """An output of another dtype is filled with the input's bytes."""
    disable(Validator, "tensors")


@fault("ARG-5[all_reduce-float32-band]")
def meaningless_op_becomes_sum() -> None:
    """An op that the dtype lacks falls through to SUM."""

    @around(Requests, "all_reduce")
    def all_reduce(good: Any, self: Requests, tensor: torch.Tensor, how: Any) -> Any:
        return good(self, tensor, SUM if vars(validation)["refusal"](tensor.dtype, how.op) else how)


@fault("ARG-7[broadcast]")
def sparse_broadcast_goes_to_a_copy() -> None:
    """A sparse tensor is made dense, and the copy gets the result."""
    around(dist, "broadcast")(lambda good, tensor, *args: good(tensor.to_dense(), *args))


@fault("MEM-3")
def null_allocator() -> None:
    """A backend with no allocator returns a null one."""
    type.__setattr__(Common, "mem_allocator", None)


@fault("MODE-1[all_reduce]")
def fake_tensors_are_sent() -> None:
    """A call on a fake tensor still takes part in a collective."""

    @around(dist, "all_reduce")
    def all_reduce(good: Any, tensor: torch.Tensor, *args: Any, **more: Any) -> Any:
        if type(tensor) is torch.Tensor:
            return good(tensor, *args, **more)
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            return good(torch.zeros(tensor.shape), *args, **more)


@fault("MODE-4[classic]")
def debug_level_refused() -> None:
    """The backend lacks what the debug wrapper calls."""

    @around(Group, "issue")
    def issue(good: Any, *args: Any) -> Any:
        if dist.get_debug_level() == dist.DebugLevel.DETAIL:
            raise RuntimeError("this backend does not yet support sequence numbers")
        return good(*args)


@fault("STORE-1[file]")
def needs_a_tcp_store() -> None:
    """The backend takes its first address from the store's host."""

    @around(Group, "__init__")
    def create(good: Any, self: Group, variant: Any, context: Any, *args: Any) -> None:
        if not isinstance(context.store._underlying_non_prefix_store, dist.TCPStore):
            raise RuntimeError("cannot find the store's host")
        good(self, variant, context, *args)


@fault("MIX-1", since=(2, 14))
def barrier_goes_to_gloo() -> None:
    """In a mixed group torch sends every barrier to Gloo."""

    @around(dist.ProcessGroup, "barrier")
    def barrier(good: Any, group: Any, options: Any) -> Any:
        backends = (group._get_backend(device) for device in group._device_types)
        return next(backend for backend in backends if backend.name() == "gloo").barrier(options)
