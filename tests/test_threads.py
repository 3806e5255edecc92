"""Threads that share a group, and the order of operations."""

import concurrent.futures
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx
from torch.distributed.distributed_c10d import _coalescing_manager
from torch.utils._python_dispatch import TorchDispatchMode

import models
import recording
from c10dplug import FINISHED, hookimpl
from c10dplug.bridge.version import RELEASE
from ranks import await_post, post, run_ranks

PLUGINS = ["plug-gloo", "plug-shm"]


class AnySource(models.Interruptible, models.Library):
    model = models.MODELS["handles-interruptible"]

    @hookimpl
    def recv(self, tensor, peer, tag):
        handle = super().recv(tensor, peer, tag)
        return SimpleNamespace(wait=lambda: handle.wait() or 1 - self.rank)


def register_plugins():
    models.register_plugins()
    models.register("aligned", models.MODELS["handles-interruptible"] | {"alignment": 64})
    recording.register("any-source", AnySource, **AnySource.model, any_source=True)


def on_another_thread(job):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(job).result()


def summed():
    dist.all_reduce(tensor := torch.ones(1))
    return tensor.item()


def swap(rank, sent, received, tag=0):
    members = [dist.P2POp(dist.isend, sent, 1 - rank, tag=tag), dist.P2POp(dist.irecv, received, 1 - rank, tag=tag)]
    return dist.batch_isend_irecv(members)


def _beside_a_block(rank, device):
    def own_block():
        with _coalescing_manager(device=device):
            dist.all_reduce(tensor := torch.ones(1))
        return tensor.item()

    with _coalescing_manager(device=device):
        dist.all_reduce(mine := torch.full((1,), 5.0))
        assert (on_another_thread(summed), on_another_thread(own_block), mine.item()) == (2, 2, 5)
    assert mine.item() == 10
    assert type(dist.distributed_c10d._world.pg_coalesce_state) is dict


@pytest.mark.parametrize("device", [None, torch.device("cpu")], ids=str)
def test_a_block_takes_only_the_calls_of_its_thread(device):
    run_ranks(_beside_a_block, device)


def _batches_on_threads(rank):
    def exchange(tag):
        for step in range(60):
            for work in swap(rank, torch.tensor([step + tag + rank]), received := torch.tensor([-1]), tag):
                work.wait()
            assert received.item() == step + tag + 1 - rank

    with ThreadPoolExecutor(3) as threads:
        jobs = [threads.submit(exchange, tag) for tag in (1, 2, 3)]
        assert {summed() for _ in range(60)} == {2}
    for job in jobs:
        job.result()


@pytest.mark.parametrize("backend", ["gloo", "plug-gloo"])
def test_batches_and_collectives_on_several_threads(backend):
    run_ranks(_batches_on_threads, backend=backend)


def _overlapping(rank):
    # A message after a collective, and a collective after a message.
    tensor, other = torch.ones(3), torch.zeros(3)
    if rank == 0:
        works = [dist.all_reduce(tensor, async_op=True), dist.isend(tensor, 1)]
        works += [dist.irecv(tensor, 1), dist.all_reduce(tensor, async_op=True)]
        post("issued")
        works[-1].wait()
    else:
        await_post("issued")
        dist.all_reduce(tensor)
        dist.recv(other, 0)
        assert other.tolist() == [2] * 3
        dist.send(torch.full((3,), 5.0), 0)
        dist.all_reduce(tensor)
    assert tensor.tolist() == [7] * 3

    # A swap in place.
    tensor.fill_(rank)
    for work in dist.isend(tensor, 1 - rank), dist.irecv(tensor, 1 - rank):
        work.wait()
    assert tensor.tolist() == [1 - rank] * 3

    # These only seem to overlap, so an order would deadlock them.
    matrix = torch.full((3, 2), float(rank))
    for work in dist.irecv(matrix[:, 0], 1 - rank), dist.isend(matrix[:, 1], 1 - rank):
        work.wait()
    assert matrix.tolist() == [[1 - rank, rank]] * 3
    work = dist.isend(tensor, 1) if rank == 0 else None
    dist.broadcast(tensor, 0)
    work.wait() if work else dist.recv(other, 0)


@pytest.mark.parametrize("backend", PLUGINS)
def test_overlapping_tensors_take_effect_in_the_order_issued(backend):
    run_ranks(_overlapping, backend=backend, timeout=20)


def _receive_behind_a_collective(rank):
    tensor, other = torch.ones(2**17), torch.full((2**17,), float(rank))
    if rank == 0:
        works = [dist.all_reduce(tensor, async_op=True)]
        works += dist.batch_isend_irecv([dist.P2POp(dist.isend, other, 1), dist.P2POp(dist.irecv, tensor, 1)])
        for work in works:
            work.wait()
    else:
        dist.recv(other, 0)
        dist.all_reduce(tensor)
        dist.send(tensor.fill_(5), 0)
    assert tensor.eq(5).all() and other.eq(0).all()


def test_a_receive_behind_a_collective_holds_up_no_other_message():
    run_ranks(_receive_behind_a_collective, backend="plug-gloo", timeout=20)


def _two_receives_into_one_tensor(rank, offset):
    if rank == 0:
        for value in 1.0, 2.0:
            dist.send(torch.full((4,), value), 1)
        return
    tensor = torch.zeros(5)[offset : offset + 4]
    for work in reversed([dist.irecv(tensor, 0) for _ in range(2)]):
        work.wait()
    assert tensor.tolist() == [2] * 4


@pytest.mark.parametrize("offset", [0, 1], ids=["direct", "staged"])
def test_the_later_of_two_receives_stands_whichever_is_waited_for_first(offset):
    run_ranks(_two_receives_into_one_tensor, offset, backend="aligned")


def _to_itself(rank):
    group, received = dist.group.WORLD, [torch.zeros(1) for _ in range(3)]
    works = [group.recv([tensor], 0, 0) for tensor in received]
    works += [group.send([torch.tensor([float(number)])], 0, 0) for number in range(3)]
    for work in reversed(works):
        work.wait()
    assert torch.cat(received).tolist() == [0, 1, 2]


@pytest.mark.parametrize("backend", PLUGINS)
def test_messages_to_itself_match_in_the_order_posted(backend):
    run_ranks(_to_itself, size=1, backend=backend)


def _taken_over(rank):
    tensor, reply = torch.ones(1), torch.zeros(1)
    works = [dist.all_reduce(tensor, async_op=True)]
    if rank == 0:
        for work in [*works, *swap(rank, tensor, reply), dist.isend(torch.ones(1), 1)]:
            work.wait()
    else:
        for _ in range(2):
            dist.recv(reply, 0)
        dist.send(reply, 0)
    assert reply.item() == 1


def test_a_waiter_that_starts_a_batch_holds_up_no_later_message():
    run_ranks(_taken_over, timeout=20)


def _any_then_named(rank):
    for _ in range(50):
        first, second = torch.zeros(1), torch.ones(1)
        if rank == 0:
            works = dist.irecv(second), dist.irecv(first, 1)
            dist.barrier()
            assert all(work.wait() for work in works) and (first.item(), second.item()) == (1, 0)
        else:
            dist.barrier()
            dist.send(first, 0)
            dist.send(second, 0)


def test_a_receive_from_any_rank_keeps_its_place():
    run_ranks(_any_then_named, backend="any-source")


def _threads_of_hooks(rank):
    def threads(hook):
        return {thread for name, thread in recording.calls if name == hook}

    work = dist.all_reduce(torch.ones(1, dtype=torch.int64), async_op=True)
    at_issue = threads("all_reduce")
    work.wait()
    dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
    return at_issue == threads("send") | threads("recv") == {threading.current_thread().name}


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("in-flight", True), ("polled", True), ("in-flight-taking-turns", False), ("handles-concurrent", False)],
)
def test_hooks_with_handles_run_at_issue_unless_one_could_hang_the_caller(backend, expected):
    assert run_ranks(_threads_of_hooks, backend=backend) == [expected] * 2


def _threads_of_blocking_hooks(rank):
    recording.calls.clear()
    dist.recv(torch.ones(1), 0) if rank else dist.send(torch.ones(1), 1)
    in_place = {thread for _, thread in recording.calls} == {threading.current_thread().name}
    work = dist.irecv(torch.ones(1), 0) if rank else None  # It must return although nothing has been sent.
    post(f"issued {rank}")
    await_post("issued 1")
    work.wait() if rank else dist.send(torch.ones(1), 1)
    return in_place


@pytest.mark.parametrize(("backend", "expected"), [("blocking-interruptible", True), ("blocking", False)])
def test_send_and_recv_run_a_blocking_hook_in_place_if_abort_ends_it(backend, expected):
    assert run_ranks(_threads_of_blocking_hooks, backend=backend) == [expected] * 2


def _finished_at_once(rank):
    class Library(recording.Interruptible):
        @hookimpl
        def all_reduce(self, tensor, op):
            tensor.add_(1)
            return FINISHED

        @hookimpl
        def poll(self, handle):
            raise AssertionError("FINISHED was polled")

    recording.register("finished", Library, blocking=False)
    dist.init_process_group("finished", store=dist.FileStore(os.environ["STORE"], 2), rank=rank, world_size=2)
    threads, whole = threading.active_count(), torch.zeros(4)
    work = dist.all_reduce(whole[::2], async_op=True)
    assert (work.is_completed(), whole.tolist(), threading.active_count()) == (True, [1, 0, 1, 0], threads)
    assert work.get_future().wait()[0].tolist() == [1, 1]


def test_a_hook_that_returns_finished_ends_its_operation_at_issue(tmp_path):
    run_ranks(_finished_at_once, backend=None, env={"STORE": str(tmp_path / "store")})


def _in_flight(rank, same_tensor):
    tensors = [torch.ones(1, dtype=torch.int64) for _ in range(6)]
    if rank == 1:
        await_post("issued")
    works = [dist.all_reduce(tensors[0] if same_tensor else tensor, async_op=True) for tensor in tensors]
    post("issued")
    for work in works:
        work.wait()
    assert torch.cat(tensors).tolist() == ([64] + [1] * 5 if same_tensor else [2] * 6)
    return models.communicators[0].most_in_flight


@pytest.mark.parametrize(
    ("backend", "same_tensor", "most"),
    [("in-flight", False, 3), ("polled", False, 3), ("in-flight", True, 1), ("handles-interruptible", False, 1)],
)
def test_independent_collectives_are_in_flight_together_if_declared(backend, same_tensor, most):
    assert run_ranks(_in_flight, same_tensor, backend=backend)[0] == most


def _under_a_mode(rank):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, strided = [], torch.zeros(4)[::2]
    work = dist.irecv(strided, 0) if rank else dist.isend(torch.ones(2), 1)
    with Noting():
        work.wait()
    assert (seen, strided.tolist()) == ([], [rank] * 2)


def test_a_waiting_threads_mode_sees_no_staging():
    run_ranks(_under_a_mode)


def _at_exit(rank):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    threading.Thread.start = refuse  # As Python 3.12.0 to 3.12.2 do in an exit handler.
    groups, tensors = [dist.new_group() for _ in range(8)], torch.ones(8, 1)
    if rank == 1:
        await_post("issued")
    futures = [dist.all_reduce(tensors[n], dist.ReduceOp.MAX, groups[n], True).get_future() for n in range(8)]
    post("issued")
    assert [future.wait()[0].item() for future in futures] == [1] * 8


def test_helpers_start_in_an_exit_handler():
    run_ranks(_at_exit)


def _wait_tensor_during_a_removal(rank):
    tensor, register = torch.ones(4), torch._C._distributed_c10d._register_work
    with allow_inflight_collective_as_graph_input_ctx():
        first = dist.all_reduce(tensor[:2], async_op=True)
        if rank == 1:
            first.wait()
            await_post("put back")
        dist.all_reduce(tensor[2:], async_op=True)
    if rank == 1:
        return torch.ops._c10d_functional.wait_tensor(tensor).tolist()

    def put_back_late(*arguments):
        waits.append(threads.submit(lambda: torch.ops._c10d_functional.wait_tensor(tensor).tolist()))
        concurrent.futures.wait(waits, 0.5)
        register(*arguments)
        post("put back")

    with ThreadPoolExecutor() as threads:
        waits, torch._C._distributed_c10d._register_work = [], put_back_late
        first.wait()
        return waits[0].result()


@pytest.mark.skipif(RELEASE < (2, 11), reason="each thread has a registry of its own")
def test_a_wait_hides_no_work_from_another_threads_wait_tensor():
    assert run_ranks(_wait_tensor_during_a_removal) == [[2] * 4] * 2
