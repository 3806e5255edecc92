"""The clock measures being stuck, a group ends without sitting out its timeout, and no failure goes unseen."""

import logging
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import models
import recording
from c10dplug import backend_of, hookimpl
from c10dplug.runtime.process import exiting
from ranks import await_post, post, run_ranks
from recording import eventually

register_plugins = models.register_plugins
LONG = 600  # A timeout that no test may sit out.
SHORT = 2.0


def _steady_peer(rank):
    """The queue takes twice the timeout, and no step more than an eighth of it."""
    dist.barrier()
    backend_of().set_timeout(timedelta(seconds=SHORT))
    futures = []
    for _ in range(16):
        time.sleep(rank * SHORT / 8)
        futures.append(dist.all_reduce(torch.ones(1, dtype=torch.int64), async_op=True).get_future())
        futures.append((dist.isend if rank else dist.irecv)(torch.ones(1), 1 - rank).get_future())
    assert [value[0].item() for value in torch.futures.wait_all(futures)] == [2, 1] * 16


@pytest.mark.parametrize("backend", ["plug-gloo", "plug-shm", "blocking", "polled", "patient"])
def test_queue_behind_a_steady_peer_does_not_time_out(backend):
    run_ranks(_steady_peer, backend=backend)


def _steady_batch(rank):
    dist.barrier()
    backend_of().set_timeout(timedelta(seconds=SHORT))
    if rank == 0:
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, torch.ones(1), 1) for _ in range(12)])[0].wait()
        dist.irecv(torch.ones(1), 1).wait(timedelta(seconds=LONG))  # A wait's own limit can be the longer one.
    else:
        for pause in *[SHORT / 8] * 12, 1.25 * SHORT:
            time.sleep(pause)
            dist.send(torch.ones(1), 0)


def test_batch_behind_a_steady_peer_and_a_patient_wait_do_not_time_out():
    run_ranks(_steady_batch)


def _standing(rank):
    tensor = torch.full((1 << 20,), float(rank))  # Too large for a socket's buffer.
    work = dist.irecv(tensor, 1) if rank == 0 else None
    dist.barrier()
    backend_of().set_timeout(timedelta(seconds=SHORT))
    own = dist.isend(torch.ones(1 << 20), 1) if rank == 0 else None
    if work:
        with pytest.raises(dist.DistBackendError, match="still running"):
            work.wait(timedelta(milliseconds=100))
    for _ in range(8):
        assert not (work and work.is_completed())
        time.sleep(SHORT / 5)
        dist.barrier()
    if rank == 1:
        dist.send(tensor, 0)
        dist.recv(tensor, 0)
    assert rank or (work.wait() and own.wait())
    assert tensor.eq(1).all()


@pytest.mark.parametrize("backend", ["plug-gloo", "plug-shm"])
def test_standing_messages_do_not_time_out(backend):
    run_ranks(_standing, backend=backend)


def _behind_a_receive(rank):
    if rank == 0:
        backend_of().set_timeout(timedelta(seconds=0.2))
        dist.irecv(tensor := torch.ones(1), 1)
        with pytest.raises(dist.DistBackendError, match=r"all_reduce .* timed out after 0.2 s, behind recv"):
            dist.all_reduce(tensor)
        post("done")
    await_post("done")
    models.unstick_all()


@pytest.mark.parametrize("backend", ["plug-gloo", "blocking"])
def test_receive_is_timed_while_a_collective_is_behind_it(backend):
    run_ranks(_behind_a_receive, backend=backend)


def _destroy_with(rank, case):
    exiting.GRACE_SECONDS = 0.3
    large = torch.ones(1 << 20)
    if case == "two sends":
        dist.isend(large, 1 - rank)
    elif rank == 0:
        with pytest.raises(dist.DistBackendError, match="rank 1 failed first: the group was destroyed with"):
            dist.barrier()
    elif case == "receive":
        dist.irecv(large, 0)
    else:
        with pytest.raises(ValueError, match="bad batch"):
            try:
                dist.isend(large, 0)
                raise ValueError("bad batch")
            finally:
                dist.destroy_process_group()


@pytest.mark.parametrize("case", ["receive", "send while unwinding", "two sends"])
@pytest.mark.parametrize("backend", ["plug-gloo", "plug-shm"])
def test_destroy_gives_up_unmatched_messages_and_tells_the_peers(backend, case):
    run_ranks(_destroy_with, case, backend=backend, timeout=LONG)


def _late_receiver(rank):
    exiting.GRACE_SECONDS = 0.1
    if rank == 0:
        dist.isend(torch.ones(1), 1)
    else:
        time.sleep(1)
        dist.recv(tensor := torch.zeros(1), 0)
        assert tensor.item() == 1


def test_destroy_lets_a_send_reach_a_late_peer():
    run_ranks(_late_receiver)


def _listener(rank):
    exiting.GRACE_SECONDS = 0.1
    store, tensor = dist.distributed_c10d._get_default_store(), torch.zeros(1)
    if rank == 0:
        future = dist.irecv(tensor, 1).get_future()
        dist.destroy_process_group()
        store.set("destroyed", "")
        assert future.wait()[0].item() == 1
    else:
        await_post("destroyed")
        dist.send(torch.ones(1), 0)


def test_destroy_leaves_a_receive_to_its_waiter():
    run_ranks(_listener, timeout=LONG)


def _unwaited_failure(rank):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logging.getLogger("c10dplug").addHandler(handler)
    aborted = dist.new_group()
    dist.barrier(aborted)
    if rank == 0:
        backend_of(aborted).abort()
        backend_of().set_timeout(timedelta(seconds=0.1))
        dist.all_reduce(torch.ones(1), async_op=True)
        eventually(lambda: records)
        post("done")
        assert "all_reduce (sequence number 1) timed out" in records[0].getMessage()
    await_post("done")


def test_failure_that_no_call_raises_is_logged_and_an_abort_is_not():
    run_ranks(_unwaited_failure)


def _monitored(rank):
    dist.monitored_barrier()
    if rank < 2:
        with pytest.raises(dist.DistBackendError, match="rank 2 did not arrive within 1 s"):
            await_post("here") if rank == 0 else threading.Timer(0.1, post, ["here"]).start()
            dist.monitored_barrier(timeout=timedelta(seconds=1))
        post(f"raised {rank}")
    for peer in range(2):
        await_post(f"raised {peer}")


def test_monitored_barrier_names_the_absent_rank():
    run_ranks(_monitored, size=3, timeout=LONG)


def _skips_collectives(rank):
    class Unanswered(recording.Interruptible):
        @hookimpl
        def all_reduce(self, tensor, op):
            self.recv(tensor, 1)

        @hookimpl
        def barrier(self):
            self.recv(torch.ones(1), 1 - rank)

    recording.register("unanswered", Unanswered, blocking=True, interruptible=True)
    group = dist.new_group(backend="unanswered", timeout=timedelta(seconds=LONG))
    for _ in range(2 * (rank == 0)):
        dist.all_reduce(torch.ones(1), group=group, async_op=True)
    with pytest.raises(dist.DistBackendError, match="before the barrier number 0 on rank 1 and 2 on rank 0"):
        dist.barrier()
        dist.monitored_barrier(group, timedelta(seconds=4))


def test_monitored_barrier_keeps_its_limit_when_a_rank_has_skipped_a_call_that_nothing_compares():
    run_ranks(_skips_collectives, timeout=LONG)
