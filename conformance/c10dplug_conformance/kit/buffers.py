"""Tensors in a chosen memory layout, set among guard cells that show a write outside the view."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from . import internals

#: "unaligned" is contiguous but starts one element in; "columns" is a slice of wider rows.
STRIDED_LAYOUTS = ("unaligned", "transposed", "stepped", "columns", "channels_last")

#: Gives that many bytes on the device.
Allocate = Callable[[int], torch.Tensor]

_GUARD_BYTES = 64
_GUARD, _POISON = 0xA5, 0x5B
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def poison(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    count = torch.Size(shape).numel()
    return torch.full((count * dtype.itemsize,), _POISON, dtype=torch.uint8).view(dtype).view(tuple(shape))


class Buffer:
    """``tensor`` is on the device and holds ``values``. For "expanded" they have to be equal along the last axis.

    Only a "whole" one has no guards, and is all of its storage.
    """

    def __init__(
        self,
        values: torch.Tensor,
        device: torch.device,
        layout: str = "contiguous",
        unaligned: bool = False,
        allocate: Allocate | None = None,
    ) -> None:
        self._dtype, self._shape = values.dtype, values.shape
        self._strides = _strides(values.shape, layout)
        guard = 0 if layout == "whole" else _GUARD_BYTES
        self._offset = guard // values.element_size() + (unaligned or layout == "unaligned")
        # Room for the whole shape even if it is expanded, so that a backend that ignores strides hits only guards.
        reach = max(values.numel(), 1 + sum((n - 1) * s for n, s in zip(values.shape, self._strides, strict=True)))
        size = (self._offset + reach) * values.element_size() + guard
        self._initial = torch.full((size,), _GUARD, dtype=torch.uint8)
        self._expanded = layout == "expanded"
        self._store(self._initial, _lazy(values, layout).resolve_conj().resolve_neg())

        #: All its bytes on the device, guards included.
        self.memory = allocate(size).copy_(self._initial) if allocate else self._initial.to(device, copy=True)
        view = self.memory.view(values.dtype).as_strided(values.shape, self._strides, self._offset)
        self.tensor = _lazy(view, layout).detach().requires_grad_(layout == "requires_grad")

    def is_untouched(self) -> bool:
        return torch.equal(self.memory.cpu(), self._initial)

    def damaged_guard_bytes(self) -> int:
        memory = self.memory.to("cpu", copy=True)
        self._cells(memory).copy_(self._cells(self._initial))
        return 0 if torch.equal(memory, self._initial) else int((memory != self._initial).sum())

    def _store(self, memory: torch.Tensor, values: torch.Tensor) -> None:
        bits = values.view(_INTEGER_OF_SIZE[values.element_size()])
        self._cells(memory).copy_(bits[..., :1] if self._expanded else bits)

    def _cells(self, memory: torch.Tensor) -> torch.Tensor:
        """The view's cells, as integers, which every dtype can be copied as."""
        cells = memory.view(_INTEGER_OF_SIZE[self._dtype.itemsize]).as_strided(self._shape, self._strides, self._offset)
        return cells[..., :1] if self._expanded else cells


def _lazy(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "conjugate":
        return tensor.conj()
    return internals.negative_view(tensor) if layout == "negative" else tensor


def _strides(shape: torch.Size, layout: str) -> list[int]:
    fastest_first = list(reversed(range(len(shape))))
    if layout == "transposed":
        fastest_first.reverse()
    elif layout == "channels_last":
        fastest_first = [1, 3, 2, 0]
    strides, step = [0] * len(shape), 2 if layout == "stepped" else 1
    for axis in fastest_first[1:] if layout == "expanded" else fastest_first:
        strides[axis] = step
        step *= max(shape[axis], 1) + (2 if layout == "columns" else 0)
    return strides
