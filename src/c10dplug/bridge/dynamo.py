"""Keep torch.compile out of the framework, as it stays out of a backend in C++. Calls pay nothing for it."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

C = TypeVar("C", bound=type)
F = TypeVar("F", bound=Callable[..., Any])

_SKIP = eval_frame._FrameAction.SKIP


def hide(function: F) -> F:
    """Dynamo then neither traces into the function nor, after a graph break, compiles it or what it calls."""
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
    vars(function)["_torchdynamo_disable"] = True
    return function


def pass_over(function: F) -> F:
    """Dynamo may trace through the function, but does not compile it by itself."""
    strategy = eval_frame._FrameExecStrategy(_SKIP, eval_frame._FrameAction.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def hide_methods(cls: C) -> C:
    for member in vars(cls).values():
        if isinstance(function := member.fget if isinstance(member, property) else member, FunctionType):
            hide(function)
    return cls
