"""ProcessGroupPlugin serves every collective, and torchft's own groups do not notice it."""

import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupGloo

from c10dplug.torchft import ProcessGroupPlugin
from ranks import run_ranks

TIMEOUT = timedelta(seconds=60)


def calls(rank, group, async_op):
    """Yield each call's work and outputs."""

    def zeros(*sizes):
        return [torch.zeros(size) for size in sizes]

    how, mine = {"group": group, "async_op": async_op}, torch.arange(2.0) + 10 * rank
    yield dist.all_reduce(out := mine.clone(), **how), [out]
    yield dist.all_reduce_coalesced(outs := [mine + 1, mine + 2], **how), outs
    yield dist.broadcast(out := mine.clone(), group_src=1, **how), [out]
    yield dist.reduce(out := mine.clone(), group_dst=1, **how), [out] * rank
    yield dist.all_gather(outs := zeros(2, 2), mine, **how), outs
    yield dist.all_gather_into_tensor(out := torch.zeros(4), mine, **how), [out]
    yield dist.all_gather_coalesced([[each] for each in outs], [mine + 1], **how), outs
    yield dist.reduce_scatter(out := torch.zeros(2), [mine, mine + 1], **how), [out]
    yield dist.reduce_scatter_tensor(out := torch.zeros(1), mine, **how), [out]
    yield dist.all_to_all(outs := zeros(2, 2), [mine, mine + 1], **how), outs
    yield dist.all_to_all_single(out := torch.zeros(2), mine, **how), [out]
    yield dist.gather(mine, (outs := zeros(2, 2) * rank) or None, group_dst=1, **how), outs
    yield dist.scatter(out := torch.zeros(2), [mine, mine + 1] if rank else None, group_src=1, **how), [out]
    yield dist.barrier(**how), []
    out = mine.clone()
    yield dist.isend(out, group=group, group_dst=0) if rank else dist.irecv(out, group=group, group_src=1), [out]
    yield dist.isend(mine + 1, group=group, group_dst=0) if rank else dist.irecv(out, group=group), [out]
    members = [
        dist.P2POp(op, tensor, group=group, group_peer=1 - rank)
        for op, tensor in [(dist.isend, mine), (dist.irecv, out)]
    ]
    [work.wait() for work in dist.batch_isend_irecv(members)]
    yield None, [out]
    outs = [mine + 1, mine + 2]
    with dist._coalescing_manager(group, torch.device("cpu"), async_op) as block:
        for each in outs:
            dist.all_reduce(each, group=group)
    yield block, outs
    yield dist.monitored_barrier(group), []
    dist.all_gather_object(objects := [None, None], rank, group=group)
    yield None, [torch.tensor(objects)]


def results(rank, group, async_op):
    found = []
    for work, outputs in calls(rank, group, async_op):
        if work is not None:
            work.wait()
        found.append([each.tolist() for each in outputs])
    return found


def configured(group, port, name, rank):
    group.configure(f"127.0.0.1:{port}/{name}", "replica", rank, 2)
    return group


def _groups(rank, port):
    warnings.simplefilter("ignore", FutureWarning)
    group = configured(ProcessGroupPlugin("plug-gloo", TIMEOUT), port, "ours", rank)
    for async_op in False, True:
        assert results(rank, group, async_op) == results(rank, dist.group.WORLD, async_op)

    theirs = configured(ProcessGroupGloo(TIMEOUT), port, "theirs", rank)
    dist.all_to_all_single(out := torch.zeros(2), torch.ones(2), group=theirs)
    assert out.tolist() == [1, 1]

    dist.barrier()
    group.parent.abort()
    with pytest.raises(dist.DistBackendError):
        dist.all_reduce(out, group=group)
    group.shutdown()


def test_every_collective_gives_what_a_plain_group_gives():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    run_ranks(_groups, store.port)
