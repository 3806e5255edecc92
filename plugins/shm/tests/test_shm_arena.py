"""The allocator, without a group."""

import mmap
import os
import random
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from c10dplug_shm.arena import Arena
from ranks import run_ranks

PAGE = mmap.PAGESIZE


def traced(call, on_line):
    """Make the call, and run `on_line` before each line of the allocator."""

    def trace(frame, event, _):
        if frame.f_globals.get("__name__") != Arena.__module__:
            return None
        if event == "line":
            on_line()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        return call()
    finally:
        sys.settrace(previous)


def work_beside(count, fragmented):
    """Count the lines that one tensor's life runs, and its scratch memory, which reveals a copy or a sort."""
    arena, lines = Arena(), []
    kept = [arena.allocate(1, torch.uint8) for _ in range(count)]
    if fragmented:
        del kept[::2]

    def live():
        tensor = arena.allocate(PAGE + 1, torch.uint8)
        assert arena.owns(tensor)
        assert arena.live_bytes() == len(kept) + PAGE + 1

    traced(live, lambda: lines.append(None))
    peaks = []
    for _ in range(3):  # One of them may happen to grow a table.
        tracemalloc.start()
        live()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return len(lines), min(peaks)


@pytest.mark.parametrize("fragmented", [False, True])
def test_work_does_not_grow_with_the_live_tensors(fragmented):
    (few_lines, few_bytes), (lines, scratch) = work_beside(20, fragmented), work_beside(2000, fragmented)
    assert lines == few_lines
    assert scratch < few_bytes + 2000


def assert_is_one_gap(arena):
    assert arena.live_bytes() == os.fstat(arena.segment.descriptor).st_blocks == 0
    assert arena._find_room(arena.segment.size + PAGE) == 0


def churn(arena, seed):
    chance, kept = random.Random(seed), []
    for _ in range(1000):
        value = chance.randrange(1, 256)
        kept.append((arena.allocate(chance.randrange(1, 5 * PAGE), torch.uint8).fill_(value), value))
        while len(kept) > chance.randrange(20, 60):
            tensor, value = kept.pop(chance.randrange(len(kept)))
            assert tensor.eq(value).all()


def test_threads_get_memory_of_their_own_and_gaps_merge():
    arena = Arena()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, [arena] * 4, range(4)))
    assert_is_one_gap(arena)


def test_finalisers_and_queries_may_run_inside_any_call():
    arena = Arena()
    doomed = [arena.allocate(PAGE, torch.uint8) for _ in range(300)]
    random.Random(0).shuffle(doomed)

    def interrupt():
        if doomed:
            assert arena.owns(doomed.pop())
            assert arena.live_bytes() >= len(doomed) * PAGE

    kept = []
    while doomed:
        traced(lambda: kept.append(arena.allocate(2 * PAGE, torch.uint8).fill_(len(kept))), interrupt)
        traced(lambda: doomed and doomed.pop() is None, interrupt)
    assert all(tensor.eq(index).all() for index, tensor in enumerate(kept))
    assert arena.live_bytes() == len(kept) * 2 * PAGE
    kept.clear()
    assert_is_one_gap(arena)


def test_failed_allocation_gives_its_room_back(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    arena = Arena()
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(dist.DistBackendError, match="No space left"):
        arena.allocate(1, torch.uint8)
    assert_is_one_gap(arena)


def _allocate_in_a_child(rank):
    arena = Arena()
    if (child := os.fork()) == 0:
        try:
            arena.allocate(1, torch.uint8)
        except RuntimeError as error:
            os._exit("forked" not in str(error))
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_forked_child_cannot_take_its_parents_room():
    run_ranks(_allocate_in_a_child, size=1, backend=None)
