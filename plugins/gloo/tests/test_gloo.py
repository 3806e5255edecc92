import os

import pytest
import torch
import torch.distributed as dist

from ranks import run_ranks


def _policies(rank):
    threads = [os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")]
    return os.sched_getscheduler(0), os.SCHED_BATCH in threads


def test_only_gloos_threads_get_the_batch_policy():
    assert run_ranks(_policies) == [(os.SCHED_OTHER, True)] * 2


def _native_routes(rank):
    size = dist.get_world_size()
    output = torch.empty(size, dtype=torch.int64)
    dist.all_to_all_single(output, torch.arange(size) + 10 * rank)
    assert output.tolist() == [10 * peer + rank for peer in range(size)]
    for numel in 3, 100_000:
        dist.broadcast(tensor := torch.arange(numel) + rank, 2)
        assert torch.equal(tensor, torch.arange(numel) + 2)
    with pytest.raises(TypeError, match="pg_options"):
        dist.new_group(pg_options="fast")


def test_routes_of_larger_groups():
    run_ranks(_native_routes, size=5)
