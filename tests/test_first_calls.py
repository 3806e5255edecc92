"""Calls with streams in which the library connects, and so keeps the host. They run on the C++ device."""

import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from c10dplug import backend_of
from c10dplug.bridge.version import RELEASE
from demo import needs_demo, register_variant, run_on_demo
from ranks import await_post, post
from recording import eventually

pytestmark = needs_demo
HANDLED = {"C10DPLUG_HANDLE_FAILURES": "1"}
connecting = []  # What each call of the library does first.


class SlowToConnect:
    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        for step in connecting if name in ("allreduce", "send", "recv", "_allgather_base") else ():
            step()
        return getattr(self._backend, name)

    def abort(self):
        """A connection that is half made cannot be aborted."""


def register_plugins():
    def construct(self, context):
        super(type(self), self).__init__(context)
        self.backend = SlowToConnect(self.backend)

    register_variant("lazy", {"__init__": construct}, connects_lazily=True)


def _ephemeral(rank):
    backend_of().set_timeout(timedelta(seconds=0.2))
    backend_of()._add_ephemeral_timeout(timedelta(minutes=1))
    connecting.append(lambda: (post(f"came {rank}"), await_post(f"came {1 - rank}")))
    time.sleep(1.5 * rank)
    dist.all_reduce(tensor := torch.ones(1).to("demo"))
    assert tensor.cpu().item() == 2


def test_a_first_call_has_the_ephemeral_timeout():
    run_on_demo(_ephemeral, backend="lazy")


def _monitored(rank):
    if rank == 0:
        connecting.append(lambda: await_post("raised"))
        with pytest.raises(dist.DistBackendError, match=r"after 0\.3 s.* Rank 1 failed to pass"):
            dist.monitored_barrier(timeout=timedelta(seconds=0.3))
        post("raised")
    eventually(lambda: backend_of().get_error().name != "SUCCESS")


@pytest.mark.skipif(RELEASE >= (2, 14), reason="this torch monitors a barrier only on the CPU")
def test_a_monitored_barrier_keeps_its_limit_as_a_first_call():
    run_on_demo(_monitored, backend="lazy", env=HANDLED, timeout=600)


def _interrupted(rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if rank == 0:
        connecting.append(lambda: (signal.pthread_kill(threading.main_thread().ident, signal.SIGINT), time.sleep(0.1)))
    for _ in range(3):
        tensor = torch.full((4,), 5.0 * rank).to("demo")
        if rank:
            dist.send(tensor, 0)
        else:
            with pytest.raises(KeyboardInterrupt):
                dist.recv(tensor, 1)
        assert tensor.cpu().tolist() == [5] * 4


def test_a_receive_has_ordered_the_stream_when_ctrl_c_comes_out():
    run_on_demo(_interrupted, backend="lazy")


def _aborted(rank):
    tensor, connected, backend = torch.ones(4).to("demo"), threading.Event(), backend_of()
    if rank == 1:
        backend._group._connection.notices.unsubscribe()  # As if the store hung: it hears of no failure.
        post("deaf")
        dist.all_reduce(tensor)
        tensor.cpu()
        return post("reduced")
    await_post("deaf")
    connecting.append(lambda: (post("stuck"), connected.wait()))
    threading.Thread(target=lambda: (await_post("stuck"), backend.abort())).start()
    with pytest.raises(dist.DistBackendError, match="aborted"):
        dist.all_reduce(tensor)
    tensor.fill_(7).cpu()
    connected.set()
    await_post("reduced")
    eventually(backend._group.queue.is_empty)
    assert tensor.cpu().tolist() == [7] * 4


def test_a_first_call_that_the_program_aborts_writes_nothing():
    run_on_demo(_aborted, backend="lazy", env={"C10DPLUG_HANDLE_FAILURES": "1"})  # Or the deaf peer would end it.
