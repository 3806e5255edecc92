"""Tensors in memory from a C library's ``MemAlloc``."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import math
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from c10dplug.devices import accelerator_of, on_device
from c10dplug.kits.binding import Binding
from c10dplug.runtime.process import captures
from c10dplug.runtime.process.threads import Recurring, wait_until

_LEAST_BYTES = 512
_PAGE_BYTES = 2 << 20  # What the smallest block may cost, as with ncclMemAlloc.
# How far the host may run ahead of the device: so many bytes in all or, beyond those, so many blocks of each size.
_SPARE_BYTES, _SPARE_BLOCKS = 1 << 30, 4
_PATIENCE_SECONDS = 1.0  # After which a stream may be stuck in an operation that needs this thread to go on.


class LibraryAllocator:
    """An ``Allocator``. It holds no communicator, so its tensors can outlive their group."""

    def __init__(self, binding: Binding, device: torch.device, streams: bool) -> None:
        self._blocks, self._device, self._streams = _blocks_of(binding, device, streams), device, streams
        self._sizes: dict[int, int] = {}  # By the id of the storage.

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if not 0 <= (size := numel * dtype.itemsize) < 2**62:  # ctypes would wrap it around.
            raise ValueError(f"cannot allocate {numel} elements of {dtype}")
        with on_device(self._device):  # Asking opens the current device, which may be another rank's.
            accelerator = accelerator_of(self._device) if self._streams else None
            is_in_graph = accelerator is not None and accelerator.is_capturing(accelerator.current_stream())
        if (address := self._blocks.take(size, is_in_graph)) is None:
            storage: Any = torch.empty(size, dtype=torch.uint8, device=self._device).untyped_storage()
        else:
            storage = torch._C._construct_storage_from_data_pointer(address, self._device, size)
        self._sizes[id(storage)] = size
        to_give_back = None if is_in_graph else address  # Nothing tells us of the last replay.
        # torch keeps a storage's Python object for as long as any tensor uses the storage.
        weakref.finalize(storage, self._free, id(storage), to_give_back).atexit = False
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, 0, (numel,), (1,))

    def owns(self, tensor: torch.Tensor) -> bool:
        dense = tensor.layout is torch.strided and tensor.device == self._device
        return dense and id(tensor.untyped_storage()) in self._sizes

    def live_bytes(self) -> int:
        return sum(list(self._sizes.values()))

    def empty_cache(self) -> None:
        """Give the library back the freed blocks that the device has done with."""
        self._blocks.release(_PATIENCE_SECONDS)

    def _free(self, storage: int, address: int | None) -> None:
        size = self._sizes.pop(storage)
        if address is not None:
            self._blocks.give_back(size, address)


class _Blocks:
    """Kernels may still use a block that the host has freed, so it rests until a helper has synchronised the device.

    Events would not do: nothing tells us which streams have used a block, as `record_stream` reaches only torch's own
    allocators. And a free takes no lock and wakes no helper, since the garbage collector can make one at any point.
    """

    def __init__(self, binding: Binding, device: torch.device, streams: bool) -> None:
        self._binding, self._device, self._streams = binding, device, streams
        # Both by size. Only the helper takes from the first.
        self._resting: dict[int, collections.deque[int]] = collections.defaultdict(collections.deque)
        self._ready: dict[int, list[int]] = collections.defaultdict(list)
        self._reclaiming, self._synchronising_since = Recurring(self._reclaim), math.inf

    def take(self, size: int, is_in_graph: bool) -> int | None:
        """Return None if too many blocks are resting, as they do for as long as any stream is stuck."""
        if not self._streams:
            return self._allocate(max(size, 1))
        ready = self._ready[size := _rounded(size)]
        if not is_in_graph:
            self._catch_up(_PATIENCE_SECONDS, lambda: ready or not self._has_too_many(size))
        with contextlib.suppress(IndexError):
            return ready.pop()
        if is_in_graph:
            return self._allocate(size)
        if self._has_too_many(size):
            return None
        for patience in 0, math.inf:
            with contextlib.suppress(dist.DistBackendError):
                return self._allocate(size)
            self.release(patience)
        return self._allocate(size)

    def give_back(self, size: int, address: int) -> None:
        if self._streams:
            self._resting[_rounded(size)].append(address)
        else:
            self._call("MemFree", address)

    def release(self, patience: float) -> None:
        if patience:
            self._catch_up(patience)
        with _outside_captures() as is_outside:
            for addresses in self._ready.copy().values():
                with contextlib.suppress(IndexError):
                    while is_outside:
                        self._call("MemFree", addresses.pop())

    def _has_too_many(self, size: int) -> bool:
        if len(self._resting[size]) < _SPARE_BLOCKS:
            return False
        kept = [*self._resting.copy().items(), *self._ready.copy().items()]
        return sum(max(each, _PAGE_BYTES) * len(addresses) for each, addresses in kept) >= _SPARE_BYTES

    def _catch_up(self, patience: float, suffices: Callable[[], object] = bool) -> None:
        """Have the resting blocks made ready, and wait for that, unless a synchronisation outlasts `patience`."""
        if any(self._resting.copy().values()):
            has_run = self._reclaiming.wake()
            wait_until(lambda: suffices() or has_run() or time.monotonic() - self._synchronising_since > patience)

    def _reclaim(self) -> None:
        counts = {size: len(addresses) for size, addresses in self._resting.copy().items() if addresses}
        with _outside_captures() as is_outside:
            if not counts or not is_outside:
                return
            self._synchronising_since = time.monotonic()
            try:
                with on_device(self._device):
                    getattr(torch.get_device_module(self._device), "synchronize", torch.accelerator.synchronize)()
            finally:
                self._synchronising_since = math.inf
        for size, count in counts.items():
            self._ready[size].extend([self._resting[size].popleft() for _ in range(count)])

    def _allocate(self, size: int) -> int:
        self._call("MemAlloc", ctypes.byref(pointer := ctypes.c_void_p()), size)
        return pointer.value or 0

    def _call(self, name: str, *args: Any) -> None:
        with on_device(self._device):
            self._binding.call(name, *args)


_blocks_of = functools.cache(_Blocks)


def _outside_captures() -> contextlib.AbstractContextManager[bool]:
    """It names no device, since even a thread that may query events must not synchronise during a capture."""
    return captures.kept_still("")


def _rounded(size: int) -> int:
    """Eight sizes for each power of two, so that tensors whose sizes vary share blocks."""
    step = max(_LEAST_BYTES, 1 << size.bit_length() >> 4)
    return max(-(-size // step), 1) * step
