"""Failures that need a plugin's help to show: calls that are stuck or raise, and the traffic to the store."""

import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import recording
from c10dplug import backend_of, hookimpl
from c10dplug.runtime.lifecycle.notices import POLL_SECONDS
from c10dplug.runtime.lifecycle.rendezvous import meet
from commands import ROOT, run
from ranks import init_method, run_ranks
from recording import Sockets, eventually, names, note

unstick = threading.Event()


class Troubled(Sockets):
    background_error = None

    @hookimpl
    def broadcast(self, tensor, root):
        note("stuck")
        unstick.wait()

    @hookimpl
    def all_reduce(self, tensor, op):
        if self.context.rank == 1:
            raise OSError("the link is down")
        unstick.wait()

    @hookimpl
    def get_error(self):
        return Troubled.background_error


def register_plugins():
    recording.register("troubled", Troubled)


def _stuck(rank, ever_returns):
    tensor = torch.ones(4)
    storage = StorageWeakRef(tensor.untyped_storage())
    work = dist.broadcast(tensor, 0, async_op=True)
    eventually(lambda: "stuck" in names())
    dist.group.WORLD.abort()
    with pytest.raises(dist.DistBackendError, match=r"troubled: broadcast \(sequence number 1\) on rank 0.*aborted"):
        work.wait()
    del tensor, work
    gc.collect()
    assert not storage.expired()
    assert "shutdown" not in names()
    if ever_returns:
        unstick.set()
        eventually(lambda: storage.expired() and "shutdown" in names())


@pytest.mark.parametrize("ever_returns", [True, False])
def test_stuck_call_keeps_its_buffers_and_not_the_process(ever_returns):
    run_ranks(_stuck, ever_returns, size=1, backend="troubled")


def _hook_raises(rank):
    with pytest.raises(dist.DistBackendError, match="the link is down") as caught:
        dist.all_reduce(torch.ones(1))
    unstick.set()
    return backend_of().get_error().name, "rank 1 failed first" in str(caught.value), type(caught.value.__cause__)


def test_exception_in_a_hook_reaches_every_rank():
    remote = ("REMOTE_ERROR", True, type(None))
    assert run_ranks(_hook_raises, size=3, backend="troubled") == [remote, ("COMM_ERROR", False, OSError), remote]


def _background_error(rank):
    work = dist.broadcast(torch.ones(1), 0, async_op=True)
    Troubled.background_error = "ECC error"
    with pytest.raises(dist.DistBackendError, match="ECC error"):
        work.wait()
    unstick.set()


def test_background_error_fails_pending_work():
    run_ranks(_background_error, size=1, backend="troubled")


def _wait_timeout(rank):
    store, tensor = dist.distributed_c10d._get_default_store(), torch.ones(1)
    if rank == 1:
        store.wait(["expired"])
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="still running"):
            work.wait(timedelta(milliseconds=10))
        store.set("expired", "")
    work.wait()
    assert tensor.item() == 2


def test_expired_wait_can_be_repeated():
    run_ranks(_wait_timeout)


def _polls(rank):
    from c10dplug.runtime.lifecycle.notices import _Poller

    conversations, talk = [], _Poller._read
    _Poller._read = lambda self, store: (conversations.append(time.monotonic()), talk(self, store))
    groups = [dist.new_group() for _ in range(8)]
    time.sleep(2 * POLL_SECONDS)
    assert conversations == []
    works = [dist.broadcast(torch.ones(1), 0, group, async_op=True) for group in groups]
    eventually(lambda: len(conversations) >= 4)
    assert len(conversations) <= (time.monotonic() - began) / POLL_SECONDS
    unstick.set()
    for work in works:
        work.wait()


began = time.monotonic()


def test_groups_share_one_poll_and_idle_ones_make_none():
    run_ranks(_polls, size=1, backend="troubled")


def _lost_store(rank):
    """The last process hosts the store and is no member."""
    side = dist.FileStore(init_method().removeprefix("file://"), 3)
    if rank == 2:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        side.set("port", str(store.port))
        side.wait(["joined 0", "joined 1"])
        side.set("pid", str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    store = dist.TCPStore("127.0.0.1", int(side.get("port")))
    dist.init_process_group("plug-gloo", store=store, rank=rank, world_size=2)
    side.set(f"joined {rank}", "")
    side.wait(["pid"])
    eventually(lambda: backend_of().get_error() and backend_of()._group._connection.notices.store_error)
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor.item() == 2
    if rank == 0:
        backend_of().set_timeout(timedelta(seconds=0.1))
        with pytest.raises(dist.DistBackendError, match=r"timed out.*the store was lost too"):
            dist.all_reduce(tensor)
        side.set("done", "")
    side.wait(["done"])


def test_lost_store_spares_healthy_traffic_and_hangs_nothing():
    run_ranks(_lost_store, size=3, backend=None, exit_codes={2: -signal.SIGKILL})


def _absent_rank(rank):
    store = dist.HashStore()
    with pytest.raises(dist.DistStoreError, match=r"waiting for ranks \[1\]"):
        dist.init_process_group("plug-gloo", store=store, rank=0, world_size=2, timeout=timedelta(seconds=0.2))


def test_creation_names_the_absent_rank():
    run_ranks(_absent_rank, size=1, backend=None)


SLOW_TO_CLOSE = """
import time, torch.distributed as dist, recording
from c10dplug import hookimpl

class Slow(recording.Interruptible):
    @hookimpl
    def shutdown(self):
        time.sleep(1.5)
        print("closed", flush=True)

recording.register("slow", Slow, interruptible=True)
dist.init_process_group("slow", store=dist.HashStore(), rank=0, world_size=1)
dist.group.WORLD.abort()
time.sleep(0.1)
"""


def test_exit_waits_for_a_communicator_that_is_closing():
    """A thread that returns from C++ while Python finalises would abort the process."""
    path = os.pathsep.join(str(ROOT / folder) for folder in ("tests/support", "examples/plugins"))
    assert "closed" in run(sys.executable, "-c", SLOW_TO_CLOSE, PYTHONPATH=path)


def _child_destroys(rank):
    work = dist.irecv(torch.zeros(1), 1) if rank == 0 else None
    if (child := os.fork()) == 0:
        backend_of().abort()
        dist.destroy_process_group()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()
    work.wait() if work else dist.send(torch.ones(1), 0)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("backend", ["plug-gloo", "plug-shm"])
def test_forked_child_cannot_end_its_parents_group(backend):
    run_ranks(_child_destroys, backend=backend)


def test_rank_that_gave_up_joining_can_try_again():
    store, patient = dist.HashStore(), timedelta(seconds=30)
    with ThreadPoolExecutor(2) as threads:
        tokens = [threads.submit(meet, store, 0, 3, patient)]
        eventually(lambda: store.num_keys() >= 2)
        with pytest.raises(dist.DistStoreError):
            meet(store, 1, 3, timedelta(seconds=0.1))
        tokens.append(threads.submit(meet, store, 2, 3, patient))
        time.sleep(0.2)
        own = meet(store, 1, 3, patient)
    assert [token.result() for token in tokens] == [own, own]
