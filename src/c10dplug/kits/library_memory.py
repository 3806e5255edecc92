"""Tensors in memory from a C library's ``MemAlloc``."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist

from c10dplug.devices import accelerator_of, on_device
from c10dplug.kits.binding import Binding

_LEAST_BYTES = 512


class LibraryAllocator:
    """An ``Allocator``. It holds no communicator, so its tensors can outlive their group."""

    def __init__(self, binding: Binding, device: torch.device, streams: bool) -> None:
        self._blocks, self._device, self._streams = _blocks_of(binding, device), device, streams
        self._sizes: dict[int, int] = {}

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if not 0 <= (size := numel * dtype.itemsize) < 2**62:  # ctypes would wrap it around.
            raise ValueError(f"cannot allocate {numel} elements of {dtype}")
        with on_device(self._device):  # Asking opens the current device, which may be another rank's.
            stream = accelerator_of(self._device).current_stream() if self._streams else None
            is_in_graph = stream is not None and accelerator_of(self._device).is_capturing(stream)
        address = self._blocks.take(stream, size)
        self._sizes[address] = size
        storage = torch._C._construct_storage_from_data_pointer(address, self._device, size)
        # torch keeps a storage's Python object for as long as any tensor uses the storage.
        weakref.finalize(storage, self._free, address, stream, is_in_graph).atexit = False
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, 0, (numel,), (1,))

    def owns(self, tensor: torch.Tensor) -> bool:
        dense = tensor.layout is torch.strided and tensor.device == self._device
        return dense and tensor.untyped_storage().data_ptr() in self._sizes

    def live_bytes(self) -> int:
        return sum(list(self._sizes.values()))

    def empty_cache(self) -> None:
        """Give the library back the freed blocks whose streams are idle."""
        self._blocks.release(waits=False)

    def _free(self, address: int, stream: torch.Stream | None, is_in_graph: bool) -> None:
        size = self._sizes.pop(address)
        if not is_in_graph:  # Nothing tells us of the last replay.
            self._blocks.give_back(stream, size, address)


class _Blocks:
    """Kernels may still use a block that the host has freed. As in torch's caching allocators, only the stream that it
    was allocated on gets it again, so nothing has to wait.

    It has no lock, since the garbage collector can give a block back at any point.
    """

    def __init__(self, binding: Binding, device: torch.device) -> None:
        self._binding, self._device = binding, device
        self._free: dict[tuple[torch.Stream, int], list[int]] = collections.defaultdict(list)

    def take(self, stream: torch.Stream | None, size: int) -> int:
        if stream is None:
            return self._allocate(max(size, 1))
        with contextlib.suppress(IndexError):
            return self._free[stream, _rounded(size)].pop()
        try:
            return self._allocate(_rounded(size))
        except dist.DistBackendError:
            self.release(waits=True)
            return self._allocate(_rounded(size))

    def give_back(self, stream: torch.Stream | None, size: int, address: int) -> None:
        if stream is None:
            self._call("MemFree", address)
        else:
            self._free[stream, _rounded(size)].append(address)

    def release(self, waits: bool) -> None:
        for (stream, _), addresses in self._free.copy().items():
            with contextlib.suppress(IndexError), on_device(self._device):
                while True:
                    address = addresses.pop()  # First, so that the stream is asked about all its uses.
                    if waits:
                        stream.synchronize()
                    elif not stream.query():
                        addresses.append(address)
                        break
                    self._call("MemFree", address)

    def _allocate(self, size: int) -> int:
        self._call("MemAlloc", ctypes.byref(pointer := ctypes.c_void_p()), size)
        return pointer.value or 0

    def _call(self, name: str, *args: Any) -> None:
        with on_device(self._device):
            self._binding.call(name, *args)


_blocks_of = functools.cache(_Blocks)


def _rounded(size: int) -> int:
    """Eight sizes for each power of two, so that tensors whose sizes vary share blocks."""
    step = max(_LEAST_BYTES, 1 << size.bit_length() >> 4)
    return max(-(-size // step), 1) * step
