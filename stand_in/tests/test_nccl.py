"""The stand-in's NCCL: under torch's own backend, and through its C interface."""

import ctypes
import math
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

import cuda_stand_in
from ranks import await_post, post
from simulated import needs_stand_in, run_simulated

pytestmark = needs_stand_in
INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR = 4, 5, 6
FLOAT32 = 7


def reduced(values, dtype, op):
    tensor = torch.tensor(values, dtype=dtype, device="cuda")
    dist.all_reduce(tensor, op)
    return tensor.tolist()


def stock(rank, nonblocking):
    ops = dist.ReduceOp
    assert reduced([rank, 100], torch.int8, ops.SUM) == [3, 44]
    assert reduced([-rank - 1, rank // 2 * -5], torch.int32, ops.AVG) == [-2, -1]
    # The sum would overflow, and a third is not exact in bfloat16: 253 times 0.334 is 84.5.
    assert reduced([49152], torch.float16, ops.AVG) == [49152]
    assert reduced([253], torch.bfloat16, ops.AVG) == [254]
    assert reduced([math.nan if rank == 1 else rank], torch.float32, ops.MAX) == [2]
    assert reduced([1], torch.float32, dist._make_nccl_premul_sum(rank + 0.5)) == [4.5]
    last = cuda_stand_in.calls("ncclAllReduce")[-1]
    assert (last.op, last.dtype, last.count) == ("premul_sum", "float32", 1)

    mine, every = torch.full((100_000,), rank + 1.0, device="cuda"), torch.empty(300_000, device="cuda")
    dist.all_gather_into_tensor(every, mine)
    dist.reduce_scatter_tensor(mine, every)
    assert mine.unique().tolist() == [3 * (rank + 1)]
    if not nonblocking:  # torch takes ncclAlltoAll's "in progress" for an error.
        dist.all_to_all_single(every, every.clone())
        assert every.unique().tolist() == [rank + 1]

    pair = dist.split_group(split_ranks=[[0, 2]])
    assert [call.color < 0 for call in cuda_stand_in.calls("ncclCommSplit")] == [rank == 1]
    if rank != 1:
        dist.broadcast(mine, 2, pair)
        assert mine[0].item() == 9

    total, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(total, async_op=True).wait()
    assert total.item() == 1
    graph.replay()
    graph.replay()
    assert total.item() == 9
    del graph

    dist.destroy_process_group()
    assert cuda_stand_in.communicators_alive() == 0
    assert cuda_stand_in.open_contexts() == [rank]
    assert cuda_stand_in.violations() == []


@pytest.mark.parametrize("nonblocking", [False, True])
def test_stock_nccl(nonblocking):
    variables = {"TORCH_NCCL_USE_COMM_NONBLOCKING": str(int(nonblocking))}
    run_simulated(stock, nonblocking, size=3, backend="nccl", env=variables, deadline=60)


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 128),)


class Communicator:
    """As a program has it that loads the library itself. Gloo is only for the ranks to meet."""

    def __init__(self, rank, expected=0):
        self.library, self.handle, self.peer = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p(), 1 - rank
        unique = UniqueId()
        assert self.library.ncclGetUniqueId(ctypes.byref(unique)) == 0
        dist.broadcast(torch.frombuffer(unique, dtype=torch.uint8), 0)
        assert self.library.ncclCommInitRank(ctypes.byref(self.handle), 2, unique, rank) == expected

    def message(self, function, tensor, peer=None):
        data = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        return getattr(self.library, function)(*data, FLOAT32, self.peer if peer is None else peer, self.handle, None)

    def async_error(self):
        error = ctypes.c_int()
        assert self.library.ncclCommGetAsyncError(self.handle, ctypes.byref(error)) == 0
        return error.value

    def abort(self):
        return self.library.ncclCommAbort(self.handle)


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


def one_sided(communicator, rank, tensor):
    assert communicator.message("ncclRecv" if rank else "ncclSend", tensor) == 0


def messages(rank):
    communicator, stream = Communicator(rank), torch.cuda.current_stream()
    small, large = torch.full((4,), float(rank), device="cuda"), torch.full((1 << 20,), float(rank), device="cuda")
    assert communicator.message("ncclSend", small, peer=2) == INVALID_ARGUMENT
    assert communicator.message("ncclSend", small, peer=rank) == INVALID_USAGE
    assert communicator.library.ncclCommInitAll(None, 0, None) == INVALID_USAGE

    one_sided(communicator, rank, small if rank else small[:2])
    assert small.tolist() == ([0, 0, 1, 1] if rank else [0] * 4)
    assert ["mismatched calls" in text for text in cuda_stand_in.violations()] == [True] * rank
    if rank:
        await_post("sent")
    one_sided(communicator, rank, large)
    if not rank:
        time.sleep(0.05)  # Time to finish, if it could.
        assert not stream.query()
        post("sent")
    assert large.unique().tolist() == [0]

    if not rank:  # The first message this way has to connect, and the peer never does.
        results = []
        receiver = threading.Thread(target=lambda: results.append(communicator.message("ncclRecv", small)))
        receiver.start()
        wait_until(cuda_stand_in.calls_in_progress)
        assert communicator.abort() == 0
        receiver.join()
        assert results != [0] and communicator.abort() == INVALID_ARGUMENT
        blocking, freed = cuda_stand_in.violations()
        assert "inside a blocking call" in blocking and "has been freed" in freed
    dist.barrier()


def test_messages_and_violations(capsys):
    run_simulated(messages, backend="gloo", bound=False, deadline=40)
    output = capsys.readouterr().out
    assert "ncclCommInitAll is not modelled" in output and "violation: ncclCommAbort" in output


def lost_peer(rank, silent):
    Communicator(rank, expected=INVALID_USAGE)
    os.environ["NCCL_HOSTID"] = f"host{rank}"
    communicator, tensor = Communicator(rank), torch.ones(1, device="cuda")
    one_sided(communicator, rank, tensor)
    torch.cuda.synchronize()
    if rank:
        await_post("gone")
        one_sided(communicator, rank, tensor)
        if silent:
            time.sleep(0.05)  # Time to notice, if it could.
        wait_until(lambda: communicator.async_error() == (0 if silent else REMOTE_ERROR))
        assert not torch.cuda.current_stream().query()
    assert communicator.abort() == 0
    post("gone")
    torch.cuda.synchronize()
    assert cuda_stand_in.communicators_alive() == 0


@pytest.mark.parametrize("silent", [False, True])
def test_a_shared_device_and_a_lost_peer(silent):
    run_simulated(lost_peer, silent, backend="gloo", bound=False, gpus=1, silent_peers=silent, deadline=40)


def aborted_kernel(rank):
    communicator, tensor = Communicator(rank), torch.full((1 << 20,), float(rank), device="cuda")
    one_sided(communicator, rank, torch.ones(1, device="cuda"))
    torch.cuda.synchronize()
    if rank:
        one_sided(communicator, rank, tensor)
        assert communicator.abort() == 0
        return post("aborted")
    await_post("aborted")
    one_sided(communicator, rank, tensor)
    torch.cuda.synchronize()  # Nobody has received it.
    assert communicator.async_error() == 0
    one_sided(communicator, rank, tensor)
    wait_until(lambda: communicator.async_error() == REMOTE_ERROR)
    assert communicator.abort() == 0


def test_an_aborted_kernel_lets_that_of_its_peer_end():
    run_simulated(aborted_kernel, backend="gloo", bound=False, deadline=40)


def dry_run(rank):
    if rank == 0:  # Or it would wait for its peer.
        assert reduced([1], torch.int32, dist.ReduceOp.SUM) == [1]
    assert not cuda_stand_in.calls("ncclAllReduce", "ncclGroupEnd")


def test_a_dry_run_moves_nothing():
    run_simulated(dry_run, backend="nccl", env={"C10DPLUG_STAND_IN_DRY_RUN": "1"})
