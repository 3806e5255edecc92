"""Queue the kernels of the simulated device on the model's streams."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

import c10dplug_sim
from c10dplug_faults.model import around
from c10dplug_faults.stream_model import streams
from c10dplug_sim.device import kernels, memory, module

_eager_kernel, _eager_storage = kernels._run_on_host, memory.storage_over
#: Enough for staging, derived operations and the suite. Any other kernel runs its stream up to itself.
_IN_PLACE = {"zero_", "fill_", "add_", "mul_", "div_"}
_WITH_OUT = {"add", "mul", "div", "minimum", "maximum"}
_ALLOCATING = {"empty", "empty_strided"}


def install() -> None:
    if hasattr(torch, "sim"):
        raise RuntimeError("import the stream model before the device 'sim' is registered")
    for name in "Stream", "Event", "current_stream", "stream", "synchronize":
        setattr(module, name, getattr(streams, name))
    vars(torch).update(Stream=streams.Stream, Event=streams.Event)
    for name in "current_stream", "set_stream", "synchronize":
        setattr(torch.accelerator, name, getattr(streams, name))
    vars(torch._C).update(_accelerator_getStream=streams.current_stream, _accelerator_setStream=streams.set_stream)
    vars(kernels).update(_run_on_host=_kernel, _copy=_copy)
    vars(memory).update(storage_over=_storage)
    vars(torch.futures).update(Future=streams.Future)
    around(torch._C.Future, "wait")(streams.wait_for_future)
    around(torch._C.Future, "then")(streams.chain_future)
    c10dplug_sim.register_device()


def _storage(host: torch.UntypedStorage) -> Any:
    storage = _eager_storage(host)
    weakref.finalize(storage, streams.recycle, host, streams.current_stream()).atexit = False
    return storage


def on_host(values: Any) -> Any:
    return tree_map(lambda value: kernels._on_host(value) if isinstance(value, torch.Tensor) else value, values)


def launch(function: Any, *args: Any, **kwargs: Any) -> None:
    args, kwargs = on_host((args, kwargs))
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    streams.launch(torch.inference_mode()(lambda: function(*args, **kwargs)), tensors)


def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    launch(torch.Tensor.copy_, target, source)
    if source.is_cpu or target.is_cpu:  # A copy to or from pageable memory holds the host.
        streams.current_stream().synchronize()
    return target


def _kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    name, out = op.overloadpacket.__name__, kwargs.get("out")
    if name in _IN_PLACE or (name in _WITH_OUT and out is not None and out.shape == args[0].shape):
        launch(op.overloadpacket, *args, **kwargs)
        return args[0] if out is None else out
    if not (kernels._traits(op)[0] or name in _ALLOCATING):
        streams.current_stream().synchronize()
    return _eager_kernel(op, *args, **kwargs)
