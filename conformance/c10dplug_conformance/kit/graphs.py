"""Graphs of a device, whichever class it has for them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def new_graph(device: torch.device) -> Any:
    """None if the device has no graphs."""
    if own_class := getattr(torch.get_device_module(device), f"{device.type.upper()}Graph", None):
        return own_class()  # Such as CUDAGraph, which torch.accelerator.Graph does not serve.
    if hasattr(torch.accelerator, "Graph"):
        with contextlib.suppress(RuntimeError):
            return torch.accelerator.Graph()
    return None


@contextlib.contextmanager
def capturing(graph: Any, device: torch.device) -> Iterator[None]:
    if isinstance(graph, contextlib.AbstractContextManager):
        with torch.Stream(device), graph:
            yield
    else:
        with torch.get_device_module(device).graph(graph):
            yield
