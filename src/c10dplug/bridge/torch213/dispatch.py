"""Take c10d's operators to a plugin's group on torch 2.8 to 2.13, so that dispatch modes and traced graphs work.

Their stock kernels ask the group for a C++ backend, which a Python group lacks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from c10dplug.bridge.common import registry
from c10dplug.bridge.common.backend import Common
from c10dplug.bridge.common.work import Work
from c10dplug.bridge.torch213 import patches
from c10dplug.errors import UnsupportedError

_PYTHON, _PRE_DISPATCH = torch._C.DispatchKey.Python, torch._C.DispatchKey.PreDispatch


@dataclasses.dataclass
class Passage:
    """A call on its way through the dispatcher. It has the `arguments` of the group's method, if it began there."""

    arguments: Sequence[Any] | None
    in_flight: bool
    arrived: bool = False
    work: Work | None = None


class _Current(threading.local):
    passage: Passage | None = None


_current = _Current()


@contextlib.contextmanager
def through_dispatcher(arguments: Sequence[Any] | None) -> Iterator[Passage]:
    """Surround a call of ProcessGroup's own method, or without `arguments` of an operator."""
    outer = _current.passage
    try:
        _current.passage = Passage(arguments, arguments is not None and registry.in_flight_context())
        with registry.in_flight(False):  # The group registers the work, as it does outside a mode.
            yield _current.passage
    finally:
        _current.passage = outer


def to_our_group(stock: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Modes and tensor subclasses come first. The last of them calls the operator again, and so gets here."""
    names = _parameters(operator)
    given = dict(zip(names, args, strict=False)) | kwargs
    group = given.get("process_group")
    if isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    if not isinstance(group, Common):
        return stock(*args, **kwargs)
    tensors = tuple(given[name] for name in names[: names.index("process_group")])
    with contextlib.nullcontext(_current.passage) if _current.passage else through_dispatcher(None) as passage:
        if is_last_stop(tensors):
            with torch._C._DisableTorchDispatch(), registry.in_flight(passage.in_flight):
                work = _issue(group, patches.OPERATORS[operator._opname], tensors, given)
            passage.arrived, passage.work = True, work or Work.finished(group._group, tree_leaves(tensors[0]))
            boxed = passage.work.boxed()
            result = (tensors[0], boxed) if len(operator._schema.returns) == 2 else boxed
        else:
            result = stock(*args, **kwargs)
    if passage.work is not None and isinstance(boxed := tree_leaves(result)[-1], torch.ScriptObject):
        # A mode may keep what an operator returns, and C++ would not keep the Python half of a work alive.
        weakref.finalize(boxed, id, passage.work).atexit = False
    return result


def is_last_stop(arguments: Any) -> bool:
    """Say whether an operator's call has passed all modes and subclasses, and has data to move."""
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    if any(map(lacks_data, tensors)) or torch.overrides.has_torch_function(tensors):
        return False
    if torch._C._dispatch_tls_is_dispatch_key_excluded(_PYTHON):
        return True
    if torch._C._len_torch_dispatch_stack() or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH):
        return False
    return all(type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ for tensor in tensors)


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
    if _current.passage is None or _current.passage.arguments is None:
        raise UnsupportedError(f"torch {torch.__version__} does not tell a plugin this reduce op of a traced graph")
    ops = (getattr(argument, "reduceOp", argument) for argument in _current.passage.arguments)
    return next((op for op in ops if type(op) in (dist.ReduceOp, dist.ReduceOp.RedOpType)), dist.ReduceOp.SUM)
