"""A rank that is late, or stopped in the middle of a call, fails too and changes nothing for the others."""

import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from c10dplug import backend_of
from ranks import await_post, post, run_ranks

MIB = 1 << 20


def _late(rank):
    for key, call in enumerate((dist.all_reduce, lambda tensor, group: dist.barrier(group))):
        group = dist.new_group()
        tensor = backend_of(group).allocate_tensor(MIB, dtype=torch.int32).fill_(1)
        if rank:
            await_post(f"failed {key}")
        else:
            backend_of(group).set_timeout(timedelta(milliseconds=50))
        with pytest.raises(dist.DistBackendError):
            call(tensor, group=group)
        post(f"failed {key}")
        dist.barrier()
        assert tensor.eq(1).all()


def test_a_late_rank_fails_and_all_keep_their_values():
    run_ranks(_late, backend="plug-shm")


def _stopped(rank):
    pids, group = [None, None], dist.new_group()
    dist.all_gather_object(pids, os.getpid())
    allocator = backend_of(group).mem_allocator
    whole = allocator.allocate(8 * MIB, torch.int32).fill_(3)
    tensor = whole[5:-5].zero_()

    def stop_the_peer():
        await_post("running")
        os.kill(pids[1], signal.SIGSTOP)
        backend_of(group).set_timeout(timedelta(milliseconds=100))

    dist.all_reduce(tensor, group=group)
    if rank == 0:
        threading.Thread(target=stop_the_peer).start()
    with pytest.raises(dist.DistBackendError):
        post("running")
        while True:
            dist.all_reduce(tensor, group=group)
            assert tensor[-5000] == 0
    assert whole[:5].eq(3).all() and whole[-5:].eq(3).all()
    if rank == 0:
        kept = [tensor.fill_(7), allocator.allocate(MIB, torch.int32).fill_(7)]
        assert allocator.offset_of(kept[1]) < 0
        os.kill(pids[1], signal.SIGCONT)
    dist.barrier()
    assert rank or all(each.eq(7).all() for each in kept)


def test_a_stopped_rank_writes_to_no_tensor_when_it_wakes():
    run_ranks(_stopped, backend="plug-shm")
