import pytest
import torch
import torch.distributed as dist

from c10dplug import PluginError
from ranks import run_ranks

ON = {"C10DPLUG_OBSERVERS": "consistency"}
ODD_CALLS = {
    "size": (lambda: dist.all_reduce(torch.ones(5)), r"all_reduce\(5 x torch.float32, SUM\)"),
    "dtype": (lambda: dist.all_reduce(torch.ones(4, dtype=torch.int32)), r"all_reduce\(4 x torch.int32"),
    "op": (lambda: dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX), "all_reduce.*MAX"),
    "collective": (dist.barrier, "barrier"),
}


def _disagree(rank, mistake):
    dist.all_reduce(tensor := torch.ones(4))
    assert tensor.tolist() == [3] * 4
    call, description = ODD_CALLS[mistake]
    with pytest.raises(dist.DistBackendError, match=f"rank 1 called {description}"):
        call() if rank == 1 else dist.all_reduce(tensor)


@pytest.mark.parametrize("mistake", ODD_CALLS)
def test_every_rank_names_the_odd_one(mistake):
    run_ranks(_disagree, mistake, size=3, env=ON)


def _unknown(rank):
    with pytest.raises(PluginError, match=r"'nope', which is not installed; the observers are .*consistency"):
        dist.init_process_group("plug-gloo", store=dist.HashStore(), rank=0, world_size=1)


def test_unknown_observer():
    run_ranks(_unknown, size=1, backend=None, env={"C10DPLUG_OBSERVERS": "nope"})
