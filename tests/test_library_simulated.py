"""The kit for C libraries over the stand-in's NCCL: which device it connects for, and when it aborts."""

import contextlib
import dataclasses
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from c10dplug import ReduceOp, backend_of, register_plugin, testing
from c10dplug.bridge.version import SPLITS_PYTHON_GROUPS
from c10dplug.devices import accelerator_of
from c10dplug.kits import LibraryCommunicator
from c10dplug.runtime.link.link import Link
from ranks import await_post, init_method, post
from simulated import launcher, needs_stand_in, run_simulated

pytestmark = [needs_stand_in, pytest.mark.filterwarnings("ignore:barrier.*using the device under current context")]


def start(rank, size, **options):
    import nccl_library  # noqa: F401

    import cuda_stand_in

    dist.init_process_group("nccl-library", init_method(), timedelta(seconds=60), size, rank, **options)
    return cuda_stand_in


def connections(nccl):
    """The device of each new communicator."""
    devices = [call.device for call in nccl.calls("ncclCommInitRank")]
    nccl.forget_calls()
    return devices


def total(device, group=None):
    dist.all_reduce(tensor := torch.ones(1, device=device), group=group)
    return tensor.item()


def expect_refusal(ours, other, group=None):
    with pytest.raises(dist.DistBackendError, match=f"connected for {ours}, so it cannot take a tensor on {other}"):
        total(other, group)


def _without_set_device(rank):
    nccl = start(rank, 3)
    index = (rank + 1) % 3  # Not what a guess from the rank would give.
    device = torch.device("cuda", index)
    sent, received = backend_of().allocate_tensor(2, dtype=torch.float32, device=device).fill_(rank).chunk(2)
    assert connections(nccl) == []

    ring = [dist.P2POp(dist.isend, sent, (rank + 1) % 3), dist.P2POp(dist.irecv, received, (rank - 1) % 3)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert (received.item(), connections(nccl)) == ((rank - 1) % 3, [index])

    splits = [int(rank + peer == 1) for peer in range(3)]  # The first derived operation has nothing for rank 2 to do.
    dist.all_to_all_single(received[: sum(splits)], sent[: sum(splits)], splits, splits)
    assert received.item() == [1, 0, 1][rank]
    assert nccl.open_contexts() == [index]

    group = dist.new_group()
    dist.barrier(group, device_ids=[index])
    assert (total(device, group), connections(nccl)) == (3, [index])

    for dtype, op in (torch.bfloat16, "avg"), (torch.int32, "sum"):
        dist.all_reduce(tensor := torch.full((1,), 2 * rank, dtype=dtype, device=device), dist.ReduceOp.AVG)
        assert (tensor.item(), nccl.calls("ncclAllReduce")[-1].op) == (2, op)
    dist.destroy_process_group(dist.new_group())
    assert connections(nccl) == []
    dist.barrier()

    alone = dist.new_group([rank], use_local_synchronization=True)
    assert total(device, alone) == 1
    expect_refusal(device, f"cuda:{rank}", alone)
    dist.destroy_process_group()
    assert (nccl.communicators_alive(), nccl.violations()) == (0, [])


def test_it_connects_for_the_first_tensor():
    run_simulated(_without_set_device, size=3, backend=None)


class NeedsBoth(LibraryCommunicator):
    def __init__(self, context, handle=None):
        super().__init__(context, handle)
        assert self.handle
        assert self.device == torch.device("cuda", 0)


def _with_set_device(rank):
    torch.cuda.set_device(rank)
    nccl = start(rank, 3)
    assert connections(nccl) == [rank]
    if rank < 2:  # A first message needs no third rank.
        (dist.recv if rank else dist.send)(tensor := torch.full((1,), rank + 7.0, device="cuda"), 1 - rank)
        assert tensor.item() == 7
        post(f"done {rank}")
    await_post("done 1")

    # Rank 0's device is no longer in doubt, although no other rank of this group vouches for it.
    alone = dist.new_group([rank], use_local_synchronization=True)
    assert connections(nccl) == [rank]
    expect_refusal(f"cuda:{rank}", f"cuda:{(rank + 1) % 3}", alone)

    dist.barrier()  # The first one blocks the host in any case, to connect.
    if rank:
        time.sleep(0.2)  # Only so that a barrier that does not wait is caught.
        post(f"entered {rank}")
    dist.barrier(device_ids=[(rank + 1) % 3])
    assert dist.distributed_c10d._get_default_store().check(["entered 1", "entered 2"])
    assert nccl.violations() == []


def test_it_connects_at_once_where_devices_were_chosen():
    run_simulated(_with_set_device, size=3, backend=None)


def _unable_to_wait(rank):
    import nccl_library

    import cuda_stand_in as nccl

    fields = {"communicator": NeedsBoth} if rank else {"connects_lazily": False}
    register_plugin("eager", dataclasses.replace(nccl_library.plugin, **fields))
    dist.init_process_group("eager", store=dist.HashStore(), rank=0, world_size=1)
    assert connections(nccl) == [0]
    expect_refusal("cuda:0", "cuda:1")


def test_a_plugin_that_cannot_wait_connects_for_the_current_device():
    run_simulated(_unable_to_wait, backend=None)


def wait_until(condition):
    while not condition():  # The ranks have a deadline.
        time.sleep(0.01)


def abort_during(nccl, function, device):
    def abort():
        wait_until(lambda: nccl.calls(function))
        backend_of().abort()

    nccl.forget_calls()
    with ThreadPoolExecutor(1) as thread:
        aborting = thread.submit(abort)
        with pytest.raises(dist.DistBackendError, match="aborted"):
            total(device)
        aborting.result()


def _late_peer(rank):
    device = torch.device("cuda", rank)
    nccl = start(rank, 2, device_id=device)
    if SPLITS_PYTHON_GROUPS:
        part = dist.split_group(split_ranks=[[0, 1]])
        assert (total(device, part), len(nccl.calls("ncclCommSplit"))) == (2, 1)
        dist.destroy_process_group(part)
    if rank == 1:  # It hears of the failure by itself, and its abort would end the call of rank 0 too soon.
        abort = Link.abort
        Link.abort = lambda link: (await_post("aborted"), abort(link))
        post("ready")
    if rank == 0:
        await_post("ready")
        abort_during(nccl, "ncclAllReduce", device)
        (stuck,) = nccl.calls("ncclAllReduce")
        assert stuck.comm not in [call.comm for call in nccl.calls("ncclCommAbort")]
        post("aborted")
    else:
        await_post("aborted")
        backend_of().abort()  # Its connections close, which ends the call of rank 0.
    wait_until(lambda: not nccl.communicators_alive())
    assert nccl.violations() == []


def test_a_call_that_waits_for_a_peer_is_aborted_when_it_returns():
    run_simulated(_late_peer, backend=None, env={"NCCL_SOCKET_RETRY_CNT": "1"})  # Or it redials for a minute.


def _flood(rank):
    import nccl_library  # noqa: F401

    import cuda_stand_in as nccl

    torch.cuda.set_device(rank)
    dist.init_process_group("nccl-library", init_method(), timedelta(seconds=60), 2, rank)
    dist.all_reduce(tensor := torch.ones(1, device="cuda"))
    tensor.item()
    if rank == 0:
        backend_of().set_timeout(timedelta(seconds=2))
        with pytest.raises(dist.DistBackendError, match="timed out"):
            for _ in range(3000):
                dist.all_reduce(tensor)
        tensor.item()  # The device is free again.
        post("raised")
    else:  # Its own abort would release the kernels of rank 0.
        abort = Link.abort
        Link.abort = lambda link: (await_post("raised"), abort(link))
        await_post("raised")
    wait_until(lambda: not nccl.communicators_alive())
    with contextlib.suppress(dist.DistBackendError):
        dist.destroy_process_group()


def test_a_call_that_finds_the_launch_queue_full_keeps_its_timeout():
    run_simulated(_flood, backend=None, env={"C10DPLUG_HANDLE_FAILURES": "1"}, deadline=60)


POOL = """
#include <stddef.h>
int ncclMemAlloc(void **, size_t), ncclMemFree(void *);
void *allocate(size_t bytes, int device, void *stream) { void *at = 0; ncclMemAlloc(&at, bytes); return at; }
void release(void *memory, size_t bytes, int device, void *stream) { ncclMemFree(memory); }
"""


def _pools(rank, path):
    import nccl_library

    import cuda_stand_in as nccl

    allocator = lambda: torch.cuda.CUDAPluggableAllocator(path, "allocate", "release").allocator()  # noqa: E731
    register_plugin("pooled", dataclasses.replace(nccl_library.plugin, pool_allocator=allocator))
    dist.init_process_group("pooled", store=dist.HashStore(), rank=0, world_size=1)
    first = backend_of().allocate_tensor(4, dtype=torch.float32, device=torch.device("cuda"))
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(backend_of().mem_allocator)):
        second = torch.ones(4, device="cuda")
    assert [call.buffer for call in nccl.calls("ncclMemAlloc")] == [first.data_ptr(), second.data_ptr()]
    dist.all_reduce(first.copy_(second))
    dist.destroy_process_group()
    assert (first.tolist(), pool.use_count()) == ([1] * 4, 1)


def test_memory_pools_get_the_librarys_memory(tmp_path):
    command = ["cc", "-Wall", "-Werror", "-shared", "-fPIC", "-xc", "-o", tmp_path / "pool.so", "-"]
    subprocess.run(command, input=POOL, text=True, check=True)
    run_simulated(_pools, str(tmp_path / "pool.so"), size=1, backend=None)


def _freed_around_a_capture(rank):
    nccl = start(rank, 1)
    device = torch.device("cuda", 0)
    allocate = lambda: backend_of().allocate_tensor(4, dtype=torch.float32, device=device)  # noqa: E731
    tensors = [allocate() for _ in range(3)]
    allocator = backend_of()._group._connection.links[0].communicator._allocator_on(device)
    counter = torch.zeros(1, device=device)
    tensors.pop(), allocate()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tensors.pop()
        with ThreadPoolExecutor(1) as other:  # Its stream is not capturing.
            other.submit(allocator.empty_cache).result()
        counter += 1
    graph.replay()
    assert (counter.item(), nccl.violations()) == (1, [])


def test_freed_memory_does_not_break_a_capture():
    run_simulated(_freed_around_a_capture, size=1, backend=None)


def _without_native_handle(rank):
    accelerator_of(torch.device("cuda", 0)).current_stream = object  # As on torch 2.8.
    nccl = start(rank, 1)
    communicator = backend_of()._group._connection.links[0].communicator
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        communicator.all_reduce(torch.ones(1, device="cuda"), ReduceOp.SUM)
    assert nccl.calls("ncclAllReduce")[-1].stream == stream.cuda_stream
    torch.cuda.current_stream = lambda device: object()
    with pytest.raises(dist.DistBackendError, match=r"override LibraryCommunicator\.stream"):
        communicator.stream()


def test_the_stream_without_native_handle():
    run_simulated(_without_native_handle, size=1, backend=None)


def _own_device(rank):
    return torch.accelerator.current_device_index(), total("cuda")


def register_kit():
    import nccl_library  # noqa: F401


@pytest.mark.parametrize("backend", ["nccl-library", "cpu:gloo,cuda:nccl"])
def test_run_ranks_gives_each_rank_its_device(backend):
    results = testing.run_ranks(_own_device, backend=backend, setup=register_kit, launcher=launcher())
    assert results == [(0, 2), (1, 2)]


def _slow_connection(rank):
    nccl = start(rank, 1)
    nccl.set_connect_delay(0.5)
    abort_during(nccl, "ncclCommInitRank", "cuda:1")
    wait_until(lambda: nccl.calls("ncclCommAbort") and not nccl.communicators_alive())
    assert nccl.violations() == []


def test_a_handle_that_comes_after_the_abort_is_aborted():
    run_simulated(_slow_connection, size=1, gpus=2, backend=None)
