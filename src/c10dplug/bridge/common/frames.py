"""Every look at the stack: which of torch's functions has made a call, where its arguments do not say.

The check of torch's names cannot see these go wrong, so each has a canary in tests/test_frames.py.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from c10dplug.runtime.process.signals import in_backward_pass

_OURS = "c10dplug.bridge.", "c10dplug.runtime."
_SEND_AND_RECV = frozenset(inspect.unwrap(function).__code__ for function in (dist.send, dist.recv))


def inside_functional_op(depth: int = 1) -> bool:
    """Say whether the call comes from a functional collective, which registers the work itself."""
    frame = sys._getframe(depth)
    while frame.f_back is not None and _module(frame).startswith(_OURS):
        if frame.f_code.co_name == "to_our_group":  # The kernel of an eager collective.
            return False
        frame = frame.f_back
    return frame.f_code.co_filename == torch._ops.__file__


def inside_send_or_recv(depth: int = 1) -> bool:
    """Say whether torch's `send` or `recv` makes the call. Each calls `isend` or `irecv`, and then waits.

    The frames up to `depth` are known to be ours.
    """
    frame = sys._getframe(depth).f_back
    while frame is not None and (caller := frame.f_back) is not None:
        if caller.f_code in _SEND_AND_RECV:
            return True
        frame = caller if _module(frame).startswith(_OURS) else None
    return False


# The rest are about whatever called the function that asks.


def called_by_send_or_recv() -> bool:
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code in _SEND_AND_RECV


def called_by_a_backward_hook() -> bool:
    """Python code that runs in a backward pass, as a communication hook does. DDP's own C++ is not."""
    if not in_backward_pass():
        return False
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code.co_name != "_engine_run_backward"


def called_by_c10d() -> bool:
    """torch's own functions, or C++ beneath them."""
    caller = sys._getframe(1).f_back
    return caller is not None and _module(caller) == dist.distributed_c10d.__name__


def called_by(function: Callable[..., Any]) -> bool:
    """`function`, or C++ beneath it."""
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code is function.__code__


def called_by_inductors_fusion() -> bool:
    """The pass that fuses collectives with matrix products. A replacement asks this, so its patch is in between."""
    return _module(sys._getframe(3)) == "torch._inductor.fx_passes.micro_pipeline_tp"


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
