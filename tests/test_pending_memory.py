"""A pending call works on the memory that it was given, whatever the program does with its tensors meanwhile."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist

from demo import needs_demo, run_on_demo
from ranks import await_post, post, run_ranks

COUNT = 1000


def messages(is_batch):
    def call(mine, result):
        function, tensor, peer = (dist.irecv, result[0], 0) if dist.get_rank() else (dist.isend, mine, 1)
        return dist.batch_isend_irecv([dist.P2POp(function, tensor, peer)])[0] if is_batch else function(tensor, peer)

    return call


def coalesced(mine, result):
    outputs, inputs = [result.view(-1), result.new_empty(2)], [mine, mine.new_empty(1)]
    return dist.group.WORLD.allgather_into_tensor_coalesced(outputs, inputs)


#: Each takes the `mine` of rank 0 to the first row of rank 1's `result`.
CALLS = {
    "isend": messages(False),
    "batch": messages(True),
    "broadcast": lambda mine, result: dist.broadcast(result[0] if dist.get_rank() else mine, 0, async_op=True),
    "all_gather": lambda mine, result: dist.all_gather_into_tensor(result.view(-1), mine, async_op=True),
    "gather": lambda mine, result: dist.gather(mine, [*result] if dist.get_rank() else None, 1, async_op=True),
    "coalesced": coalesced,
}


def _lets_go(rank, device, ways):
    def new(count):
        return torch.ones(count, device=device), torch.zeros(2, count, device=device)

    for index, (name, way, repeats) in enumerate(itertools.product(CALLS, ways, (0, 3))):
        call, count = CALLS[name], COUNT + index
        for _ in range(repeats):
            call(*new(count)).wait()
        earlier, (mine, result) = new(1 << 17), new(count)
        if rank:
            await_post(f"reused {index}")
        works = [call(*earlier), call(mine, result)]  # The first keeps the second from reading its input.
        if not rank:
            if way == "rebinds":
                mine.data = torch.zeros(count, device=device)
            else:
                with torch.Stream() if way == "waits on another stream" else contextlib.nullcontext():
                    works.pop().wait()
            del mine
            reusers = [torch.full((count,), 7.0, device=device) for _ in range(8)]
            post(f"reused {index}")
        for work in works:
            work.wait()
        assert (result[0].cpu() == 1).all() if rank else (reusers[0].cpu() == 7).all(), (name, way, repeats)


def test_on_the_host():
    run_ranks(_lets_go, "cpu", ["rebinds"])


def _keeps_the_order(rank):
    for index, is_message in enumerate([False] * 4 + [True] * 4):  # Each is repeated in the end.
        view = (buffer := torch.full((COUNT,), rank + 1.0))[:]
        if rank:
            await_post(f"issued {index}")
            dist.send(buffer + 1, 0) if is_message else dist.all_reduce(view)
            dist.recv(buffer.zero_(), 0, tag=1)
        else:
            first = dist.irecv(view, 1) if is_message else dist.all_reduce(view, async_op=True)
            view.data = torch.empty(1)
            second = dist.isend(buffer, 1, tag=1)
            post(f"issued {index}")
            first.wait(), second.wait()
            assert first.result()[0] is view
        assert (buffer == 3).all(), index


@pytest.mark.parametrize("backend", ["plug-gloo", "plug-shm"])
def test_a_later_call_on_that_memory_still_comes_after(backend):
    run_ranks(_keeps_the_order, backend=backend)


@needs_demo
def test_with_streams():
    run_on_demo(_lets_go, "demo", ["rebinds", "waits", "waits on another stream"], backend="dccl-library")
