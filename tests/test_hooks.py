"""What only a plugin can see: which hooks fire, how often, and on which thread."""

import threading

import mesh
import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager

import recording
from c10dplug import ReduceOp, UnsupportedError, backend_of, hookimpl
from ranks import run_ranks
from recording import Interruptible, Sockets, eventually, names, note


class Pinning(Interruptible):
    @hookimpl
    def register_work(self, work, inputs, outputs):
        note("register_work")

    @hookimpl
    def release_work(self, work):
        note("release_work")


class Batching(Sockets):
    held = None

    @hookimpl
    def supports_coalescing(self):
        return True

    @hookimpl
    def start_coalescing(self):
        note("start")
        self.held = []

    @hookimpl
    def end_coalescing(self):
        note("end")
        held, self.held = self.held, None
        for transfer, peer, tensor in sorted(held, key=lambda entry: entry[0] is mesh.read):
            transfer(self.peers[peer], tensor)

    def _transfer(self, transfer, tensor, peer):
        if self.held is None:
            transfer(self.peers[peer], tensor)
        else:
            self.held.append((transfer, peer, tensor))

    @hookimpl
    def send(self, tensor, peer):
        note("send")
        self._transfer(mesh.write, tensor, peer)

    @hookimpl
    def recv(self, tensor, peer):
        note("recv")
        self._transfer(mesh.read, tensor, peer)

    @hookimpl
    def all_gather(self, output, input):
        note("all_gather")
        blocks, rank = output.chunk(2), self.context.rank
        blocks[rank].copy_(input)
        self._transfer(mesh.write, input, 1 - rank)
        self._transfer(mesh.read, blocks[1 - rank], 1 - rank)


class Seeing(Interruptible):
    @hookimpl
    def all_reduce(self, tensor, op, async_op):
        note((tensor.dtype, tuple(tensor.shape), tensor.is_contiguous(), tensor.requires_grad, op, async_op))
        return NotImplemented


def register_plugins():
    recording.register("pinning", Pinning, interruptible=True)
    recording.register("batching", Batching)
    recording.register("seeing", Seeing, interruptible=True)
    recording.register("stubborn", Sockets)


def _work_hooks(rank):
    def fired():
        return names().count("register_work"), names().count("release_work")

    dist.all_reduce(torch.ones(2))
    assert fired() == (0, 0)
    work = dist.all_reduce(torch.ones(2), async_op=True)
    work.wait()
    assert fired() == (1, 1)
    work.wait()
    dist.all_reduce(torch.ones(2), async_op=True)
    eventually(lambda: fired() == (2, 2))
    dist.barrier()
    if rank == 0:
        works = [dist.all_reduce(torch.ones(2), async_op=True) for _ in range(2)]
        backend_of().abort()
        for work in works:
            with pytest.raises(dist.DistBackendError):
                work.wait()
        eventually(lambda: fired() == (4, 4))
    else:
        eventually(lambda: backend_of().get_error().name == "REMOTE_ERROR")
    dist.destroy_process_group()
    eventually(lambda: names().count("shutdown") == 2)  # The group's communicator, and that of derived operations.
    assert names().count("abort") == 2


def test_work_and_lifecycle_hooks_fire_once():
    run_ranks(_work_hooks, backend="pinning")


def _batches(rank):
    received = torch.zeros(3)
    batch = [dist.P2POp(dist.irecv, received, 1 - rank), dist.P2POp(dist.isend, torch.full((3,), rank + 1.0), 1 - rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert (names(), received.tolist()) == (["start", "recv", "send", "end"], [2.0 - rank] * 3)
    for device in None, torch.device("cpu"):
        recording.calls.clear()
        outputs = [torch.zeros(4)[::2], torch.zeros(2)]
        with _coalescing_manager(device=device):
            for output in outputs:
                dist.all_gather_into_tensor(output, torch.tensor([rank + 1.0]))
        assert names() == ["start", "all_gather", "all_gather", "end"]
        assert [output.tolist() for output in outputs] == [[1, 2], [1, 2]]
    with pytest.raises(UnsupportedError, match="tags"):
        dist.batch_isend_irecv([batch[0], dist.P2POp(dist.isend, received, 1 - rank, tag=1)])
    dist.all_reduce(received)
    assert received.tolist() == [3] * 3


def test_a_batch_reaches_the_plugin_as_one():
    run_ranks(_batches, backend="batching")


def _arguments(rank):
    dist.all_reduce(torch.ones(2, 3, requires_grad=True).t(), dist.ReduceOp.MAX)
    work = dist.all_reduce(torch.ones(2, dtype=torch.complex64), dist.ReduceOp.AVG, async_op=True)
    eventually(work.is_completed)  # A wait might run it itself.
    seen = [(name, thread) for name, thread in recording.calls if isinstance(name, tuple)]
    assert seen == [
        ((torch.float32, (6,), True, False, ReduceOp.MAX, False), threading.current_thread().name),
        ((torch.float32, (4,), True, False, ReduceOp.SUM, True), "c10dplug-worker"),
    ]


def test_hooks_get_plain_arguments_and_blocking_calls_make_no_thread_hop():
    run_ranks(_arguments, backend="seeing")


def _unclaimed(rank):
    backend = backend_of()
    assert not backend.supports_tensor_alloc(torch.device("cpu"))
    for ask in (lambda: backend.mem_allocator, lambda: backend.allocate_tensor(1), lambda: dist.irecv(torch.ones(1))):
        with pytest.raises(UnsupportedError):
            ask()
    with pytest.raises(ValueError, match="stubborn: all_gather: the size of the output must be 4 elements, not 3"):
        dist.all_gather_into_tensor(torch.ones(3), torch.ones(2))
    assert names() == []
    dist.monitored_barrier()


def test_refusals_are_typed_and_send_nothing():
    run_ranks(_unclaimed, backend="stubborn")
