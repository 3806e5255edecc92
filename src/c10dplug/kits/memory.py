"""A tensor's memory as Python's buffers take it."""

from __future__ import annotations

import ctypes

import torch


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return a writable view of a contiguous CPU tensor's bytes, for a socket or a file. It keeps the tensor alive.

    It takes every dtype. ``Tensor.numpy()`` does not, and leaves the user's storage unresizable for good.
    """
    if not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(
            f"bytes_of takes a contiguous CPU tensor, not one on {tensor.device} with strides {tensor.stride()}"
        )
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.tensor = tensor  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")
