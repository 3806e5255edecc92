"""One rank's allocator. Its peers map the same segment, and work on its tensors where they lie."""

from __future__ import annotations

import bisect
import ctypes
import functools
import mmap
import os
import threading
import weakref
from collections import deque
from typing import Any, NamedTuple

import torch

from c10dplug_shm.calls import NOT_LENT
from c10dplug_shm.segments import Segment, may_grow_to, memory_bytes, out_of_space

_OFFSETS = 1 << 62
_MOST_MAPPINGS = 16_000  # A quarter of what Linux allows a process by default.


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


class Block(NamedTuple):
    start: int  # In the segment, or NOT_LENT for private memory.
    length: int


class Arena:
    """An ``Allocator`` over a segment that grows on demand. Only live tensors take memory and addresses.

    Where the segment would pass a limit of the process, tensors get private memory, and are staged like any other.
    """

    def __init__(self) -> None:
        self.segment, self._owner = Segment.create(), os.getpid()
        self._blocks: dict[int, Block] = {}  # Of the live tensors, by address.
        self._freed: deque[Block] = deque()  # Finalisers run at any time, so they must not wait for the lock.
        self._lock = threading.Lock()  # For the next two.
        self._gaps, self._live_bytes = Gaps(_OFFSETS), 0
        #: Set when the group has failed. A late peer may then write to the segment, so no new tensor lies there.
        self.is_retired = False

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if numel < 0:
            raise ValueError(f"cannot allocate {numel} elements")
        if numel == 0:
            return torch.empty(0, dtype=dtype, device="cpu")
        if os.getpid() != self._owner:
            raise RuntimeError("plug-shm cannot allocate in a forked child, which shares its parent's memory")
        length = numel * dtype.itemsize
        with self._lock:
            block = Block(self._find_room(length), length)
            self._live_bytes += length
        self._collect()
        try:
            address, private = self._obtain(block)
        except BaseException:
            self._release(block)
            raise
        self._blocks[address] = block
        memory: Any = (ctypes.c_char * length).from_address(address)  # The storage keeps it alive.
        memory.private = private
        weakref.finalize(memory, self._free, address).atexit = False
        return torch.frombuffer(memory, dtype=dtype)

    def owns(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu and tensor.layout is torch.strided and tensor.untyped_storage().data_ptr() in self._blocks

    def live_bytes(self) -> int:
        self._collect()
        return self._live_bytes

    def offset_of(self, tensor: torch.Tensor) -> int:
        """Return where the tensor starts in the segment, or NOT_LENT."""
        if not self._blocks:
            return NOT_LENT
        block = self._blocks.get(address := tensor.untyped_storage().data_ptr())
        return NOT_LENT if block is None or block.start == NOT_LENT else block.start + tensor.data_ptr() - address

    def _find_room(self, length: int) -> int:
        if length > memory_bytes() or (start := self._gaps.take(_whole_pages(length))) is None:
            raise out_of_space(length, "that is more than the host's memory")
        if not self.is_retired and len(self._blocks) < _MOST_MAPPINGS and may_grow_to(start + length):
            return start
        self._gaps.add(start, start + _whole_pages(length))
        return NOT_LENT

    def _obtain(self, block: Block) -> tuple[int, torch.Tensor | None]:
        """Return the block's address and, if it is private, what holds its memory."""
        if block.start == NOT_LENT:
            private = torch.empty(block.length, dtype=torch.uint8, device="cpu")
            return private.data_ptr(), private
        access, descriptor = mmap.PROT_READ | mmap.PROT_WRITE, self.segment.descriptor
        address = _libc().mmap(None, block.length, access, mmap.MAP_SHARED, descriptor, block.start)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(number := ctypes.get_errno(), f"cannot map {block.length} bytes: {os.strerror(number)}")
        try:
            self.segment.reserve(*block)
        except BaseException:
            _libc().munmap(address, block.length)
            raise
        return address, None

    def _free(self, address: int) -> None:
        block = self._blocks.pop(address)
        if block.start != NOT_LENT:
            if os.getpid() == self._owner:  # A forked child shares its parent's pages.
                # gVisor refuses this. The pages then stay, and serve later tensors.
                _libc().madvise(address, _whole_pages(block.length), mmap.MADV_REMOVE)
            _libc().munmap(address, block.length)
        self._release(block)

    def _release(self, block: Block) -> None:
        self._freed.append(block)
        self._collect()

    def _collect(self) -> None:
        """Turn what was freed into gaps, or leave that to the holder of the lock."""
        while self._freed and self._lock.acquire(blocking=False):
            try:
                while self._freed:
                    start, length = self._freed.popleft()
                    self._live_bytes -= length
                    if start != NOT_LENT:
                        self._gaps.add(start, start + _whole_pages(length))
            finally:
                self._lock.release()


@functools.cache
def _libc() -> ctypes.CDLL:
    """Python's own mmap would take a descriptor for each tensor."""
    libc, pointer, size, number = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype, libc.mmap.argtypes = pointer, (pointer, size, number, number, number, ctypes.c_long)
    libc.madvise.argtypes, libc.munmap.argtypes = (pointer, size, number), (pointer, size)
    return libc


def _whole_pages(length: int) -> int:
    return -(-length // mmap.PAGESIZE) * mmap.PAGESIZE
