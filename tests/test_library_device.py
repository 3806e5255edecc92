"""The kit for C libraries on the C++ device, whose Python module has no streams of its own."""

import dataclasses
import gc
import time

import pytest
import torch
import torch.distributed as dist

from c10dplug import backend_of, register_plugin
from c10dplug.kits import LibraryCommunicator, library_memory
from c10dplug.loading import catalog
from demo import needs_demo, run_on_demo
from recording import eventually

pytestmark = needs_demo
CALLS = []


class Telling(LibraryCommunicator):
    def call(self, name, *args):
        CALLS.append(name)
        super().call(name, *args)


def register_plugins():
    from dccl_library import plugin

    variants = {"native": {}, "batched": {"without": ["AllToAllv"]}, "aligned": {"alignment": 16}}
    for name, fields in variants.items():
        register_plugin(name, dataclasses.replace(plugin, communicator=Telling, **fields))


def _exchanges(rank):
    counts = [[1, 0, 2], [3, 2, 0], [0, 1, 1]]
    sent = torch.tensor([10 * rank + peer for peer in range(3) for _ in range(counts[rank][peer])], device="demo")
    received = sent.new_empty(sum(splits := [row[rank] for row in counts]))
    dist.all_to_all_single(received, sent, splits, counts[rank])
    assert received.tolist() == [10 * peer + rank for peer in range(3) for _ in range(splits[peer])]

    blocks = [sent.new_zeros(3) for _ in range(3)] if rank == 1 else None
    dist.gather(own := sent.new_full((3,), rank + 1), blocks, 1)
    dist.scatter(own, blocks and blocks[::-1], 1)
    assert own.tolist() == [3 - rank] * 3
    return CALLS.count("CommInitRank"), "AllToAllv" in CALLS, catalog.load("native").variants[0].library_version()


@pytest.mark.parametrize(("backend", "communicators"), [("native", 1), ("batched", 1), ("aligned", 2)])
def test_all_to_all_gather_and_scatter_need_no_second_communicator(backend, communicators):
    expected = communicators, backend != "batched", "libdccl.so 1.0.0 (10000)"
    assert run_on_demo(_exchanges, backend=backend, size=3) == [expected] * 3


def allocate(count):
    return backend_of().allocate_tensor(count, dtype=torch.int32, device=torch.device("demo"))


def watch_frees():
    freed, blocks = [], backend_of().mem_allocator._blocks
    call = blocks._call
    blocks._call = lambda name, *args: (name == "MemFree" and freed.append(*args), call(name, *args))
    return freed


def _on_another_stream(rank):
    from torch_demo.controls import held

    side, freed = torch.Stream("demo"), watch_frees()
    for count, records in (1000, False), (2000, True):
        copy, first = torch.empty(count, dtype=torch.int32, device="demo"), allocate(count).fill_(1)
        address = first.data_ptr()
        torch.accelerator.synchronize()
        with held(side):
            with side:
                copy.copy_(first)
            if records:
                first.record_stream(side)
            del first
            assert allocate(count).fill_(2).data_ptr() != address
            backend_of().mem_allocator.empty_cache()
            assert address not in freed and not side.query()  # So nothing has waited for it.
        side.synchronize()
        assert copy.tolist() == [1] * count
        kept = []
        eventually(lambda: kept.append(allocate(count - 5)) or kept[-1].data_ptr() == address)  # noqa: B023


def test_freed_memory_is_left_alone_until_every_stream_has_passed():
    run_on_demo(_on_another_stream, backend="dccl-library", size=1)


def _in_a_loop(rank):
    from torch_demo.controls import held

    library_memory._PATIENCE_SECONDS, library_memory._SPARE_BYTES = 60, 16 << 20
    with held(seconds=1):  # The host is far ahead.
        assert len({allocate(2**20).data_ptr() for _ in range(200)}) <= 5

    library_memory._PATIENCE_SECONDS, start = 0.5, time.monotonic()
    with held(stuck := torch.Stream("demo")):
        assert len({allocate(2**20).fill_(1).data_ptr() for _ in range(100)}) <= 6
        assert not stuck.query() and time.monotonic() - start < 25
        dist.all_reduce(tensor := allocate(2**20).fill_(3))
        allocator = backend_of().mem_allocator
        assert tensor.cpu().eq(3).all() and allocator.owns(tensor) and allocator.live_bytes() == tensor.nbytes
        tensor.untyped_storage().resize_(0)  # As FSDP does, after which the next tensor has its address.
        other = allocate(2**20)
        del tensor
        assert allocator.owns(other)
    del other
    eventually(lambda: not allocator.live_bytes())


def test_a_loop_takes_bounded_memory_and_passes_a_stuck_stream():
    run_on_demo(_in_a_loop, backend="dccl-library", size=1)


def _giving_back(rank):
    from torch_demo.controls import held

    side, freed = torch.Stream("demo"), watch_frees()
    with held(side, seconds=1.5):
        addresses = [allocate(1000).data_ptr()]
        with pytest.raises(dist.DistBackendError, match="dcclMemAlloc failed"):
            allocate(2**58)
        assert side.query() and freed == addresses
    addresses.append(allocate(1).data_ptr())
    assert backend_of().mem_allocator.live_bytes() == 0
    dist.destroy_process_group()
    gc.collect()
    assert freed == addresses


def test_memory_goes_back_when_the_library_has_none_and_when_the_group_ends():
    run_on_demo(_giving_back, backend="dccl-library", size=1)
