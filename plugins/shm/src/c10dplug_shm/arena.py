"""One rank's allocator. Its peers map the same segment, and read its tensors where they lie."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
import weakref

import torch

from c10dplug_shm.segments import FOLDER, Segment, out_of_space


class Arena:
    """An ``Allocator`` over a sparse segment, which holds memory only under the tensors that are alive."""

    def __init__(self) -> None:
        status, memory = os.statvfs(FOLDER), os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self.segment = Segment.create(min(memory, status.f_blocks * status.f_frsize or memory))
        self._lengths: dict[int, int] = {}  # By start. Finalisers remove entries at any time, so they take no lock.
        self._allocating = threading.Lock()
        self._address, self._owner = 0, os.getpid()

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if numel < 0:
            raise ValueError(f"cannot allocate {numel} elements")
        if numel == 0:
            return torch.empty(0, dtype=dtype, device="cpu")
        length = numel * dtype.itemsize
        with self._allocating:
            start = self._find_room(length)
            self.segment.reserve(start, length)
            self._lengths[start], self._address = length, self.segment.address
        memory = (ctypes.c_char * length).from_buffer(self.segment.map, start)  # The storage keeps it alive.
        weakref.finalize(memory, self._free, start).atexit = False
        return torch.frombuffer(memory, dtype=dtype)

    def owns(self, tensor: torch.Tensor) -> bool:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            return False
        return tensor.untyped_storage().data_ptr() - self._address in self._lengths

    def live_bytes(self) -> int:
        return sum(self._lengths.copy().values())

    def offset_of(self, tensor: torch.Tensor) -> int:
        """Return where the tensor starts in the segment, or -1."""
        offset = tensor.data_ptr() - self._address
        return offset if self._address and 0 <= offset < self.segment.size else -1

    def _find_room(self, length: int) -> int:
        candidate = 0
        for start, taken in sorted(self._lengths.copy().items()):
            if candidate + length <= start:
                break
            candidate = start + _whole_pages(taken)
        if candidate + length > self.segment.size:
            raise out_of_space(length, "no gap is that large")
        return candidate

    def _free(self, start: int) -> None:
        if os.getpid() == self._owner:  # A forked child shares the pages with its parent.
            self.segment.map.madvise(mmap.MADV_REMOVE, start, _whole_pages(self._lengths[start]))
        del self._lengths[start]


def _whole_pages(length: int) -> int:
    return -(-length // mmap.PAGESIZE) * mmap.PAGESIZE
