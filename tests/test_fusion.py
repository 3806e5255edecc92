"""Coalesced calls and list forms: how many calls and copies they cost, and that the results stay right."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from c10dplug import ReduceOp, hookimpl
from c10dplug.runtime.plan import fusion, staging
from ranks import run_ranks
from recording import Interruptible, register

sizes_seen = []
addresses_seen = []


class Noting(Interruptible):
    """It declines every collective, having noted its size."""

    @hookimpl
    def all_reduce(self, tensor, op):
        sizes_seen.append(tensor.nbytes)
        return NotImplemented

    @hookimpl
    def all_gather(self, output, input):
        sizes_seen.append(output.nbytes)
        addresses_seen.append((output.data_ptr(), input.data_ptr()))
        return NotImplemented

    @hookimpl
    def reduce_scatter(self, output, input, op):
        sizes_seen.append(input.nbytes)
        addresses_seen.append((output.data_ptr(), input.data_ptr()))
        return NotImplemented


def register_plugins():
    register("noting", Noting, interruptible=True, reduce_ops=(ReduceOp.SUM,))
    register("messages", Interruptible, interruptible=True)


def calls_of(action):
    sizes_seen.clear()
    action().wait()
    return list(sizes_seen)


def _few_calls(rank):
    group = dist.group.WORLD
    small, twice = [torch.ones(256) for _ in range(100)], [torch.ones(512) for _ in range(100)]
    assert calls_of(lambda: group.allreduce_coalesced(small)) == [102400]
    assert calls_of(lambda: group.allgather_into_tensor_coalesced(twice, small)) == [204800]
    assert calls_of(lambda: group.reduce_scatter_tensor_coalesced(small, twice)) == [204800]
    assert {tensor[0].item() for tensor in small} == {4}

    many = [torch.ones(fusion.MEMBER_BYTES // 4) for _ in range(20)]
    sizes = calls_of(lambda: group.allreduce_coalesced(many))
    assert max(sizes) == fusion.SCRATCH_BYTES and len(sizes) == 3
    large = torch.ones(fusion.MEMBER_BYTES)
    assert calls_of(lambda: group.allreduce_coalesced([*small[:2], large, small[2]])) == [2048, large.nbytes, 1024]


def test_small_members_share_a_call_in_bounded_memory():
    run_ranks(_few_calls, backend="noting")


members = st.lists(
    st.tuples(st.sampled_from([0, 1, 6, 6, 300, 70_000]), st.sampled_from(["plain", "plain", "strided", "matrix"])),
    min_size=1,
    max_size=8,
)


def laid_out(values, layout):
    if layout == "strided":
        return torch.zeros(values.numel(), 2, dtype=values.dtype)[:, 1].copy_(values)
    return (
        values.clone().view(2, -1)
        if layout == "matrix" and values.numel() % 2 == 0 < values.numel()
        else values.clone()
    )


def _random_members(rank):
    group, size = dist.group.WORLD, dist.get_world_size()

    @settings(max_examples=25, deadline=None, derandomize=True, database=None)
    @given(members, st.sampled_from([torch.float32, torch.int16, torch.complex64]))
    def check(members, dtype):
        def values(owner, index, blocks=1):
            return ((torch.arange(members[index][0] * blocks) * (owner + 1) + index) % 101).to(dtype)

        def made(blocks=1):  # Layouts differ between ranks, which must not change who shares a call.
            return [laid_out(values(rank, i, blocks), "plain" if rank else each[1]) for i, each in enumerate(members)]

        def expect(tensors, expected):
            for index, tensor in enumerate(tensors):
                assert torch.equal(tensor.reshape(-1), expected(index))

        group.allreduce_coalesced(tensors := made()).wait()
        expect(tensors, lambda i: sum(values(owner, i) for owner in range(size)))
        group.allgather_into_tensor_coalesced(outputs := made(size), made()).wait()
        expect(outputs, lambda i: torch.cat([values(owner, i) for owner in range(size)]))
        group.allgather_coalesced(rows := [made() for _ in range(size)], made()).wait()
        for owner, row in enumerate(rows):
            expect(row, lambda i, owner=owner: values(owner, i))
        group.reduce_scatter_tensor_coalesced(outputs := made(), made(size)).wait()
        expect(outputs, lambda i: sum(values(owner, i, size).view(size, members[i][0])[rank] for owner in range(size)))

    check()


def test_fused_results_are_right():
    run_ranks(_random_members, size=3)


def _chunks_are_not_copied(rank):
    buffer = torch.full((8,), rank + 1.0)
    blocks = list(buffer.chunk(2))
    dist.all_gather(blocks, blocks[rank])
    dist.reduce_scatter(output := torch.empty(4), blocks)
    assert addresses_seen == [(buffer.data_ptr(), blocks[rank].data_ptr()), (output.data_ptr(), buffer.data_ptr())]
    assert buffer.tolist() == [1] * 4 + [2] * 4 and output.tolist() == [2 * (rank + 1)] * 4

    uneven = list(buffer.split([3, 5]))
    dist.reduce_scatter(torch.empty_like(uneven[rank]), uneven)
    assert buffer.tolist() == [1] * 4 + [2] * 4


def test_a_list_of_chunks_reaches_the_hook_as_it_is():
    run_ranks(_chunks_are_not_copied, backend="noting")


def _lists_by_messages(rank):
    numel = 100_000
    # On one rank the blocks cannot be used as they are, which must not change the messages.
    blocks = [laid_out(torch.zeros(numel), "strided" if rank == 2 else "plain") for _ in range(3)]
    mine, total = torch.full((numel,), rank + 1.0), torch.empty(numel)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        dist.all_gather(blocks, mine)
        dist.reduce_scatter(total, blocks)
    assert [block.unique().tolist() for block in blocks] == [[1], [2], [3]]
    assert total.unique().tolist() == [3 * (rank + 1)]
    return max(event.self_cpu_memory_usage for event in record.events()) // mine.nbytes


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_derived_list_forms_join_nothing():
    assert run_ranks(_lists_by_messages, size=3, backend="messages") == [1, 1, 3]


def test_neighbours_in_different_storages_are_no_span():
    memory = bytearray(16)
    halves = [torch.frombuffer(memory, dtype=torch.float32, count=2, offset=offset) for offset in (0, 8)]
    assert staging.room(halves).data_ptr() != halves[0].data_ptr()


def _reduces_overlapping_members(rank):
    """Rank 1 lists a tensor twice, as with tied weights, and then two that share a half."""
    totals = set()
    for numel in 64, 2**18:
        for shift in 0, numel // 2:
            whole = torch.full((2 * numel,), 10.0**rank)
            second = whole[shift if rank == 1 else numel :][:numel]
            members = [whole[:numel], torch.full((2**17,), 10.0**rank), second]
            dist.group.WORLD.allreduce_coalesced(members).wait()
            totals |= set(torch.cat(members).unique().tolist())
    return totals


@pytest.mark.parametrize("backend", ["gloo", "plug-gloo", "plug-shm"])
def test_overlapping_members_are_each_reduced_once(backend):
    assert run_ranks(_reduces_overlapping_members, backend=backend, size=3) == [{111}] * 3
