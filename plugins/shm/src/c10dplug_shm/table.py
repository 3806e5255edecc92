"""The memory that a group shares, and the rounds in which its ranks use it.

In a round each rank writes to its own slot, all meet at the barrier, and each reads the others' slots. Rounds alternate
between two sets of slots. A set is written again only after the next barrier, which nobody reaches while still reading.

Each rank also writes down which call it is in, and a meeting fails unless all wrote the same. So whatever a rank reads
after a meeting was written in that round, by a peer with the same sizes.
"""

from __future__ import annotations

import functools
import mmap
import os
from collections.abc import Sequence
from contextlib import closing

import torch

from c10dplug import GroupContext, ReduceOp
from c10dplug_shm import barrier
from c10dplug_shm.arena import Arena
from c10dplug_shm.peers import Peers
from c10dplug_shm.segments import Segment

_GROUP_BYTES = 4 << 20  # For all slots, whatever the tensors.
_LARGEST_SLOT = 512 << 10  # A piece should still be in the cache when it is read.
_CACHED_VIEWS = 64
_CALL_BYTES = 64  # A cache line, which the longest description fits.


@functools.lru_cache(maxsize=1024)
def describe(
    name: str, count: int | None, dtype: torch.dtype | None, op: ReduceOp | None = None, root: int | None = None
) -> bytes:
    """Spell out what the ranks must agree on. They compare these bytes, and an error quotes them."""
    data = None if dtype is None else str(dtype).replace("torch.", "" if count is None else f"{count} x ")
    details = data, op and op.name, None if root is None else f"root {root}"
    return f"{name}({', '.join(filter(None, details))})".encode().ljust(_CALL_BYTES)


class Slots:
    """For each rank its call, a note, its lengths in an all-to-all, and a slot."""

    def __init__(self, segment: Segment, start: int, rank: int, ranks: int, slot_bytes: int) -> None:
        self._segment, self.written = segment, b""
        self.calls = slice(start, start + ranks * _CALL_BYTES)
        self.my_call = slice(start + rank * _CALL_BYTES, start + (rank + 1) * _CALL_BYTES)
        first, stride = start + self._head_bytes(ranks), _round_up(slot_bytes, mmap.PAGESIZE)
        numbers, pairs = memoryview(segment.map)[self.calls.stop : first].cast("q"), ranks * ranks
        self.sent, self.expected = numbers[:pairs], numbers[pairs : 2 * pairs]  # At sender * ranks + receiver.
        self.notes = numbers[2 * pairs : 2 * pairs + ranks]
        self._starts = [first + peer * stride for peer in range(ranks)]
        self.addresses = [segment.address + start for start in self._starts]
        self._views: dict[tuple[int, int, torch.dtype], list[torch.Tensor]] = {}

    @classmethod
    def size_in_bytes(cls, ranks: int, slot_bytes: int) -> int:
        return cls._head_bytes(ranks) + ranks * _round_up(slot_bytes, mmap.PAGESIZE)

    @staticmethod
    def _head_bytes(ranks: int) -> int:
        return _round_up(ranks * (_CALL_BYTES + 8 * (2 * ranks + 1)), mmap.PAGESIZE)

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
        set_bytes = Slots.size_in_bytes(size, self.slot_bytes)

        self.peers = Peers(context)
        with self.peers.joining(context) as undo:
            self.arena = Arena()
            mine = [undo.enter_context(closing(self.arena.segment))]
            if rank == 0:
                mine.append(shared := undo.enter_context(closing(Segment.create(first_slot + 2 * set_bytes))))
                shared.reserve(0, shared.size)
                barrier.initialise(shared.address, size)
            segments = self.peers.trade(mine, undo)
            shared = segments[0][1]
            address = shared.address  # Mapping takes a descriptor.
        self._rank, self._size, self._names = rank, size, context.global_ranks
        self._arenas, self._map = [segments[peer][0] for peer in range(size)], shared.map

        self.call = b""  # From `describe`. Each collective sets it before its first round.
        self._current, self._other = (
            Slots(shared, first_slot + i * set_bytes, rank, size, self.slot_bytes) for i in (0, 1)
        )
        launched = os.environ.get("LOCAL_WORLD_SIZE", "")
        ranks_here = max(size, int(launched) if launched.isdecimal() else max(context.global_ranks) + 1)
        self._wait = barrier.Barrier(address, rank, size, self.peers, ranks_here <= self.peers.cores).wait

    def next_round(self) -> Slots:
        """Return the slots to write to. Call `meet` before reading them."""
        self._current, self._other = self._other, self._current
        return self._current

    def meet(self) -> None:
        """Wait for every rank, and raise unless all are in the same call. Once in each round."""
        slots, call = self._current, self.call
        if call is not slots.written:  # A write would take the line out of every peer's cache.
            self._map[slots.my_call] = slots.written = call
        self._wait()
        if self._map[slots.calls] != call * self._size:
            raise _disagreement(self._map[slots.calls], self._names)

    def in_place(self, tensor: torch.Tensor) -> list[torch.Tensor] | None:
        """Return every rank's tensor, if all came from the allocator. Call `give_back` when done with them."""
        notes = self.next_round().notes
        notes[self._rank] = self.arena.lent = self.arena.offset_of(tensor)
        self.meet()
        if min(notes) < 0:
            self.arena.lent = -1
            return None
        return [arena.view(at, tensor.numel(), tensor.dtype) for arena, at in zip(self._arenas, notes, strict=True)]

    def give_back(self) -> None:
        self._wait()
        self.arena.lent = -1


def _disagreement(calls: bytes, names: Sequence[int]) -> Exception:
    callers: dict[str, list[str]] = {}
    for start, name in zip(range(0, len(calls), _CALL_BYTES), names, strict=True):
        callers.setdefault(calls[start : start + _CALL_BYTES].decode().rstrip(), []).append(str(name))
    parts = (f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)} called {call}" for call, ranks in callers.items())
    return ValueError(f"the ranks disagree: {'; '.join(parts)}")


def _round_up(length: int, unit: int) -> int:
    return -(-length // unit) * unit
