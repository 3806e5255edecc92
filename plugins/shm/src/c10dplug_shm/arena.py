"""One rank's allocator. Its peers map the same segment, and read its tensors where they lie."""

from __future__ import annotations

import bisect
import ctypes
import mmap
import os
import threading
import weakref
from collections import deque

import torch

from c10dplug_shm.segments import FOLDER, Segment, out_of_space


class Gaps:
    """The free ranges of a segment. No call walks over them."""

    def __init__(self, size: int) -> None:
        self._stops: dict[int, int] = {}  # By start.
        self._starts: dict[int, int] = {}  # By stop.
        self._by_length: dict[int, set[int]] = {}
        self._lengths: list[int] = []  # Sorted and distinct, so a segment of n pages has at most sqrt(2n).
        self.add(0, size)

    def take(self, length: int) -> int | None:
        """Remove the beginning of the shortest gap that is long enough, and return its start."""
        if (index := bisect.bisect_left(self._lengths, length)) == len(self._lengths):
            return None
        start = self._by_length[self._lengths[index]].pop()
        if start + length < (stop := self._remove(start)):
            self.add(start + length, stop)
        return start

    def add(self, start: int, stop: int) -> None:
        if start in self._starts:
            self._remove(start := self._starts[start])
        if stop in self._stops:
            stop = self._remove(stop)
        self._stops[start], self._starts[stop] = stop, start
        if stop - start not in self._by_length:
            bisect.insort(self._lengths, stop - start)
        self._by_length.setdefault(stop - start, set()).add(start)

    def _remove(self, start: int) -> int:
        stop = self._stops.pop(start)
        del self._starts[stop]
        self._by_length[stop - start].discard(start)
        if not self._by_length[stop - start]:
            del self._by_length[stop - start], self._lengths[bisect.bisect_left(self._lengths, stop - start)]
        return stop


class Arena:
    """An ``Allocator`` over a sparse segment, which holds memory only under the tensors that are alive."""

    def __init__(self) -> None:
        status, memory = os.statvfs(FOLDER), os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self.segment = Segment.create(min(memory, status.f_blocks * status.f_frsize or memory))
        self.lent: list[int] = []  # Offsets that peers may be using. After a failed call that holds for good.
        self._lengths: dict[int, int] = {}  # Of the live tensors, by start.
        self._freed: deque[tuple[int, int]] = deque()  # Finalisers run at any time, so they must not wait for the lock.
        self._lock = threading.Lock()  # For the next two.
        self._gaps, self._live_bytes = Gaps(self.segment.size), 0
        self._address, self._owner = 0, os.getpid()

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if numel < 0:
            raise ValueError(f"cannot allocate {numel} elements")
        if numel == 0:
            return torch.empty(0, dtype=dtype, device="cpu")
        if os.getpid() != self._owner:
            raise RuntimeError("plug-shm cannot allocate in a forked child, which shares its parent's memory")
        length, self._address = numel * dtype.itemsize, self.segment.address
        with self._lock:
            start = self._find_room(length)
            self._lengths[start] = length
            self._live_bytes += length
        self._collect()
        try:
            self.segment.reserve(start, length)
        except BaseException:
            self._free(start)
            raise
        memory = (ctypes.c_char * length).from_buffer(self.segment.map, start)  # The storage keeps it alive.
        weakref.finalize(memory, self._free, start).atexit = False
        return torch.frombuffer(memory, dtype=dtype)

    def owns(self, tensor: torch.Tensor) -> bool:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            return False
        return tensor.untyped_storage().data_ptr() - self._address in self._lengths

    def live_bytes(self) -> int:
        self._collect()
        return self._live_bytes

    def offset_of(self, tensor: torch.Tensor) -> int:
        """Return where the tensor starts in the segment, or -1."""
        offset = tensor.data_ptr() - self._address
        return offset if self._address and 0 <= offset < self.segment.size else -1

    def _find_room(self, length: int) -> int:
        if (start := self._gaps.take(_whole_pages(length))) is None:
            raise out_of_space(length, "no gap is that large")
        return start

    def _free(self, start: int) -> None:
        length = self._lengths.pop(start)
        if os.getpid() == self._owner and not self._is_lent(start, length):  # A forked child shares its parent's pages.
            self.segment.map.madvise(mmap.MADV_REMOVE, start, _whole_pages(length))
        self._freed.append((start, length))
        self._collect()

    def _collect(self) -> None:
        """Turn what was freed into gaps, or leave that to the holder of the lock."""
        while self._freed and self._lock.acquire(blocking=False):
            try:
                while self._freed:
                    start, length = self._freed.popleft()
                    self._live_bytes -= length
                    if not self._is_lent(start, length):
                        self._gaps.add(start, start + _whole_pages(length))
            finally:
                self._lock.release()

    def _is_lent(self, start: int, length: int) -> bool:
        return any(start <= offset < start + length for offset in self.lent.copy())


def _whole_pages(length: int) -> int:
    return -(-length // mmap.PAGESIZE) * mmap.PAGESIZE
