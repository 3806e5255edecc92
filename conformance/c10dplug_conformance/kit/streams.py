"""Streams and graphs of a device, and inputs that show a missing dependency between streams."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from . import internals
from .call import Call
from .rank import Rank


@contextlib.contextmanager
def on_new_stream(rank: Rank) -> Iterator[None]:
    """Unlike the default stream, it is ordered with no other by accident."""
    module = torch.get_device_module(rank.device)
    with module.stream(module.Stream(rank.device)):
        yield


def produce_late(call: Call) -> None:
    """Blank the call's tensors, and queue their real values behind a long kernel."""
    tensors = [buffer.tensor for buffer in call.inputs + call.outputs]
    values = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.zero_()
    torch.get_device_module(call.rank.device).synchronize()
    internals.keep_busy(call.rank.device)
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


def graph_class(device: torch.device) -> Any:
    """Such as ``CUDAGraph``. None if the device has no graphs."""
    return getattr(torch.get_device_module(device), f"{device.type.upper()}Graph", None)
