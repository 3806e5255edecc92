"""Ranks get the same bits whichever of their threads adds."""

import pytest
import torch
import torch.distributed as dist

from ranks import run_ranks


def register_plugins():
    import send_recv  # noqa: F401


def _flushing(rank):
    torch.set_num_threads(2)
    torch.set_flush_denormal(rank == 0)
    torch.ones(1 << 20).sum()  # torch's worker threads start, and inherit the mode.
    for count in 4, 60_000:
        for op in dist.ReduceOp.SUM, dist.ReduceOp.AVG:
            torch.set_flush_denormal(False)
            tensor = torch.full((count,), (3e-38, -2.5e-38)[rank])
            expected = (torch.tensor(3e-38) + torch.tensor(-2.5e-38)) / (2 if op == dist.ReduceOp.AVG else 1)
            torch.set_flush_denormal(rank == 0)
            dist.all_reduce(tensor, op)
            assert tensor.view(torch.int32).eq(expected.view(torch.int32)).all(), (count, op)
            assert (torch.tensor(3e-38) / 8 == 0) == (rank == 0)


@pytest.mark.parametrize("backend", ["plug-gloo", "plug-shm", "send-recv"])
def test_no_thread_flushes_denormals_in_a_sum(backend):
    run_ranks(_flushing, backend=backend)
