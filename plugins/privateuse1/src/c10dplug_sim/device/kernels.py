"""The device's kernels: torch's CPU kernels, run on host aliases of the tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from c10dplug_sim.device import memory

_aten = torch.ops.aten
_CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_KEY = "PrivateUse1"


@functools.cache
def register() -> tuple[torch.library.Library, ...]:
    """The kernels last as long as the libraries, which the cache keeps."""
    every_namespace, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every_namespace.fallback(_run_on_host, _KEY)
    # torch's generic kernels for these outrank a fallback, and end in ops that only vendors implement.
    for op in _aten.convolution.default, _aten.convolution_backward.default:
        aten.impl(op, functools.partial(_run_on_host, op), _KEY)
    aten.impl("_copy_from", _copy, _KEY)
    for lazy_key in "Conjugate", "Negative":  # Their fallbacks resolve a view by copying it, and so would recurse.
        aten.impl("_copy_from", torch.library.fallthrough_kernel, lazy_key)
    aten.impl("record_stream", lambda tensor, stream: None, _KEY)
    aten.impl("_has_compatible_shallow_copy_type", _can_swap_data, _KEY)
    return every_namespace, aten


def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    _on_host(target).copy_(_on_host(source))
    return target


def _can_swap_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """Lets ``Module.to`` move a parameter to or from the device, instead of replacing it."""
    return tensor.layout == data.layout and tensor.is_meta == data.is_meta


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_cpu else memory.host_alias(tensor)


def _run_on_host(op: Any, *args: Any, **kwargs: Any) -> Any:
    only_metadata, tensor_positions, writes = _traits(op)
    if only_metadata:
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def to_host(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return _CPU if isinstance(value, torch.device) else value
        alias = _on_host(value)
        originals[id(alias)] = value, alias
        return alias

    def to_device(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)][0] if id(value) in originals else memory.tensor_over(value)

    # The 2 of `x * 2` comes as a number in a tensor's place, and only a search among the overloads takes that.
    plain = all(isinstance(args[position], torch.Tensor) for position in tensor_positions if position < len(args))
    kernel = op if plain else op.overloadpacket
    result = kernel(*_map(to_host, args), **{name: _map(to_host, value) for name, value in kwargs.items()})
    for tensor, alias in originals.values() if writes else ():
        if tensor is not alias:
            memory.follow(tensor, alias)
    return _map(to_device, result)


@functools.cache
def _traits(op: Any) -> tuple[bool, tuple[int, ...], bool]:
    arguments = op._schema.arguments
    tensors = tuple(position for position, argument in enumerate(arguments) if str(argument.type) == "Tensor")
    return op.is_view or op.overloadpacket is _aten.set_, tensors, op._schema.is_mutable


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Several times as fast as torch's tree_map, on the path of every kernel."""
    if isinstance(value, list):
        return [_map(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(_map(function, item) for item in value)
    return function(value)
