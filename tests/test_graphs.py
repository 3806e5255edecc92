"""What STREAM-5 does not ask of a CUDA graph, and what stops a GPU, on the stand-in."""

import gc
import importlib
import os
import time

import pytest
import torch
import torch.distributed as dist

from c10dplug import backend_of
from c10dplug.runtime.process import captures
from ranks import await_post, post
from recording import eventually
from simulated import needs_stand_in, run_simulated

pytestmark = needs_stand_in


def _staged_and_derived(rank):
    strided = torch.zeros(4, 2, dtype=torch.int64, device="cuda")[:, 0]
    gathered = [torch.zeros_like(strided) for _ in range(2)]

    def step():
        work = dist.all_reduce(strided, dist.ReduceOp.BOR, async_op=True)
        dist.all_gather(gathered, strided)
        work.wait()
        dist.all_reduce(strided, async_op=True).wait()

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    results = []
    for factor in 1, 4:
        strided.fill_(factor << rank)
        graph.replay()
        results.append([tensor.tolist() for tensor in (strided, *gathered)])
    return results


def test_every_replay_stages_and_derives_anew():
    expected = [[[6 * factor] * 4, [3 * factor] * 4, [3 * factor] * 4] for factor in (1, 4)]
    assert run_simulated(_staged_and_derived) == [expected] * 2


def _slow_capture(rank):
    captures._cuda_driver = lambda: None
    tensor, stream = torch.ones(4, device="cuda"), torch.cuda.Stream()
    for _ in range(2):
        dist.all_reduce(tensor)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        dist.all_reduce(tensor)  # The helper has yet to see that it has ended.
        stream.synchronize()
        graph.capture_begin()
        backend_of()._group.timeout = 0.2
        time.sleep(0.8)
        dist.all_reduce(tensor)
        backend_of()._group.timeout = 60
        graph.capture_end()
    graph.replay()
    assert tensor.tolist() == [16] * 4 and gc.isenabled()
    graph.reset()


def test_a_capture_needs_no_driver_and_may_outlast_the_timeout():
    run_simulated(_slow_capture)


def _collector(rank):
    states = []

    class Watched(torch._C._CUDAGraph):
        def capture_begin(self, *args, **kwargs):
            states.append(gc.isenabled())
            super().capture_begin(*args, **kwargs)

    tensor = torch.ones(1, device="cuda")
    with torch.cuda.graph(type("Graph", (torch.cuda.CUDAGraph, Watched), {})()):
        states.append(gc.isenabled())
        tensor += 1
    assert [*states, gc.isenabled()] == [False, True, True]


def test_the_collector_rests_only_at_the_edge_of_a_capture():
    run_simulated(_collector, size=1)


def register_plugins():
    importlib.import_module("nccl_library")  # It has no watchdog, which would end the process in a way of its own.


def _disagrees(rank, is_captured, is_late):
    tensor, op = torch.ones(4, dtype=torch.int64, device="cuda"), (dist.ReduceOp.BOR, dist.ReduceOp.BXOR)[rank]
    dist.all_reduce(tensor, dist.ReduceOp.BOR)  # NCCL has no bitwise ops, so these are derived.
    torch.cuda.synchronize()
    time.sleep(0.2 * rank * is_late)
    try:
        if is_captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                dist.all_reduce(tensor, op)
            graph.replay()
        else:
            dist.all_reduce(tensor, op)
        print("has read", tensor.tolist(), flush=True)
    except RuntimeError as error:
        print(error, flush=True)
    if not is_captured:
        eventually(lambda: backend_of()._group.failure())
    os._exit(1)


@pytest.mark.parametrize(("is_captured", "is_late"), [(False, False), (False, True), (True, False)])
def test_nothing_reads_the_result_of_ranks_that_disagree(is_captured, is_late, capsys):
    run_simulated(_disagrees, is_captured, is_late, backend="nccl-library", exit_codes={0: 1, 1: 1})
    output = capsys.readouterr().out
    assert "has read" not in output
    assert ("different collectives" in output) if is_captured else ("BOR" in output and "BXOR" in output)


def _aborts(rank):
    tensor = torch.ones(4, dtype=torch.int64, device="cuda")
    dist.all_reduce(tensor, dist.ReduceOp.BOR)
    torch.cuda.synchronize()
    if rank == 0:
        dist.all_reduce(torch.ones(5, dtype=torch.int64, device="cuda"), dist.ReduceOp.BOR)
        backend_of().abort()
        assert tensor.add_(1).tolist() == [2] * 4
        post("aborted")
    await_post("aborted")
    backend_of().abort()


def test_an_abort_during_a_derived_call_leaves_the_device_usable():
    run_simulated(_aborts, backend="nccl-library")
