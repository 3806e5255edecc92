"""Ranks that make different calls all get an error that names the calls, and no tensor changes."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from c10dplug import backend_of
from ranks import run_ranks

SMALL, LARGE, LARGER = 6, 60_000, 240_000  # The last two are read in place, or else pass in one piece and in several.
REDUCTIONS, ROOTED = ("all_reduce", "reduce", "reduce_scatter"), ("broadcast", "reduce", "gather", "scatter")
SIZED = ("all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "gather", "scatter")


class Caller:
    """Makes calls in a group of its own, with a guard on each side of every tensor."""

    def __init__(self, shared):
        self.group, self.shared, self.buffers = dist.new_group(), shared, []

    def tensor(self, count, dtype):
        allocate = backend_of(self.group).allocate_tensor if self.shared else torch.empty
        buffer = allocate(count + 2 * LARGE, dtype=dtype).fill_(value := 1 + dist.get_rank() + 10 * len(self.buffers))
        self.buffers.append((buffer, value))
        return buffer[LARGE:-LARGE]

    def is_untouched(self):
        return all(buffer.eq(value).all() for buffer, value in self.buffers)

    def call(self, name, count=SMALL, dtype=torch.int32, op=ReduceOp.SUM, root=0):
        group, size = self.group, self.group.size()
        one, many = self.tensor(count, dtype), self.tensor(count * size, dtype)
        blocks = list(many.chunk(size)) if dist.get_rank() == root else None
        {
            "all_reduce": lambda: dist.all_reduce(one, op, group),
            "reduce": lambda: dist.reduce(one, root, op, group),
            "reduce_scatter": lambda: dist.reduce_scatter(one, list(many.chunk(size)), op, group),
            "broadcast": lambda: dist.broadcast(one, root, group),
            "all_gather": lambda: dist.all_gather(list(many.chunk(size)), one, group),
            "gather": lambda: dist.gather(one, blocks, root, group),
            "scatter": lambda: dist.scatter(one, blocks, root, group),
            "all_to_all": lambda: dist.all_to_all_single(many, self.tensor(count * size, dtype), group=group),
            "barrier": lambda: dist.barrier(group),
        }[name]()


def disagreements():
    """Yield the others' call, the last rank's call, and a part of the description of each."""
    for name in SIZED:
        for ours, theirs in ((SMALL, 2 * SMALL), (LARGE, SMALL), (LARGER, LARGE)):
            yield (
                {"name": name, "count": ours},
                {"name": name, "count": theirs},
                f"{name}({ours} x",
                f"{name}({theirs} x",
            )
    for count in (SMALL, LARGE):
        for names, change, ours, theirs in (
            ((*SIZED, "all_to_all"), {"dtype": torch.float32}, "int32", "float32"),
            (REDUCTIONS, {"op": ReduceOp.MAX}, "SUM", "MAX"),
            (ROOTED, {"root": 1}, "root 0", "root 1"),
        ):
            for name in names:
                yield {"name": name, "count": count}, {"name": name, "count": count, **change}, ours, theirs
        for ours, theirs in zip((*SIZED, "all_to_all", "barrier"), ("barrier", *SIZED, "all_to_all"), strict=True):
            yield {"name": ours, "count": count}, {"name": theirs, "count": count}, f"{ours}(", f"{theirs}("
    yield {"name": "all_reduce", "op": ReduceOp.BAND}, {"name": "all_reduce", "op": ReduceOp.BOR}, "BAND", "BOR"


def _disagree(rank, sharing):
    last = dist.get_world_size() - 1
    others = "rank 0" if last == 1 else "ranks 0, 1"
    for ours, theirs, our_words, their_words in disagreements():
        caller = Caller(rank in sharing)
        for _ in range(2):  # Leaves a matching call, and its offset, beside both sets of slots.
            caller.call(**ours)
        caller.buffers.clear()
        with pytest.raises(dist.DistBackendError) as caught:
            caller.call(**(theirs if rank == last else ours))
        first, _, second = str(caught.value).partition(f"the ranks disagree: {others} called ")[2].partition("; ")
        assert our_words in first, (ours, theirs, caught.value)
        assert second.startswith(f"rank {last} called ") and their_words in second, (ours, theirs, caught.value)
        assert caller.is_untouched(), (ours, theirs)
        dist.destroy_process_group(caller.group)


@pytest.mark.parametrize("sharing", [(), (0,), (0, 1, 2)], ids=["ordinary", "mixed", "allocated"])
@pytest.mark.parametrize("size", [2, 3])
def test_every_rank_names_the_calls(size, sharing):
    run_ranks(_disagree, sharing, size=size, backend="plug-shm", timeout=20)


def _unequal_splits(rank):
    for count in (SMALL, LARGER):
        caller = Caller(False)
        expected = [count - 1 if rank == 1 else count, count, count]
        output, input = caller.tensor(sum(expected), torch.int32), caller.tensor(3 * count, torch.int32)
        message = f"rank 0 sends {4 * count} bytes to rank 1, which expects {4 * count - 4}"
        with pytest.raises(dist.DistBackendError, match=message):
            dist.all_to_all_single(output, input, expected, [count] * 3, caller.group)
        assert caller.is_untouched()


def test_unequal_splits_fail_the_bystander_too():
    run_ranks(_unequal_splits, size=3, backend="plug-shm", timeout=20)


def _in_a_subgroup(rank):
    group = dist.new_group([1, 2])
    if rank:
        with pytest.raises(dist.DistBackendError, match=r"rank 1 called .*root 1\).*; rank 2 called .*root 2\)"):
            dist.broadcast(torch.ones(1), rank, group)


def test_ranks_and_roots_are_global():
    run_ranks(_in_a_subgroup, size=3, backend="plug-shm", timeout=20)


def _only_the_program_differs(rank):
    """Each pair reaches the core as the same call, or on one rank as a barrier."""
    for name, ours, theirs, our_words, their_words in (
        ("all_reduce", {"count": 0}, {}, "(0 x", "(6 x"),
        ("all_reduce", {"count": 0}, {"count": 0, "name": "barrier"}, "all_reduce(0 x", "barrier("),
        ("all_reduce", {"dtype": torch.float32}, {"dtype": torch.float32, "op": ReduceOp.AVG}, "SUM", "AVG"),
        ("all_reduce", {"dtype": torch.int16}, {"dtype": torch.int32}, "int16", "int32"),
        ("all_gather", {"dtype": torch.bool}, {"dtype": torch.uint8}, "bool", "uint8"),
    ):
        with pytest.raises(dist.DistBackendError) as caught:
            Caller(False).call(**{"name": name, **(theirs if rank else ours)})
        first, second = str(caught.value).split("the ranks disagree: ")[1].split("; ")
        assert our_words in first and their_words in second, caught.value
    for count, ours, theirs in (3, (1, torch.uint8), (0, torch.uint8)), (LARGER, (0, torch.int32), (0, torch.float32)):
        more, dtype = theirs if rank else ours
        group, tensor = dist.new_group(), torch.full((count + more,), rank, dtype=dtype)
        if rank == 0:
            with contextlib.suppress(dist.DistBackendError):
                dist.send(tensor, 1, group)
        else:
            words = f"rank 0 has a message of .*; rank 1 has a message of {count} x {str(dtype)[6:]}"
            with pytest.raises(dist.DistBackendError, match=words):
                dist.recv(tensor, 0, group)
            assert tensor.eq(1).all()


def test_the_programs_own_calls_and_messages_are_compared():
    run_ranks(_only_the_program_differs, backend="plug-shm", timeout=20)
