"""Recognises a call that has been made before, with tensors of the same layout, and finds its plan."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from functools import partial
from operator import index
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from c10dplug.bridge.common.calls import Calls, is_thread_profiled, profiler
from c10dplug.bridge.common.frames import inside_functional_op, inside_send_or_recv
from c10dplug.bridge.common.registry import in_flight_context
from c10dplug.bridge.common.work import LoneWork, Work
from c10dplug.bridge.version import HAS_CALL_CONFIG
from c10dplug.runtime.group import Group
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.process.signals import held

#: Takes an entry, and the arguments of a method as torch's own functions pass them. Returns the key of its plan, the
#: tensors with the output first, and the options.
Reader = Callable[..., tuple[Hashable, Sequence[torch.Tensor], Any]]

_MOST_PLANS = 1024
_UNSEEN = None, None  # As a guard and a plan.
_NO_TIMEOUT = timedelta(0)
_PLAIN = torch.Tensor, torch.nn.Parameter
#: What `repeat` returns if the call has to take the general way.
MISS: Any = object()

# A key has the shape of every tensor. Asking for that keeps nested ones from the guard, which would end the process.
# A bare tensor in place of a list has no `copy`, and unpacking it would make a view of every row.
# A number may be a tensor, whose hash would outlast its value.
# The hash of an op is its number, at a third of the cost of asking for that. One with a factor gets no plan.


def _allreduce(entry: int, tensors: Any, opts: Any) -> Any:
    [tensor] = tensors = tensors.copy()
    return (entry, "allreduce", tensor.dtype, tensor.shape, hash(opts.reduceOp)), tensors, opts


def _broadcast(entry: int, tensors: Any, opts: Any) -> Any:
    [tensor] = tensors = tensors.copy()
    return (entry, "broadcast", tensor.dtype, tensor.shape, opts.rootRank), tensors, opts


def _reduce(entry: int, tensors: Any, opts: Any) -> Any:
    [tensor] = tensors = tensors.copy()
    return (entry, "reduce", tensor.dtype, tensor.shape, hash(opts.reduceOp), opts.rootRank), tensors, opts


def _all_gather_single(entry: int, output: Any, input: Any, opts: Any) -> Any:
    return (entry, "all_gather", input.dtype, output.shape, input.shape), [output, input], opts


def _reduce_scatter_single(entry: int, output: Any, input: Any, opts: Any) -> Any:
    return (entry, "reduce_scatter", input.dtype, output.shape, input.shape, hash(opts.reduceOp)), [output, input], opts


def _all_gather_coalesced(entry: int, outputs: Any, inputs: Any, opts: Any) -> Any:
    [output], [input] = outputs.copy(), inputs.copy()  # As the functional collectives call it, and likewise the next.
    return (entry, "all_gather_coalesced", input.dtype, output.shape, input.shape), [output, input], opts


def _reduce_scatter_coalesced(entry: int, outputs: Any, inputs: Any, opts: Any) -> Any:
    [output], [input] = outputs.copy(), inputs.copy()
    key = entry, "reduce_scatter_coalesced", input.dtype, output.shape, input.shape, hash(opts.reduceOp)
    return key, [output, input], opts


def _all_to_all_single(entry: int, output: Any, input: Any, output_rows: Any, input_rows: Any, opts: Any) -> Any:
    key = entry, "all_to_all", input.dtype, output.shape, input.shape, len(output_rows)
    return (*key, *map(index, output_rows), *map(index, input_rows)), [output, input], opts


def _gather(entry: int, outputs: Any, inputs: Any, opts: Any) -> Any:
    [input] = inputs.copy()
    return (entry, "gather", input.dtype, input.shape, opts.rootRank), [input], opts


def _scatter(entry: int, outputs: Any, inputs: Any, opts: Any) -> Any:
    [output] = outputs.copy()
    return (entry, "scatter", output.dtype, output.shape, opts.rootRank), [output], opts


def _barrier(entry: int, opts: Any) -> Any:
    return (entry, "barrier", *opts.device_ids), [], opts


def _send(entry: int, tensors: Any, peer: int, tag: int) -> Any:
    [tensor] = tensors = tensors.copy()
    return (entry, "send", tensor.dtype, tensor.shape, index(peer), index(tag)), tensors, None


def _recv(entry: int, tensors: Any, peer: int, tag: int) -> Any:
    [tensor] = tensors = tensors.copy()
    return (entry, "recv", tensor.dtype, tensor.shape, index(peer), index(tag)), tensors, None


_METHODS: dict[Reader, Any] = {
    _allreduce: Calls.allreduce,
    _broadcast: Calls.broadcast,
    _reduce: Calls.reduce,
    _all_gather_single: Calls.all_gather_single,
    _reduce_scatter_single: Calls.reduce_scatter_single,
    _all_gather_coalesced: Calls.all_gather_single_coalesced,
    _reduce_scatter_coalesced: Calls.reduce_scatter_single_coalesced,
    _all_to_all_single: Calls.all_to_all_single,
    _gather: Calls.gather,
    _scatter: Calls.scatter,
    _barrier: Calls.barrier,
    _send: Calls.send,
    _recv: Calls.recv,
}
#: By every name of a method.
READERS = {name: read for read, method in _METHODS.items() for name, each in vars(Calls).items() if each is method}


@held  # Or the error of a handler could be taken for one of the arguments.
def repeat(group: Group, read: Reader, entry: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work | None:
    """Make a call by its plan, which it gets when it comes a second time.

    `entry` is the number of our frames beneath the caller's. Each entry has plans of its own, since the dispatcher
    changes what a guard sees.
    """
    if group.batches.open or in_flight_context() or profiler._is_profiler_enabled or is_thread_profiled():
        return MISS
    try:
        key, tensors, opts = read(entry, *args, **kwargs)
        fits, plan = group.plans.get(key, _UNSEEN)
        if fits is None or not fits(*tensors):
            plan = _learn(group, key, tensors, partial(_METHODS[read], _Planner(group), *args, **kwargs))
        if plan is None or (arguments := plan.arguments(*tensors)) is None:
            return MISS
        if not plan.is_collective:
            is_async, waits = True, inside_send_or_recv(entry + 3)
        elif opts.timeout > _NO_TIMEOUT or (HAS_CALL_CONFIG and getattr(opts, "config", None) is not None):
            return MISS
        else:
            waits = not (is_async := opts.asyncOp)
    except (AttributeError, TypeError, ValueError, RuntimeError):  # An overload, or a mistake that validation names.
        return MISS
    work: Work | None
    if plan.goes_alone and (lone := group.call_alone(plan, tensors, arguments, is_async, waits)) is not None:
        if not is_async:
            if lone.operation is not None:
                group.finish(group.operation_of(lone))
            return None
        work = LoneWork(group, lone, tensors[plan.results])
    else:
        operation = plan.operation(tensors, arguments)
        work = Work(group, operation) if is_async else None
        if not plan.is_collective:
            operation.waited_at_once = waits
            group.watch_owner(operation, work)
        group.issue(operation, is_async)
    if work is not None and not waits and plan.hook == "send" and inside_functional_op(entry + 3):
        work.registered = tensors
    return work


class _Planner(Calls):
    """Validates a call and returns its operation, which is never issued."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def _call(self, operation: Operation, *_: Any) -> Operation:
        return operation

    _issue = _call  # type: ignore[assignment]


def _learn(group: Group, key: Hashable, tensors: Sequence[torch.Tensor], validate: Callable[[], Operation]) -> Any:
    plans = group.plans
    if key not in plans:
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plans[key] = _UNSEEN
        return None
    if not all(map(_is_ordinary, tensors)) or not _has_only(torch._C._dispatch_tls_local_include_set(), _OF_THREADS):
        return None
    plan = group.plan_for(validate())
    plans[key] = _guard(*tensors) if tensors else partial(_guard(_NOTHING), _NOTHING), plan
    return plan


def _guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    """One call of C++ then compares types, dtypes, devices, sizes, strides and dispatch keys, the thread's included."""
    sizes: Any = [list(each.shape) for each in tensors]
    strides: Any = [list(each.stride()) for each in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """The dispatcher would do nothing for it but find the backend."""
    if type(tensor) not in _PLAIN or tensor.requires_grad or tensor.is_meta:
        return False
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        return _has_only(torch._C._dispatch_keys(tensor), torch._C._dispatch_keys(torch.empty(0, device=tensor.device)))


def _has_only(keys: Any, allowed: Any) -> bool:
    return (keys | allowed).raw_repr() == allowed.raw_repr()


_OF_THREADS = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect).add(torch._C.DispatchKey.ADInplaceOrView)
with torch._C._DisableTorchDispatch():
    _NOTHING = torch.empty(0, device="cpu")  # A barrier has no tensor, and yet a mode has to see it.
