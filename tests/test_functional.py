"""The functional operators that only some torch releases have, and that the suite leaves out."""

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _get_work_registry_size as registry_size

from ranks import run_ranks

functional = torch.ops._c10d_functional


def _messages(rank):
    name, sent = dist.group.WORLD.group_name, torch.full((3,), rank + 1.0)
    single = functional.irecv(torch.zeros(3), 0, 0, name) if rank else functional.isend(sent, 1, 0, name)
    assert functional.wait_tensor(single).tolist() == [1] * 3 * rank
    assert registry_size() == 0
    batch = functional.batch_p2p_ops(["isend", "irecv"], [1 - rank] * 2, [0, 0], [sent, torch.zeros(3)], name)
    assert [functional.wait_tensor(each).tolist() for each in batch] == [[], [2 - rank] * 3]
    assert registry_size() == 0


@pytest.mark.skipif(not hasattr(functional, "batch_p2p_ops"), reason="this torch has no functional messages")
def test_messages_leave_the_registry_empty():
    run_ranks(_messages)


def _rooted(rank):
    name, mine = dist.group.WORLD.group_name, torch.arange(2.0) + 10 * rank
    results = [
        functional.reduce(mine, 1, "sum", name),
        functional.gather(mine, 1, name),
        functional.scatter(mine, 1, name),
    ]
    reduced, gathered, scattered = (each.flatten().tolist() for each in functional.wait_tensors(results))
    assert (scattered, registry_size()) == ([10 + rank], 0)
    assert rank == 0 or (reduced, gathered) == ([10, 12], [0, 1, 10, 11])


@pytest.mark.skipif(not hasattr(functional, "gather"), reason="this torch has no rooted functional collectives")
def test_rooted_collectives():
    run_ranks(_rooted)
