"""Compares CPU tensors of any dtype, and says where they first differ."""

from __future__ import annotations

from dataclasses import dataclass

import torch

_SHOWN = 4


@dataclass(frozen=True)
class Difference:
    where: str
    expected: str
    observed: str


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """One row of bytes per element."""
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.dtype is torch.bool:  # Copying a bool would turn the byte 2 into 1.
        tensor = tensor.view(torch.uint8)
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype)
    dense.view(tensor.shape).copy_(tensor)
    return dense.view(torch.uint8).view(tensor.numel(), tensor.element_size())


def difference(observed: torch.Tensor, expected: torch.Tensor, tolerance: float = 0) -> Difference | None:
    """Floats compare by value, with NaN equal to NaN. Everything else compares by its bytes."""
    if (observed.dtype, observed.shape) != (expected.dtype, expected.shape):
        return Difference("", *(f"{tensor.dtype} of shape {tuple(tensor.shape)}" for tensor in (expected, observed)))
    observed_bytes, expected_bytes = raw_bytes(observed), raw_bytes(expected)
    if torch.equal(observed_bytes, expected_bytes):
        return None
    if expected.is_floating_point() or expected.is_complex():
        wide = torch.complex128 if expected.is_complex() else torch.float64
        observed, expected = observed.to(wide), expected.to(wide)
        wrong = ~torch.isclose(observed, expected, rtol=0, atol=tolerance, equal_nan=True).reshape(-1)
    else:
        wrong = (observed_bytes != expected_bytes).any(dim=1)
        if expected.dtype is torch.bool:
            observed, expected = observed_bytes, expected_bytes
    if not wrong.any():
        return None
    first = int(wrong.nonzero()[0])
    shown = (str(tensor.reshape(-1)[first : first + _SHOWN].tolist()) for tensor in (expected, observed))
    return Difference(f" ({int(wrong.sum())} of {len(wrong)} elements wrong, shown from element {first})", *shown)
