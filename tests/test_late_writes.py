"""Once a call has raised, neither the library nor a late peer writes to its tensors."""

import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from typing import ClassVar

import numpy
import pytest
import torch
import torch.distributed as dist

import engine
import models
import recording
from c10dplug import backend_of, hookimpl
from c10dplug.runtime.process.threads import pool
from ranks import await_post, post, run_ranks

COUNT = 100_000
KINDS = {
    "whole": lambda: torch.ones(COUNT, dtype=torch.int64),
    "part": lambda: torch.ones(2 * COUNT, dtype=torch.int64)[:COUNT],
    "strided": lambda: torch.ones(2 * COUNT, dtype=torch.int64)[::2],
    "numpy": lambda: torch.from_numpy(numpy.ones(COUNT, dtype=numpy.int64)),
    "shared": lambda: torch.ones(COUNT, dtype=torch.int64).share_memory_(),
}
CALLS = {
    "native": lambda group, tensor: dist.all_reduce(tensor, group=group),
    "future": lambda group, tensor: dist.all_reduce(tensor, group=group, async_op=True).get_future().wait(),
    "derived": lambda group, tensor: dist.broadcast(tensor, 1, group),
    "message": lambda group, tensor: (dist.send if group.rank() else dist.recv)(tensor, 1 - group.rank(), group),
}


def register_plugins():
    import send_recv  # noqa: F401

    models.register_plugins()


def _late_peer(rank):
    cases = [(kind, call, dist.new_group(), KINDS[kind]()) for kind in KINDS for call in CALLS]
    for _, _, group, _ in cases:
        backend_of(group).set_timeout(timedelta(seconds=0.1 if rank == 0 else 0.4))
    if rank == 1:
        await_post("refilled")
        time.sleep(0.2)  # Late by its own timeout too.
    for kind, call, group, tensor in cases:
        address, view = tensor.data_ptr(), tensor[:]
        with pytest.raises(RuntimeError, match="timed out"):
            CALLS[call](group, tensor)
        tensor.fill_(7)
        assert view.eq(7).all() and (kind == "whole" or tensor.data_ptr() == address), (kind, call)
    post("came" if rank else "refilled")
    await_post("came")
    assert [(kind, call) for kind, call, _, tensor in cases if not tensor.eq(7).all()] == []
    assert not engine.violations


@pytest.mark.parametrize("backend", ["send-recv", "handles-concurrent", "polled", "patient", "plug-gloo"])
def test_a_late_peer_fails_and_changes_nothing(backend):
    run_ranks(_late_peer, backend=backend)


def _beside_a_healthy_group(rank):
    failing, healthy, (first, second) = dist.new_group(), dist.new_group(), torch.ones(2 * COUNT).long().chunk(2)
    if rank == 0:
        work = dist.all_reduce(second, group=healthy, async_op=True)
        backend_of(failing).set_timeout(timedelta(seconds=0.1))
        with pytest.raises(dist.DistBackendError, match="timed out"):
            dist.all_reduce(first, group=failing)
        post("failed")
        work.wait()
    else:
        await_post("failed")
        dist.all_reduce(second, group=healthy)
    assert second.eq(2).all()


def test_the_rest_of_the_storage_still_gets_its_result():
    run_ranks(_beside_a_healthy_group, backend="polled")


def _input_reused(rank):
    group, tensor = dist.new_group(), torch.full((COUNT,), 1 - rank)
    if rank == 0:
        work = dist.isend(tensor, 1, group)
        while not engine_of(group).unfinished:
            time.sleep(0.01)
        backend_of(group).abort()
        with pytest.raises(dist.DistBackendError):
            work.wait()
        tensor.fill_(7)
        post("refilled")
    else:
        await_post("refilled")
        request = engine_of(group).begin(engine.Request(buffer := engine.Buffer(tensor)))
        engine_of(group).receive(request, 0, buffer.write)  # As a peer does that has not heard of the failure.
        assert request.done.wait(30) and tensor.eq(1).all()
        post("received")
    await_post("received")


def engine_of(group):
    return backend_of(group)._group.link.communicator.engine


def test_the_library_goes_on_reading_the_old_values():
    run_ranks(_input_reused, backend="polled")


def _workers_of_gloo(rank):
    tensor = torch.empty(1 << 22, dtype=torch.float16)
    for _ in range(12):
        group = dist.new_group()
        with pytest.raises(dist.DistBackendError, match="disagree"):
            dist.all_reduce(tensor.fill_(1), (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT)[rank], group)
        bits = tensor.view(torch.int64).fill_(7)
        time.sleep(0.03)
        assert bits.eq(7).all()


def test_gloos_worker_has_stopped_adding():
    run_ranks(_workers_of_gloo)


class GivesUp:
    """A library whose own timeout raises, and leaves the receive posted."""

    posted: ClassVar[list] = []

    def __init__(self, context):
        pass

    @hookimpl
    def send(self, tensor, peer):
        return self

    @hookimpl
    def recv(self, tensor, peer):
        self.posted.append(tensor)
        return self

    def wait(self):
        raise TimeoutError


def _library_gives_up(rank):
    recording.register("gives-up", GivesUp, blocking=False)
    group, tensor = dist.new_group(backend="gives-up"), torch.zeros(4)
    if rank == 0:
        work = dist.irecv(tensor, 1, group)
        work.get_future_result()
        recording.eventually(lambda: backend_of(group)._group.queue.is_empty())
        with pytest.raises(dist.DistBackendError, match="TimeoutError"):
            work.wait()
        GivesUp.posted[0].fill_(1)
        assert tensor.eq(0).all()


def test_a_handle_that_has_raised_keeps_only_the_old_block():
    run_ranks(_library_gives_up)


def _short_message(rank):
    for tensor in torch.full((8,), 5.0)[:4], torch.full((8,), 5.0)[::2]:
        if rank == 0:
            dist.recv(tensor)
            assert tensor.tolist() == [1, 1, 5, 5]
        else:
            dist.send(torch.ones(2), 0)


def test_a_copy_brings_no_stale_memory_with_a_short_message():
    run_ranks(_short_message)


def _hung_store(rank, port, server):
    register_plugins()
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("patient", store=store, rank=rank, world_size=2)
    dist.barrier()
    if rank == 0:
        backend_of().set_timeout(timedelta(seconds=0.1))
        library = engine_of(None)
        os.kill(server, signal.SIGSTOP)
        try:
            with pytest.raises(dist.DistBackendError, match="timed out"):
                dist.all_reduce(torch.ones(COUNT, dtype=torch.int64))
            assert not library.unfinished
        finally:
            os.kill(server, signal.SIGCONT)
        store.set("raised", "")
    store.wait(["raised"])


def test_the_library_is_aborted_first_though_the_store_hangs():
    program = "import torch; s = torch.distributed.TCPStore('127.0.0.1', 0, is_master=True); print(s.port); input()"
    with subprocess.Popen([sys.executable, "-uc", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            run_ranks(_hung_store, int(server.stdout.readline()), server.pid, backend=None)
        finally:
            server.kill()


def _asks_for_success(rank):
    group, tensor = dist.new_group(), torch.ones(COUNT, dtype=torch.int64)
    if rank == 0:
        backend_of(group).set_timeout(timedelta(seconds=0.1))
        address, work = tensor.data_ptr(), dist.all_reduce(tensor, group=group, async_op=True)
        recording.eventually(lambda: not work.is_success())
        assert tensor.data_ptr() != address
        post("told")
    await_post("told")


def test_memory_is_reclaimed_before_is_success_says_no():
    run_ranks(_asks_for_success, backend="polled")


class NeverEnds(GivesUp):
    @hookimpl
    def poll(self, handle):
        return False


def _two_groups_fail(rank):
    recording.register("never-ends", NeverEnds, blocking=False, concurrent_p2p=True)
    groups, tensor = [dist.new_group(backend="never-ends") for _ in range(3)], torch.zeros(4)
    if rank == 0:
        address, works = tensor.data_ptr(), [dist.isend(tensor, 1, group) for group in groups for _ in range(5)]
        recording.eventually(lambda: all(work.operation.handles for work in works))
        for group in groups:
            backend_of(group).abort()
        assert tensor.data_ptr() != address
        assert {block.owner.data_ptr() for work in works for block in work.operation.loans._lent} == {address}
        recording.eventually(lambda: pool.dismiss_idle() or threading.active_count() <= 3)
        post("checked")
    await_post("checked")


def test_calls_that_never_end_keep_the_block_that_they_were_lent_and_no_thread():
    run_ranks(_two_groups_fail)
