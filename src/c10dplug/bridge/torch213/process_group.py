"""The bridge of torch 2.8 to 2.13: a ProcessGroup, which also stands in for its own backend.

Such a group bypasses the dispatcher, so it does the dispatcher's jobs itself: tensor subclasses and the registry.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from c10dplug.bridge.common import registry
from c10dplug.bridge.common.backend import Common, registry_tensors
from c10dplug.bridge.common.calls import collective_methods
from c10dplug.bridge.common.frames import called_by, inside_functional_op
from c10dplug.bridge.common.overloads import by_position
from c10dplug.bridge.common.repeats import MISS, repeating
from c10dplug.bridge.common.work import Work
from c10dplug.bridge.dynamo import hide, hide_methods
from c10dplug.bridge.patching import adopt
from c10dplug.bridge.torch213.dispatch import lacks_data, through_dispatcher
from c10dplug.runtime.group import Group
from c10dplug.runtime.operation import Operation

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_count_modes, _is_included = torch._C._len_torch_dispatch_stack, torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch  # The modes of torch.export have a stack of their own.


@hide_methods
class PluginProcessGroup(Common, dist.ProcessGroup):
    def __init__(self, group: Group, stands_in_for: str | None, store: Any) -> None:
        dist.ProcessGroup.__init__(self, group.context.rank, group.context.size)
        Common.__init__(self, group, stands_in_for)
        adopt(self)
        self._store = store
        self._name, self._description = group.context.name, "undefined"
        if group.context.device.index is not None:
            self.bound_device_id = group.context.device

    def _issue(self, operation: Operation, async_op: bool) -> Work | None:
        if not async_op or not registry.in_flight_context() or inside_functional_op():
            return self._run(operation, async_op)
        tensors = [torch.empty(1)] if operation.name == "barrier" else registry_tensors(operation)
        work = self._run(operation, True)
        assert work is not None
        registry.add(work, tensors)
        work.registered = [*work.registered, *tensors]
        return work

    # As a backend it is called without a device.
    def _start_coalescing(self, device_type: torch.device | None = None) -> None:
        (self if device_type is None else self._get_backend(device_type))._begin_batch()

    def _end_coalescing(self, device_type: torch.device | None = None) -> Work:
        return self._end_batch()

    use_pg_for_symm_mem_rendezvous = False

    def setUsePgForSymmMemRendezvous(self, value: bool) -> None:
        self.use_pg_for_symm_mem_rendezvous = value

    def _get_backend(self, device: torch.device) -> PluginProcessGroup:
        if torch.device(device).type != self._group.info.device:
            raise RuntimeError(f"No backend type associated with device type {torch.device(device).type}")
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(self._group.info.device)]

    @property
    def options(self) -> Any:
        return self._group.context.options

    def get_group_store(self) -> Any:
        return self._store

    def shutdown(self) -> None:
        self._store = None
        super().shutdown()

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> PluginProcessGroup | None:
        name = group_name or f"{self._name}:split:{list(ranks)}"
        store = dist.PrefixStore(f"{name}/", self._store)
        group = self._split(store, sorted(ranks), name, timeout or timedelta(seconds=self._group.timeout), opts)
        if group is None:
            return None
        child = type(self)(group, self._stands_in_for, store)
        child.setGroupDesc(group_desc or f"{self._description}:split")
        return child


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind in _PLAIN:
        return not value.is_meta
    if kind is list or kind is tuple:
        return all(map(_is_plain, value))
    return not issubclass(kind, torch.Tensor)


def _aware_of_subclasses(name: str) -> Callable[..., Any]:
    plain, stock = getattr(Common, name), getattr(dist.ProcessGroup, name)
    positional, repeat = by_position(name, plain), repeating(name)

    def method(self: PluginProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if repeat and (work := repeat(self._group, args, kwargs)) is not MISS:
            return work
        given = positional(args, kwargs) if kwargs else args
        if all(map(_is_plain, given[:2])) and not _count_modes() and not _is_included(_PRE_DISPATCH):
            return plain(self, *given)
        args, kwargs = tree_map_only(AsyncCollectiveTensor, AsyncCollectiveTensor.trigger_wait, (args, kwargs))
        given = positional(args, kwargs)
        tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]
        faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        is_watched = _count_modes() > faking or _is_included(_PRE_DISPATCH)
        if faking or any(map(lacks_data, tensors)):
            if is_watched:
                return stock(self, *args, **kwargs)
            return Work.finished(self._group, tree_leaves(given[:1]) if tensors else ())
        # The dispatcher would hand on a copy of a conjugate or negative view, and drop the result.
        if (is_watched and not any(tensor.is_conj() or tensor.is_neg() for tensor in tensors)) or any(
            type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for tensor in tensors
        ):
            with through_dispatcher(given) as passage:
                result = stock(self, *args, **kwargs)
            return passage.work if passage.arrived else result
        with torch._C._DisableTorchDispatch():
            return plain(self, *given)

    # pybind lets `stock` reach the C++ method only from a frame with that method's name.
    method.__code__ = method.__code__.replace(co_name=name)
    return hide(method)


def _hidden_from(newer: Callable[..., Any], older: Callable[..., Any]) -> property:
    """When `newer` calls its `stock`, C++ tries the method's older name too, and the two would call each other."""

    def get(self: PluginProcessGroup) -> Any:
        if called_by(newer):
            raise AttributeError(older.__code__.co_name)
        return older.__get__(self)

    return property(get)


_methods = {name: _aware_of_subclasses(name) for name in collective_methods()}
for _name, _method in _methods.items():
    setattr(PluginProcessGroup, _name, _method)
for _name in "allgather_into_tensor_coalesced", "reduce_scatter_tensor_coalesced", "alltoall_base":
    if _newer := _methods.get(getattr(Common, _name).__name__):
        setattr(PluginProcessGroup, _name, _hidden_from(_newer, _methods[_name]))
