"""The kit for C libraries on the C++ device, whose Python module has no streams of its own."""

import dataclasses
import gc

import pytest
import torch
import torch.distributed as dist

from c10dplug import backend_of, register_plugin
from c10dplug.kits import LibraryCommunicator
from c10dplug.loading import catalog
from demo import needs_demo, run_on_demo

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


def _memory(rank):
    from torch_demo.controls import held, host_waits

    backend, side = backend_of(), torch.Stream("demo")
    allocate = lambda count: backend.allocate_tensor(count, dtype=torch.int32, device=torch.device("demo"))  # noqa: E731
    copy, waits = torch.empty(1000, dtype=torch.int32, device="demo"), host_waits()
    with held():
        copy.copy_(first := allocate(1000).fill_(1))
        address = first.data_ptr()
        del first
        backend.mem_allocator.empty_cache()  # The stream is busy, so the block stays.
        with side:
            assert allocate(1000).data_ptr() != address
        assert allocate(990).fill_(2).data_ptr() == address
        assert (host_waits(), backend.mem_allocator.live_bytes()) == (waits, 0)
    assert copy.tolist() == [1] * 1000

    freed, blocks = [], backend.mem_allocator._blocks
    call = blocks._call
    blocks._call = lambda name, *args: (name == "MemFree" and freed.append(*args), call(name, *args))
    with pytest.raises(dist.DistBackendError, match="dcclMemAlloc failed"):
        allocate(2**58)
    assert len(freed) == 2
    address = allocate(1).data_ptr()
    dist.destroy_process_group()
    gc.collect()
    assert freed[2:] == [address]


def test_freed_memory_is_reused_in_stream_order_without_a_wait():
    run_on_demo(_memory, backend="dccl-library", size=1)
