"""Take c10d's operators to a plugin's group on torch 2.8 to 2.13, so that dispatch modes and traced graphs work.

Their stock kernels ask the group for a C++ backend, which a Python group lacks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from c10dplug.bridge import patches, registry
from c10dplug.bridge.common import Common
from c10dplug.bridge.patching import When
from c10dplug.bridge.work import Work
from c10dplug.errors import UnsupportedError

_AFTER_OURS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_METHODS = {
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "allgather_": "allgather",
    "_allgather_base_": "all_gather_single",
    "allgather_coalesced_": "allgather_coalesced",
    "allgather_into_tensor_coalesced_": "all_gather_single_coalesced",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_single_coalesced",
    "alltoall_": "alltoall",
    "alltoall_base_": "all_to_all_single",
    "gather_": "gather",
    "scatter_": "scatter",
    "barrier": "barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv_anysource",
}


@dataclasses.dataclass
class Passage:
    """A call of the group's method on its way through the dispatcher."""

    arguments: Sequence[Any]
    in_flight: bool
    arrived: bool = False
    work: Work | None = None


class _Current(threading.local):
    passage: Passage | None = None


_current = _Current()


@contextlib.contextmanager
def through_dispatcher(arguments: Sequence[Any]) -> Iterator[Passage]:
    """Surround a call of ProcessGroup's own method."""
    patches.apply(When.FIRST_MODE)
    outer = _current.passage
    try:
        _current.passage = Passage(arguments, registry.in_flight_context())
        with registry.in_flight(False):  # The kernel registers the work, as it does outside a mode.
            yield _current.passage
    finally:
        _current.passage = outer


def to_our_group(stock: None, operator: Any, group_position: int, keys: Any, *args: Any) -> Any:
    group, name = dist.ProcessGroup.unbox(args[group_position]), operator._schema.name.removeprefix("c10d::")
    tensors = args[:group_position]
    if not isinstance(group, Common) or name not in _METHODS or any(map(lacks_data, tree_leaves(tensors))):
        return operator.redispatch(keys & _AFTER_OURS, *args)
    given, passage = dict(zip(_parameters(operator), args, strict=False)), _current.passage
    with torch._C._DisableTorchDispatch(), registry.in_flight(passage is not None and passage.in_flight):
        work = _issue(group, _METHODS[name], tensors, given)
    if passage is not None:
        passage.arrived, passage.work = True, work
    boxed = _in_cpp(work, is_only_one=passage is None).boxed()
    return (args[0], boxed) if len(operator._schema.returns) == 2 else boxed


def lacks_data(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor) or tensor.is_meta


@functools.cache
def _parameters(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def _issue(group: Common, name: str, tensors: tuple[Any, ...], given: dict[str, Any]) -> Work | None:
    method = functools.partial(getattr(Common, name), group, *(() if name == "barrier" else tensors))
    if "tag" in given:
        return method(*(given[each] for each in ("dst", "src", "tag") if each in given))
    options: Any = c10d.ReduceOptions() if name == "reduce" else SimpleNamespace(device_ids=given.get("device_ids", ()))
    options.rootRank, options.asyncOp = given.get("root_rank", 0), given.get("async_op", given.get("asyncOp", True))
    options.timeout = timedelta(milliseconds=given.get("timeout", -1))
    if "reduce_op" in given:
        options.reduceOp = _reduce_op(given["reduce_op"])
    return method(*(given[each] for each in ("output_split_sizes", "input_split_sizes") if each in given), options)


def _reduce_op(boxed: Any) -> Any:
    """A boxed op hides the factor of PREMUL_SUM, and on torch 2.8 its kind too. The caller's arguments have both."""
    if hasattr(boxed, "op") and (kind := dist.ReduceOp.RedOpType(boxed.op())) != dist.ReduceOp.PREMUL_SUM:
        return kind
    if _current.passage is None:
        raise UnsupportedError(f"torch {torch.__version__} does not tell a plugin this reduce op of a traced graph")
    ops = (getattr(argument, "reduceOp", argument) for argument in _current.passage.arguments)
    return next((op for op in ops if type(op) in (dist.ReduceOp, dist.ReduceOp.RedOpType)), dist.ReduceOp.SUM)


def _in_cpp(work: Work | None, is_only_one: bool) -> Any:
    """A mode may keep what an operator returns, and C++ would not keep the Python half of a work alive."""
    if work is not None and is_only_one:
        return c10d._create_work_from_future(work.get_future())
    ended: torch.futures.Future[None] = torch.futures.Future()
    if work is None:
        ended.set_result(None)
    else:  # The work's own future would start the clock of a standing receive.
        work.operation.on_end(lambda: ended.set_result(None))
    return c10d._create_work_from_future(ended)
