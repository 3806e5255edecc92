"""Tensors in memory from a C library's ``MemAlloc``."""

from __future__ import annotations

import ctypes
import weakref

import torch

from c10dplug.devices import on_device
from c10dplug.kits.binding import Binding


class LibraryAllocator:
    """An ``Allocator``. It holds no communicator, so its tensors can outlive their group."""

    def __init__(self, binding: Binding, device: torch.device, streams: bool) -> None:
        self._binding, self._device, self._streams = binding, device, streams
        self._sizes: dict[int, int] = {}

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        size, pointer = numel * dtype.itemsize, ctypes.c_void_p()
        if not 0 <= size < 2**63:  # ctypes would wrap it around.
            raise ValueError(f"cannot allocate {numel} elements of {dtype}")
        with on_device(self._device):
            self._binding.call("MemAlloc", ctypes.byref(pointer), max(size, 1))
        address = pointer.value or 0
        self._sizes[address] = size
        storage = torch._C._construct_storage_from_data_pointer(address, self._device, size)
        # torch keeps a storage's Python object for as long as any tensor uses the storage.
        weakref.finalize(storage, self._free, address).atexit = False
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, 0, (numel,), (1,))

    def owns(self, tensor: torch.Tensor) -> bool:
        dense = tensor.layout is torch.strided and tensor.device == self._device
        return dense and tensor.untyped_storage().data_ptr() in self._sizes

    def live_bytes(self) -> int:
        return sum(list(self._sizes.values()))

    def _free(self, address: int) -> None:
        del self._sizes[address]
        with on_device(self._device):
            if self._streams:  # No caching allocator knows which streams still use this memory.
                torch.get_device_module(self._device.type).synchronize()
            self._binding.call("MemFree", address)
