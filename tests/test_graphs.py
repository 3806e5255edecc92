"""Staged and derived operations in a CUDA graph, on the stand-in. STREAM-5 captures only those that a library has."""

import torch
import torch.distributed as dist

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
