"""Which of torch's functions has made a call, where its arguments do not say."""

from __future__ import annotations

import inspect
import sys
from types import FrameType

import torch
import torch.distributed as dist

_OUR_PACKAGES = frozenset({__package__, "c10dplug.runtime", "c10dplug.runtime.process"})
_SEND_AND_RECV = frozenset(inspect.unwrap(function).__code__ for function in (dist.send, dist.recv))


def inside_functional_op() -> bool:
    """Say whether the call comes from a functional collective, which registers the work itself."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        if frame.f_code.co_name == "to_our_group":  # The kernel of an eager collective.
            return False
        frame = frame.f_back
    return frame.f_code.co_filename == torch._ops.__file__


def inside_send_or_recv() -> bool:
    """Say whether torch's `send` or `recv` makes the call. Each calls `isend` or `irecv`, and then waits."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__package__") in _OUR_PACKAGES:
        frame = frame.f_back
    return frame is not None and frame.f_back is not None and frame.f_back.f_code in _SEND_AND_RECV


def waits_inside_send_or_recv() -> bool:
    """Say whether it was torch's `send` or `recv` that called the caller."""
    frame = sys._getframe(1).f_back
    return frame is not None and frame.f_code in _SEND_AND_RECV
