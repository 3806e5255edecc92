"""The derived collectives, on up to 64 ranks in one process, with their steps and bytes counted."""

import math
from collections import defaultdict

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from c10dplug import ReduceOp
from c10dplug.derive.over_all_gather import OverAllGather
from c10dplug.derive.over_p2p import OverP2P
from c10dplug.derive.wire import Message, deadlock_free_key
from network import COLLECTIVES, is_right, on_network

seeded = settings(max_examples=12, deadline=None, derandomize=True, database=None)
sizes = st.integers(2, 9) | st.integers(2, 64)
ROUTES = {"small": {"small_bytes": 2**30}, "large": {"small_bytes": 0, "segment_bytes": 256}}


class AllGatherOnly:
    def __init__(self, wire):
        self.rank, self.size, self._gather = wire.rank, wire.size, OverP2P(wire).all_gather
        self.derived = OverAllGather(self, scratch_bytes=4 * wire.size**2 * (1 + wire.size // 16 * 8))
        self.all_reduce, self.broadcast = self.derived.all_reduce, self.derived.broadcast

    def all_gather(self, output, input):
        self._gather(output, input)


def on_ranks(size, route, body):
    """Return each rank's result of `body(derived, rank)`, and its wire."""

    def run(wire):
        return body(OverP2P(wire, **ROUTES[route]) if route in ROUTES else AllGatherOnly(wire).derived, wire.rank)

    return on_network(range(size), run)


def random_blocks(size, count, seed=0):
    return torch.randint(1000, (size, size, count), generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("name", "route"),
    [(n, r) for n in COLLECTIVES for r in (*ROUTES, "all_gather") if (n, r) != ("all_gather", "all_gather")],
)
@seeded
@given(size=sizes, count=st.integers(1, 70), root=st.integers(0, 63))
@example(size=64, count=3, root=37)
def test_values(name, route, size, count, root):
    count = count if size < 16 else count % 8 + 1
    if route == "all_gather":
        count = min(count, 200 // size**2 + 1)  # Each piece is a whole all-gather.
    assert all(on_ranks(size, route, lambda derived, rank: is_right(derived, name, rank, size, count, root % size))[0])


@pytest.mark.parametrize("route", [*ROUTES, "all_gather"])
@seeded
@given(size=st.integers(2, 9), seed=st.integers(0, 99))
def test_uneven_all_to_all(route, size, seed):
    splits = random_blocks(size, 1, seed)[:, :, 0] % 5

    def body(derived, rank):
        output = torch.full((int(splits[:, rank].sum()),), -1)
        input = (100 * rank + torch.arange(size)).repeat_interleave(splits[rank])
        derived.all_to_all(output, input, splits[:, rank].tolist(), splits[rank].tolist())
        return torch.equal(output, (100 * torch.arange(size) + rank).repeat_interleave(splits[:, rank]))

    assert all(on_ranks(size, route, body)[0])


@pytest.mark.parametrize("route", [*ROUTES, "all_gather"])
@seeded
@given(size=sizes, dtype=st.sampled_from([torch.float32, torch.bfloat16]))
def test_all_ranks_get_the_same_bits(route, size, dtype):
    data = torch.randn(size, 67, generator=torch.Generator().manual_seed(size)).to(dtype)
    on_ranks(size, route, lambda derived, rank: derived.all_reduce(data[rank], ReduceOp.SUM))
    assert len(data.view(torch.uint8).unique(dim=0)) == 1


@pytest.mark.parametrize("name", [name for name in COLLECTIVES if name != "all_to_all"])
@seeded
@given(size=sizes)
@example(size=63)
def test_small_messages_take_logarithmic_steps(name, size):
    _, wires = on_ranks(size, "small", lambda derived, rank: is_right(derived, name, rank, size, 1, 1))
    assert max(wire.steps for wire in wires) <= math.ceil(math.log2(size)) + 1


@seeded
@given(size=sizes, blocks=st.integers(1, 80))
def test_large_all_reduce_moves_twice_its_size_in_bounded_pieces(size, blocks):
    numel = size * (blocks if size < 16 else 1)
    _, wires = on_ranks(size, "large", lambda derived, rank: derived.all_reduce(torch.ones(numel), ReduceOp.SUM))
    assert {wire.bytes_sent for wire in wires} == {2 * 4 * numel * (size - 1) // size}
    assert max(wire.largest for wire in wires) <= ROUTES["large"]["segment_bytes"]


@seeded
@given(size=sizes)
def test_no_rank_leaves_a_barrier_early(size):
    entered = set()

    def body(derived, rank):
        entered.add(rank)
        derived.barrier(torch.zeros(1))
        return len(entered)

    assert set(on_ranks(size, "small", body)[0]) == {size}


@settings(seeded, max_examples=200)
@given(size=st.integers(2, 12), pairs=st.lists(st.tuples(st.integers(0, 11), st.integers(1, 11), st.integers(0, 1))))
def test_ordered_batch_completes_with_sends_that_block(size, pairs):
    waiting = defaultdict(list)
    for source, shift, tag in pairs:
        source, target = source % size, (source + 1 + shift % (size - 1)) % size
        waiting[source].append(Message(True, None, target, tag))
        waiting[target].append(Message(False, None, source, tag))
    for rank, messages in waiting.items():
        messages.sort(key=lambda message, rank=rank: deadlock_free_key(message, rank, size))
    while fronts := {rank: messages[0] for rank, messages in waiting.items() if messages}:
        met = [r for r, m in fronts.items() if fronts.get(m.peer) == Message(not m.outgoing, None, r, m.tag)]
        assert met, f"deadlock: {fronts}"
        for rank in met:
            waiting[rank].pop(0)
