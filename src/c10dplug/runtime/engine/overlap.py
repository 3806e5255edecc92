"""Which operations in flight use the same memory."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch

from c10dplug.runtime.operation import Operation, Tensors

_MOST_WORK: Any = 10_000  # For numpy's exact test, beyond which two views count as overlapping.


class Region(NamedTuple):
    start: int
    stop: int
    layout: tuple[Any, ...] = ()  # Element size, shape and strides in bytes, unless it is contiguous.


class _Users:
    """The last writer of a region, and its readers since. Earlier users are ordered before these."""

    def __init__(self) -> None:
        self.writer: Operation | None = None
        self.readers: dict[Operation, None] = {}


class Overlaps:
    """An index whose cost follows the number of regions that lie across a new one, not the number in flight."""

    def __init__(self) -> None:
        self._users: dict[Region, _Users] = {}
        self._shelves: dict[int, list[Region]] = {}  # Sorted regions, by the bit length of their extent.
        self._regions: dict[Operation, list[Region]] = {}

    def add(self, operation: Operation) -> tuple[list[Operation], list[Operation]]:
        """Return the operations that write what it reads, and those that use what it writes."""
        writes = regions_of(operation.writes)
        # A collective in place waits for every user of its tensor anyway.
        reads = [] if operation.inputs is operation.writes and operation.is_collective else regions_of(operation.inputs)
        producers = [users.writer for region in reads for users in self._across(region) if users.writer]
        users_of_outputs = [
            each
            for region in writes
            for users in self._across(region)
            for each in (users.writer, *users.readers)
            if each
        ]
        for region in reads:
            self._enter(region).readers[operation] = None
        for region in writes:
            users = self._enter(region)
            users.writer, users.readers = operation, {}
        self._regions[operation] = reads + writes
        return producers, users_of_outputs

    def remove(self, operation: Operation) -> None:
        for region in self._regions.pop(operation, ()):
            if (users := self._users.get(region)) is None:
                continue
            users.readers.pop(operation, None)
            if users.writer is operation:
                users.writer = None
            if users.writer is None and not users.readers:
                del self._users[region]
                shelf = self._shelves[bits := (region.stop - region.start).bit_length()]
                del shelf[bisect.bisect_left(shelf, region)]
                if not shelf:
                    del self._shelves[bits]

    def _enter(self, region: Region) -> _Users:
        if (users := self._users.get(region)) is None:
            users = self._users[region] = _Users()
            bisect.insort(self._shelves.setdefault((region.stop - region.start).bit_length(), []), region)
        return users

    def _across(self, region: Region) -> Iterator[_Users]:
        for bits, shelf in self._shelves.items():
            first = bisect.bisect_left(shelf, (region.start - (1 << bits),))
            for other in shelf[first : bisect.bisect_left(shelf, (region.stop,), first)]:
                if other.stop > region.start and _share_bytes(region, other):
                    yield self._users[other]


def conflict(first: Operation, second: Operation) -> bool:
    """Say whether one writes memory that the other uses."""
    overlaps = Overlaps()
    overlaps.add(first)
    return any(overlaps.add(second))


def regions_of(tensors: Tensors) -> list[Region]:
    return [_region(tensor) for tensor in tensors if tensor.numel()]


def _region(tensor: torch.Tensor) -> Region:
    if tensor.is_sparse:  # Its memory is replaced, so the tensor itself stands for it.
        return Region(-id(tensor), 1 - id(tensor))
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return Region(start, start + tensor.nbytes)
    width, shape = tensor.itemsize, tuple(tensor.shape)
    strides = tuple(stride * width for stride in tensor.stride())
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return Region(start, start + last + width, (width, shape, strides))


def _share_bytes(first: Region, second: Region) -> bool:
    """The columns of a matrix interleave. Ordering them would deadlock a halo exchange."""
    if first == second or not (first.layout or second.layout):
        return True
    try:
        return bool(numpy.shares_memory(_outline(first), _outline(second), _MOST_WORK))
    except RuntimeError:
        return True


def _outline(region: Region) -> Any:
    """An array with the region's addresses. It is never read."""
    width, shape, strides = region.layout or (1, (region.stop - region.start,), (1,))
    interface = {
        "version": 3,
        "data": (region.start, True),
        "typestr": f"|V{width}",
        "shape": shape,
        "strides": strides,
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))
