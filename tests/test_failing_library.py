"""A library that raises or sticks: no buffer is freed under it, no caller hangs, and the peers hear who failed."""

import ctypes
import gc
import signal
import sys
import threading
import time
import weakref
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import models
import recording
from c10dplug import PluginError, backend_of, hookimpl
from c10dplug.kits import NativeCommunicator
from c10dplug.runtime.process import exiting
from c10dplug.runtime.process.watchdog import watchdog
from engine import violations
from models import Fault
from ranks import await_post, post, run_ranks
from recording import Sockets, eventually, names

LONG = 600  # A timeout that no test may sit out.
unstick = threading.Event()


class Wrapped(NativeCommunicator):
    def __init__(self, context):
        super().__init__(context, dist.ProcessGroupGloo(context.store, context.rank, context.size, context.timeout))


class Connecting:
    """Rank 0 waits for rank 1, as a real library's constructor does."""

    on_rank_1 = None

    def __init__(self, context):
        Connecting.on_rank_1() if context.rank else unstick.wait()

    @hookimpl
    def all_gather(self, output, input):
        unstick.wait()

    @hookimpl
    def shutdown(self):
        recording.note("shutdown")


class Locked(Sockets):
    @hookimpl
    def barrier(self):
        unstick.wait()

    @hookimpl
    def get_error(self):
        unstick.wait()


def register_plugins():
    models.register_plugins()
    recording.register("wrapped-as-blocking", Wrapped, tags=True)
    recording.register("connecting", Connecting)
    recording.register("locked", Locked)
    recording.register("returns-late", ReturnsLate)


def _fails_in_a_batch(rank, place, sticks, countdown):
    tensors = [torch.ones(2), torch.ones(4)[::2], torch.ones(2)]
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
    if rank == 1:
        models.faults.append(Fault(place, sticks, countdown))
        backend_of().set_timeout(timedelta(seconds=0.3 if sticks else LONG))
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        if rank == 1:
            calls = dist.irecv, dist.irecv, dist.isend
            dist.batch_isend_irecv([dist.P2POp(*pair, 0) for pair in zip(calls, tensors, strict=True)])[0].wait()
        else:
            dist.recv(tensors[0], 1, tag=int("concurrent_p2p" in models.MODELS[dist.get_backend()]))
            dist.barrier()
    del tensors
    gc.collect()
    post(f"raised {rank}")
    await_post(f"raised {1 - rank}")
    models.unstick_all()
    eventually(lambda: gc.collect() is not None and all(storage.expired() for storage in storages))
    eventually(lambda: not models.communicators and not models.pins)
    assert violations == []


@pytest.mark.parametrize(
    ("backend", "place", "sticks", "countdown"),
    [
        ("handles-concurrent", "send", False, 1),
        ("handles-concurrent", "recv", True, 2),
        ("handles-interruptible", "send", True, 1),
        ("handles-coalescing-pinning", "start_coalescing", False, 1),
        ("handles-coalescing-pinning", "send", False, 1),
        ("handles-coalescing-pinning", "end_coalescing", False, 1),
        ("handles-coalescing-pinning", "end_coalescing", True, 1),
        ("handles-coalescing-pinning", "register_work", False, 1),
        ("handles-coalescing-pinning", "register_work", True, 1),
        ("blocking-concurrent", "send", False, 1),
        ("blocking-coalescing", "recv", False, 1),
        ("polled", "send", False, 1),
        ("polled-interruptible", "recv", False, 2),
    ],
)
def test_failure_at_any_point_of_a_batch(backend, place, sticks, countdown):
    run_ranks(_fails_in_a_batch, place, sticks, countdown, backend=backend, timeout=LONG)


def _registers_after_the_failure(rank):
    backend_of().abort()
    with pytest.raises(dist.DistBackendError, match="aborted"):
        dist.all_reduce(torch.ones(1), async_op=True)
    assert not models.pins


def test_a_failed_group_refuses_a_work_that_it_would_register():
    run_ranks(_registers_after_the_failure, backend="handles-coalescing-pinning")


def _returns_a_handle(rank):
    with pytest.raises(PluginError, match="hook all_reduce returned a handle, though the plugin declares blocking"):
        dist.all_reduce(torch.ones(1))


def test_blocking_hook_that_returns_a_handle():
    run_ranks(_returns_a_handle, size=1, backend="wrapped-as-blocking")


def _constructor(rank, sticks):
    def refuse():
        raise OSError("no such card")

    Connecting.on_rank_1 = unstick.wait if sticks else refuse
    timeout = timedelta(seconds=2 if sticks and rank else LONG)
    expected = "connecting timed out after 2 s" if sticks else "no such card"
    dist.barrier()
    with pytest.raises(OSError if rank and not sticks else dist.DistBackendError, match=expected) as caught:
        dist.new_group(backend="connecting", timeout=timeout)
    assert rank == 1 or "rank 1 failed first" in str(caught.value)
    unstick.set()
    eventually(lambda: names() == ["shutdown"] * (sticks or rank == 0))  # Of the constructor that was left behind.
    dist.barrier()


@pytest.mark.parametrize("sticks", [False, True])
def test_constructor_that_fails_on_one_rank(sticks):
    run_ranks(_constructor, sticks)


def _fails_while_peer_connects(rank):
    Connecting.on_rank_1 = list
    if rank == 0:  # The world polls for notices meanwhile, since this is pending.
        work = dist.irecv(torch.ones(1), 1)
        threading.Thread(target=lambda: (await_post("aborted"), time.sleep(1), unstick.set())).start()
    group = dist.new_group(backend="connecting", timeout=timedelta(seconds=LONG))
    if rank == 1:
        backend_of(group).abort()
        post("aborted")
        dist.send(torch.ones(1), 0)
    else:
        failed = dist.barrier(group, async_op=True)
        with pytest.raises(dist.DistBackendError, match="rank 1 failed first"):
            failed.wait()
        assert backend_of(group).get_error().name == "REMOTE_ERROR"
        work.wait()


def test_failure_of_a_peer_is_not_lost_while_connecting():
    run_ranks(_fails_while_peer_connects)


def _other_groups_keep_their_timeouts(rank):
    class Broken:
        def check(self, now):
            watchdog.forget(self)
            raise ZeroDivisionError

    locked = dist.new_group(backend="locked")
    if rank == 0:
        watchdog.watch(Broken())
        for group in locked, None:
            backend_of(group).set_timeout(timedelta(seconds=0.3))
        for work in [dist.barrier(group, async_op=True) for group in (locked, None)]:
            with pytest.raises(dist.DistBackendError, match="timed out"):
                work.wait()
        unstick.set()
        post("done")
    await_post("done")
    unstick.set()


def test_stuck_get_error_or_an_exception_does_not_stop_the_watchdog():
    run_ranks(_other_groups_keep_their_timeouts, timeout=LONG)


def _lets_go(rank):
    def call(tensor):
        with pytest.raises(dist.DistBackendError):
            dist.all_reduce(tensor)

    models.faults.append(Fault("hook"))
    call(tensor := torch.ones(1, dtype=torch.int64))
    alive = weakref.ref(tensor)
    del tensor
    eventually(lambda: gc.collect() is not None and alive() is None)


def test_failed_group_does_not_keep_the_callers_frames():
    run_ranks(_lets_go, backend="blocking-interruptible")


def _any_source(rank):
    if rank == 0:
        backend_of().set_timeout(timedelta(seconds=0.2))
        with pytest.raises(dist.DistBackendError, match="timed out"):
            dist.recv(torch.ones(1))
        post("done")
    await_post("done")


def test_receive_from_any_rank_times_out_though_gloo_cannot_abort_it():
    run_ranks(_any_source)


class ReturnsLate(Sockets):
    """Its barrier is in torch's C++, with the GIL released, until Python has begun to finalise."""

    store = dist.HashStore()

    @hookimpl
    def barrier(self):
        self.store.wait(["finalising"], timedelta(seconds=LONG))


class Finalised:
    def __init__(self, *calls):
        self.calls = calls

    def __del__(self):
        for call in self.calls:
            call()


def _leaves_a_call_behind(rank, status):
    backend_of().set_timeout(timedelta(seconds=0.05))
    with pytest.raises(dist.DistBackendError, match="timed out"):
        dist.barrier(async_op=True).wait()
    if status < 0:
        exiting.LONGEST_SECONDS = 1
        # Python drops this before any module. A module's globals may never go while a thread is left behind.
        sys.ps1 = Finalised(ctypes.CDLL("libstdc++.so.6")["_ZSt9terminatev"])
    else:
        sys.last_to_go = Finalised(partial(ReturnsLate.store.set, "finalising", ""), partial(time.sleep, 0.5))
    sys.exit(status)


def test_call_that_returns_while_python_finalises_does_not_abort_the_process():
    run_ranks(_leaves_a_call_behind, 3, backend="returns-late", size=1, exit_codes={0: 3})


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Python parks such threads itself")
def test_terminate_on_the_main_thread_still_ends_a_process_that_finalises():
    run_ranks(_leaves_a_call_behind, -1, backend="returns-late", size=1, exit_codes={0: -signal.SIGALRM})
