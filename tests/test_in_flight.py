"""Collectives that are in flight together end in the order issued."""

import pytest
import torch
import torch.distributed as dist

from ranks import run_ranks


def _in_order(rank):
    for _ in range(50):
        work = dist.all_reduce(tensor := torch.full((4,), 2.0 * rank), dist.ReduceOp.AVG, async_op=True)
        dist.barrier()
        assert tensor.tolist() == [1] * 4 and work.is_completed()
    for waits_for_the_last in [False, True] * 100:
        order, futures = [], []
        for index in range(3):
            work = dist.all_reduce(torch.ones(4), async_op=True)
            futures.append(work.get_future().then(lambda _, index=index, order=order: order.append(index)))
        if waits_for_the_last:
            work.wait()
        torch.futures.wait_all(futures)
        assert order == [0, 1, 2]


@pytest.mark.parametrize("backend", ["plug-gloo", "plug-shm"])
def test_a_barrier_and_callbacks_come_after_earlier_collectives(backend):
    run_ranks(_in_order, backend=backend)
