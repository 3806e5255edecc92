"""The memory that a group shares, and the rounds in which its ranks use it.

In a round each rank writes to its own slot, all meet at the barrier, and each reads the others' slots. Rounds alternate
between two sets of slots. A set is written again only after the next barrier, which nobody reaches while still reading.
"""

from __future__ import annotations

import mmap
import os

import torch
import torch.distributed as dist

from c10dplug import GroupContext
from c10dplug_shm import barrier
from c10dplug_shm.arena import Arena
from c10dplug_shm.peers import Peers
from c10dplug_shm.segments import Segment

_GROUP_BYTES = 4 << 20  # For all slots, whatever the tensors.
_LARGEST_SLOT = 512 << 10  # A piece should still be in the cache when it is read.
_CACHED_VIEWS = 64


class Slots:
    """One slot for each rank, and beside each a few numbers."""

    def __init__(self, segment: Segment, start: int, ranks: int, slot_bytes: int) -> None:
        self._segment = segment
        stride = self.stride(ranks, slot_bytes)
        self._starts = [start + rank * stride for rank in range(ranks)]
        self.addresses = [segment.address + start for start in self._starts]
        self.notes = [memoryview(segment.map)[start + slot_bytes : start + stride].cast("q") for start in self._starts]
        self._views: dict[tuple[int, int, torch.dtype], list[torch.Tensor]] = {}

    @staticmethod
    def stride(ranks: int, slot_bytes: int) -> int:
        return _round_up(slot_bytes + 8 * ranks, mmap.PAGESIZE)

    def views(self, offset: int, count: int, dtype: torch.dtype) -> list[torch.Tensor]:
        """Return the same part of every rank's slot. `offset` is in bytes."""
        views = self._views.get((offset, count, dtype))
        if views is None:
            if len(self._views) == _CACHED_VIEWS:
                self._views.clear()
            views = [self._segment.view(start + offset, count, dtype) for start in self._starts]
            self._views[offset, count, dtype] = views
        return views


class Table:
    def __init__(self, context: GroupContext) -> None:
        rank, size = context.rank, context.size
        self.cell_bytes = max(64, min(_LARGEST_SLOT, _GROUP_BYTES // (2 * size)) // size // 64 * 64)
        self.slot_bytes = self.cell_bytes * size
        first_slot = _round_up(barrier.size_in_bytes(size), mmap.PAGESIZE)
        set_bytes = size * Slots.stride(size, self.slot_bytes)

        problem, mine = None, []
        try:
            self.arena = Arena()
            mine.append(self.arena.segment)
            if rank == 0:
                mine.append(shared := Segment.create(first_slot + 2 * set_bytes))
                shared.reserve(0, shared.size)
                barrier.initialise(shared.address, size)
        except (OSError, dist.DistBackendError) as error:
            problem = str(error)
        self.peers = Peers(context, problem)
        segments = {rank: mine, **self.peers.trade(mine, context.timeout.total_seconds())}
        self._rank, self._arenas, shared = rank, [segments[peer][0] for peer in range(size)], segments[0][1]

        self._current, self._other = (Slots(shared, first_slot + i * set_bytes, size, self.slot_bytes) for i in (0, 1))
        launched = os.environ.get("LOCAL_WORLD_SIZE", "")
        ranks_here = max(size, int(launched) if launched.isdecimal() else max(context.global_ranks) + 1)
        self.meet = barrier.Barrier(shared.address, rank, size, self.peers, ranks_here <= self.peers.cores).wait

    def next_round(self) -> Slots:
        """Return the slots to write to. Call `meet` before reading them."""
        self._current, self._other = self._other, self._current
        return self._current

    def in_place(self, tensor: torch.Tensor) -> list[torch.Tensor] | None:
        """Return every rank's tensor, if all came from the allocator. The ranks must meet again when they are done."""
        notes = self.next_round().notes
        notes[self._rank][0] = self.arena.offset_of(tensor)
        self.meet()
        offsets = [note[0] for note in notes]
        if min(offsets) < 0:
            return None
        return [arena.view(at, tensor.numel(), tensor.dtype) for arena, at in zip(self._arenas, offsets, strict=True)]


def _round_up(length: int, unit: int) -> int:
    return -(-length // unit) * unit
