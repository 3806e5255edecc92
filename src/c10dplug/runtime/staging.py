"""The user's tensors as the flat, plain ones that hooks take: an alias where possible, and otherwise a copy.

Aliases come from ``Tensor.data``, so that writing to them is invisible to autograd, as with a native backend.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

Then = Callable[[Callable[[], object]], None]


def alias(tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor.is_conj() or tensor.is_neg():
        return None
    if tensor.stride() == (1,):
        return tensor.data
    return tensor.data.as_strided((tensor.numel(),), (1,)) if tensor.is_contiguous() else None


def _blank(like: torch.Tensor, numel: int) -> torch.Tensor:
    return torch.empty(numel, dtype=like.dtype, device=like.device)


def read(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's values, flat."""
    flat = alias(tensor)
    return join([tensor]) if flat is None else flat


def join(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return a flat copy of the tensors, one after another."""
    counts = [tensor.numel() for tensor in tensors]
    flat = _blank(tensors[0], sum(counts))
    for block, tensor in zip(flat.split_with_sizes(counts), tensors, strict=True):
        block.view(tensor.shape).copy_(tensor.data)
    return flat


def room(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return flat memory in which to produce the tensors' values. `deliver` then puts them in place."""
    flat = alias(tensors[0]) if len(tensors) == 1 else None
    return _blank(tensors[0], sum(tensor.numel() for tensor in tensors)) if flat is None else flat


def deliver(flat: torch.Tensor, tensors: Sequence[torch.Tensor], then: Then) -> None:
    if len(tensors) == 1 and flat.data_ptr() == tensors[0].data_ptr():
        return

    def copy_back() -> None:
        for block, tensor in zip(flat.split_with_sizes([t.numel() for t in tensors]), tensors, strict=True):
            tensor.data.copy_(block.view(tensor.shape))

    then(copy_back)


def source(tensors: Sequence[torch.Tensor], output: torch.Tensor | None, allowed_at: int | None = None) -> torch.Tensor:
    """Return the tensors' values, flat and clear of `output`, or else exactly at its element `allowed_at`."""
    flat = alias(tensors[0]) if len(tensors) == 1 else None
    if flat is None:
        return join(tensors)
    if output is None:
        return flat
    offset = flat.data_ptr() - output.data_ptr()
    if -flat.nbytes < offset < output.nbytes and (allowed_at is None or offset != allowed_at * flat.element_size()):
        return flat.clone()
    return flat
