"""The user's tensors as the flat, plain ones that hooks take: an alias where possible, and otherwise a copy.

Aliases come from ``Tensor.data``, so that writing to them is invisible to autograd, as with a native backend.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence

import torch

Then = Callable[[Callable[[], object]], None]


def dtypes_named(pattern: str) -> set[torch.dtype]:
    return {each for name, each in vars(torch).items() if isinstance(each, torch.dtype) and re.fullmatch(pattern, name)}


_NO_COPY_KERNEL = dtypes_named("u?int[1-7]")


def copyable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.dtype in _NO_COPY_KERNEL else tensor


def alias(tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor.is_conj() or tensor.is_neg():
        return None
    if tensor.stride() == (1,):
        return tensor.data
    return tensor.data.as_strided((tensor.numel(),), (1,)) if tensor.is_contiguous() else None


def aliases(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    flats = [flat for tensor in tensors if (flat := alias(tensor)) is not None]
    return flats if len(flats) == len(tensors) else None


def _span(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Return one alias of tensors that lie one after another in a buffer, as those of `chunk` do."""
    first = tensors[0]
    if len(tensors) == 1:
        return alias(first)
    start = end = first.data_ptr()
    for tensor in tensors:
        if tensor.data_ptr() != end or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            return None
        end += tensor.nbytes
    storage = first.untyped_storage()
    if not start or end > storage.data_ptr() + storage.nbytes():
        return None
    return first.data.as_strided(((end - start) // first.itemsize,), (1,))


def scratch_for(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    like = tensors[0]
    return torch.empty(sum([tensor.numel() for tensor in tensors]), dtype=like.dtype, device=like.device)


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Both are flat."""
    return -first.nbytes < first.data_ptr() - second.data_ptr() < second.nbytes


def are_apart(tensors: Sequence[torch.Tensor]) -> bool:
    """Each is taken to be contiguous."""
    spans = sorted([(tensor.data_ptr(), size) for tensor in tensors if (size := tensor.nbytes)])
    return all(start + size <= following for (start, size), (following, _) in itertools.pairwise(spans))


def _for_one_kernel(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """Only the CPU is sure to have the kernels that copy a whole list."""
    return aliases(tensors) if len(tensors) > 2 and tensors[0].is_cpu else None


def read(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's values, flat."""
    flat = alias(tensor)
    return join([tensor]) if flat is None else flat


def join(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return a flat copy of the tensors, one after another."""
    flat = scratch_for(tensors)
    if (flats := _for_one_kernel(tensors)) is not None:
        return torch.cat(flats, out=flat)
    for block, tensor in zip(flat.split_with_sizes([tensor.numel() for tensor in tensors]), tensors, strict=True):
        block.view(tensor.shape).copy_(tensor.data)
    return flat


def room(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return flat memory in which to produce the tensors' values. `deliver` then puts them in place."""
    flat = _span(tensors)
    return scratch_for(tensors) if flat is None else flat


def deliver(flat: torch.Tensor, tensors: Sequence[torch.Tensor], then: Then) -> None:
    if flat.data_ptr() == tensors[0].data_ptr():
        return

    def copy_back() -> None:
        counts = [tensor.numel() for tensor in tensors]
        if (flats := _for_one_kernel(tensors)) is not None:
            torch.split_with_sizes_copy(flat, counts, out=flats)
            return
        for block, tensor in zip(flat.split_with_sizes(counts), tensors, strict=True):
            tensor.data.copy_(block.view(tensor.shape))

    then(copy_back)


def source(tensors: Sequence[torch.Tensor], output: torch.Tensor | None, allowed_at: int | None = None) -> torch.Tensor:
    """Return the tensors' values, flat and clear of `output`, or else exactly at its element `allowed_at`."""
    flat = _span(tensors)
    if flat is None:
        return join(tensors)
    if output is None or not overlap(flat, output):
        return flat
    is_in_place = allowed_at is not None and flat.data_ptr() - output.data_ptr() == allowed_at * flat.itemsize
    return flat if is_in_place else flat.clone()
