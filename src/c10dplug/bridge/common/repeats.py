"""Recognises a call that has been made before, with tensors of the same layout, and finds its plan."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from functools import partial
from operator import attrgetter, index
from typing import Any

import torch
import torch.distributed as dist
from torch._C._dynamo.guards import TensorGuards

from c10dplug.bridge.common.calls import Calls, is_thread_profiled, profiler
from c10dplug.bridge.common.frames import inside_functional_op, inside_send_or_recv
from c10dplug.bridge.common.registry import in_flight_context
from c10dplug.bridge.common.work import LoneWork, Work
from c10dplug.bridge.version import HAS_CALL_CONFIG
from c10dplug.runtime.group import Group
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.process.signals import held

#: Takes a method, and its arguments as torch's own functions pass them. Returns the key of its plan, the tensors with
#: the output first, and the options.
Reader = Callable[[Hashable, Any], tuple[Hashable, Sequence[torch.Tensor], Any]]

_MOST_PLANS = 1024
_MOST_TENSORS = 64  # Of a call, which bounds the size of its plan.
_OUR_FRAMES = 3  # The method, `held` and `repeat`.
_UNSEEN = None, None  # As a guard and a plan.
_NO_TIMEOUT = timedelta(0)
_PLAIN = torch.Tensor, torch.nn.Parameter
#: What `repeat` returns if the call has to take the general way.
MISS: Any = object()

_number_of = dist.ReduceOp.__hash__  # A third of the cost of asking for it. An op with a factor gets no plan.
_shape_of = attrgetter("shape")

# A key has the shape of every tensor. Asking for that keeps nested ones from the guard, which would end the process.
# A bare tensor in place of a list has no `copy`, and unpacking it would make a view of every row.
# A number may be a tensor, whose hash would outlast its value.


def _allreduce(method: Hashable, args: Any) -> Any:
    tensors, opts = args
    [tensor] = tensors = tensors.copy()
    return (method, tensor.dtype, tensor.shape, _number_of(opts.reduceOp)), tensors, opts


def _broadcast(method: Hashable, args: Any) -> Any:
    tensors, opts = args
    [tensor] = tensors = tensors.copy()
    return (method, tensor.dtype, tensor.shape, opts.rootRank), tensors, opts


def _reduce(method: Hashable, args: Any) -> Any:
    tensors, opts = args
    [tensor] = tensors = tensors.copy()
    return (method, tensor.dtype, tensor.shape, _number_of(opts.reduceOp), opts.rootRank), tensors, opts


def _all_gather_single(method: Hashable, args: Any) -> Any:
    output, input, opts = args
    return (method, input.dtype, output.shape, input.shape), [output, input], opts


def _reduce_scatter_single(method: Hashable, args: Any) -> Any:
    output, input, opts = args
    return (method, input.dtype, output.shape, input.shape, _number_of(opts.reduceOp)), [output, input], opts


def _of_one_pair(read: Reader) -> Reader:
    """The functional collectives call the coalesced methods so."""

    def read_pair(method: Hashable, args: Any) -> Any:
        outputs, inputs, opts = args
        [output], [input] = outputs.copy(), inputs.copy()
        return read(method, (output, input, opts))

    return read_pair


def _all_to_all_single(method: Hashable, args: Any) -> Any:
    output, input, output_rows, input_rows, opts = args
    key = method, input.dtype, output.shape, input.shape, len(output_rows)
    return (*key, *map(index, output_rows), *map(index, input_rows)), [output, input], opts


def _lists(method: Hashable, outputs: Any, inputs: Any, opts: Any, *constants: int) -> Any:
    if len(tensors := outputs.copy() + inputs.copy()) > _MOST_TENSORS:
        raise ValueError("too many tensors for a plan")
    return (method, tensors[0].dtype, len(outputs), *constants, *map(_shape_of, tensors)), tensors, opts


def _all_gather(method: Hashable, args: Any) -> Any:
    outputs, inputs, opts = args
    [outputs] = outputs.copy()
    return _lists(method, outputs, inputs, opts)


def _reduce_scatter(method: Hashable, args: Any) -> Any:
    outputs, inputs, opts = args
    [inputs] = inputs.copy()
    return _lists(method, outputs, inputs, opts, _number_of(opts.reduceOp))


def _all_to_all(method: Hashable, args: Any) -> Any:
    outputs, inputs, opts = args
    return _lists(method, outputs, inputs, opts)


def _gather(method: Hashable, args: Any) -> Any:
    outputs, inputs, opts = args
    [outputs] = outputs.copy() or [[]]  # Only the root has a list, as in scatter.
    return _lists(method, outputs, inputs, opts, opts.rootRank)


def _scatter(method: Hashable, args: Any) -> Any:
    outputs, inputs, opts = args
    [inputs] = inputs.copy() or [[]]
    return _lists(method, outputs, inputs, opts, opts.rootRank)


def _barrier(method: Hashable, args: Any) -> Any:
    [opts] = args
    return (method, *opts.device_ids), [], opts


def _message(method: Hashable, args: Any) -> Any:
    tensors, peer, tag = args
    [tensor] = tensors = tensors.copy()
    return (method, tensor.dtype, tensor.shape, index(peer), index(tag)), tensors, None


_READERS: dict[Any, Reader] = {
    Calls.allreduce: _allreduce,
    Calls.broadcast: _broadcast,
    Calls.reduce: _reduce,
    Calls.all_gather_single: _all_gather_single,
    Calls.reduce_scatter_single: _reduce_scatter_single,
    Calls.all_gather_single_coalesced: _of_one_pair(_all_gather_single),
    Calls.reduce_scatter_single_coalesced: _of_one_pair(_reduce_scatter_single),
    Calls.all_to_all_single: _all_to_all_single,
    Calls.allgather: _all_gather,
    Calls.reduce_scatter: _reduce_scatter,
    Calls.alltoall: _all_to_all,
    Calls.gather: _gather,
    Calls.scatter: _scatter,
    Calls.barrier: _barrier,
    Calls.send: _message,
    Calls.recv: _message,
}


def repeating(name: str) -> Callable[[Group, tuple[Any, ...], dict[str, Any]], Work | None] | None:
    """Return what makes a call of this method by its plan, which the call gets when it comes a second time.

    Each result has plans of its own, since the dispatcher changes what a guard sees. The method itself has to call it.
    """
    validate: Any = getattr(Calls, name, None)
    if (read := _READERS.get(validate)) is None:
        return None
    method = object()

    @held  # Or the error of a handler could be taken for one of the arguments.
    def repeat(group: Group, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work | None:
        if group.batches.open or in_flight_context() or profiler._is_profiler_enabled or is_thread_profiled():
            return MISS
        if kwargs:
            if read is _message or list(kwargs) != ["opts"]:
                return MISS
            args = (*args, kwargs["opts"])
        try:
            key, tensors, opts = read(method, args)
            fits, plan = group.plans.get(key, _UNSEEN)
            if fits is None or not fits(*tensors):
                plan = _learn(group, key, tensors, validate, args)
            if plan is None or (arguments := plan.arguments(tensors)) is None:
                return MISS
            if not plan.is_collective:
                is_async, waits = True, inside_send_or_recv(_OUR_FRAMES)
            elif opts.timeout > _NO_TIMEOUT or (HAS_CALL_CONFIG and getattr(opts, "config", None) is not None):
                return MISS
            else:
                waits = not (is_async := opts.asyncOp)
        except (AttributeError, TypeError, ValueError, IndexError, RuntimeError):
            return MISS  # An overload, or a mistake. Validation names it.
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
        if work is not None and not waits and plan.hook == "send" and inside_functional_op(_OUR_FRAMES):
            work.registered = tensors
        return work

    return repeat


class _Planner(Calls):
    """Validates a call and returns its operation, which is never issued."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def _call(self, operation: Operation, *_: Any) -> Operation:
        return operation

    _issue = _call  # type: ignore[assignment]


def _learn(group: Group, key: Hashable, tensors: Sequence[torch.Tensor], validate: Any, args: Any) -> Any:
    plans = group.plans
    if key not in plans:
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plans[key] = _UNSEEN
        return None
    if not all(map(_is_ordinary, tensors)) or not _has_only(torch._C._dispatch_tls_local_include_set(), _OF_THREADS):
        return None
    plan = group.plan_for(validate(_Planner(group), *args))
    if plan is not None and plan.tensor_count != len(tensors):  # Only the root's lists count.
        plan = None
    fits = _guard(*tensors) if tensors else partial(_guard(_NOTHING), _NOTHING)
    is_below_autograd = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
    plans[key] = _refusing_inference(fits) if is_below_autograd and plan and not plan.inference else fits, plan
    return plan


def _refusing_inference(fits: Callable[..., bool]) -> Callable[..., bool]:
    """Inside a kernel a tensor has the dispatch keys that it has in inference, so the guard cannot tell."""
    in_mode, is_inference = torch.is_inference_mode_enabled, torch.Tensor.is_inference
    return lambda *tensors: fits(*tensors) and not in_mode() and not any(map(is_inference, tensors))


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
