"""The callbacks of futures: their order, the order of the collectives that they issue, and what waits for them."""

import itertools
import queue
import threading
import time
from collections import deque
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

import models
from c10dplug import backend_of
from c10dplug.runtime.engine import callbacks
from ranks import await_post, post, run_ranks
from recording import eventually

PLUGINS = ["plug-gloo", "plug-shm"]


def register_plugins():
    models.register_plugins()


def summed(value):
    dist.all_reduce(tensor := torch.tensor([value]))
    return tensor.item()


def all_reduce_then(*jobs):
    """On rank 0, issue an all-reduce for each job, as its callback. None of them can end before `take_part`."""
    works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in jobs]
    return [work.get_future().then(lambda _, job=job: job()) for work, job in zip(works, jobs, strict=True)]


def take_part(count):
    await_post("issued")
    for _ in range(count):
        dist.all_reduce(torch.ones(1))


def in_a_backward_pass(job):
    leaf, results = torch.ones(1, requires_grad=True), []
    leaf.register_hook(lambda _: results.append(job()))
    leaf.sum().backward()
    return results.pop()


def _callback_order(rank, slow):
    seen = []

    def callback(number):
        def run(_):
            time.sleep(1.5 if slow and number == rank == 0 else 0.02 * ((number + rank) % 2))
            dist.all_reduce(tensor := torch.tensor([number]), async_op=True).get_future().wait()
            seen.append(tensor.item())

        return run

    if rank == 1:
        await_post("issued")
    works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(6)]
    futures = [work.get_future().then(callback(number)) for number, work in enumerate(works)] if rank == 0 else []
    post("issued")
    for number, work in enumerate(works if rank else ()):
        work.wait()
        callback(number)(None)
    torch.futures.wait_all(futures)
    assert seen == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize(("backend", "slow"), [("plug-gloo", True), ("plug-shm", False), ("polled", False)])
def test_callbacks_run_in_the_order_of_their_works(backend, slow):
    run_ranks(_callback_order, slow, backend=backend)


def _waits_for_later(rank, how):
    if rank == 1:
        await_post("issued")
    first, second = (dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2))
    later, seen = second.get_future(), threading.Event()
    later.add_done_callback(lambda _: seen.set())
    chained = first.get_future().then(lambda _: {"future": later, "work": second, "event": seen}[how].wait())
    post("issued")
    assert chained.wait()


@pytest.mark.parametrize("how", ["future", "work", "event"])
def test_a_callback_may_wait_for_a_later_collective(how):
    run_ranks(_waits_for_later, how)


def _callback_in_another_group(rank):
    other = dist.new_group()
    if rank == 1:
        await_post("issued")
    first, second = (dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2))
    chained = first.get_future().then(lambda _: dist.barrier(other)) if rank == 0 else None
    later = second.get_future()
    post("issued")
    later.wait()
    post(f"seen {rank}")
    await_post("seen 0")
    chained.wait() if chained else dist.barrier(other)


def test_a_callback_that_waits_in_another_group_holds_up_no_future():
    run_ranks(_callback_in_another_group)


def _behind_a_callbacks_collective(rank):
    if rank == 1:
        take_part(2)
        dist.recv(torch.ones(1), 0)
        return summed(2)
    first, second = all_reduce_then(lambda: summed(1), bool)
    post("issued")
    second.wait()
    dist.send(torch.ones(1), 1)  # Only now does the peer join the first callback's collective.
    return first.wait()


@pytest.mark.parametrize("backend", ["gloo", *PLUGINS])
def test_a_future_passes_a_callback_whose_collective_depends_on_it(backend):
    assert run_ranks(_behind_a_callbacks_collective, backend=backend, timeout=20) == [3, 3]


def _timed_wait_behind_a_callback(rank):
    if rank == 1:
        take_part(2)
        await_post("waited")
        return summed(2)
    callbacks.SLOW_SECONDS = 600.0  # So that only the limit can end the wait.
    [first] = all_reduce_then(lambda: summed(1))
    work = dist.all_reduce(torch.ones(1), async_op=True)
    future = work.get_future()
    post("issued")
    eventually(work.is_completed)
    assert work.wait(timedelta(seconds=0.05)) and not future.done()
    post("waited")
    future.wait()
    return first.wait()


@pytest.mark.parametrize("backend", PLUGINS)
def test_a_wait_keeps_its_limit_while_its_future_is_behind_a_callback(backend):
    assert run_ranks(_timed_wait_behind_a_callback, backend=backend, timeout=20) == [3, 3]


def _slow_callback(rank):
    if rank == 1:
        take_part(3)
        return [summed(value) for value in (10, 20, 30)]
    callbacks.SLOW_SECONDS, callbacks.SILENT_SECONDS = 0.05, 600.0
    passed, tensor = threading.Event(), torch.tensor([2])

    def second():
        return dist.all_reduce(tensor, async_op=True)

    def third():
        work = dist.all_reduce(own := torch.tensor([3]), async_op=True)
        passed.set()
        return work.wait() and own.item()

    futures = all_reduce_then(lambda: passed.wait() and summed(1), second, third)
    post("issued")
    first, work, last = torch.futures.wait_all(futures)
    return [first, work.wait() and tensor.item(), last]


@pytest.mark.parametrize("backend", [*PLUGINS, "blocking"])
def test_a_slow_callback_is_passed_and_its_collective_still_comes_first(backend):
    assert run_ranks(_slow_callback, backend=backend, timeout=20) == [[11, 22, 33]] * 2


def _silent_callback(rank, issues_one):
    if rank == 1:
        take_part(2)
        assert summed(20) == 22
        post("summed")
    else:
        callbacks.SLOW_SECONDS, callbacks.SILENT_SECONDS = 0.05, 0.2

        def silent():
            await_post("overtaken")
            return issues_one and summed(1)

        first, second = all_reduce_then(silent, lambda: summed(2))
        post("issued")
        assert second.wait() == 22
        await_post("summed")
        post("overtaken")
    if not issues_one:
        return (rank or not first.wait()) and summed(1)
    with pytest.raises(RuntimeError, match=r"callback issued all_reduce after more than 0\.2 s of silence"):
        summed(10) if rank else first.wait()
    return None


def test_a_silent_callback_is_overtaken():
    assert run_ranks(_silent_callback, False, timeout=20) == [2, 2]


def test_a_collective_of_an_overtaken_callback_fails_the_group():
    run_ranks(_silent_callback, True, timeout=20)


def _unseen_wait_for_a_child(rank):
    if rank == 1:
        take_part(2)
        return summed(2)
    callbacks.SLOW_SECONDS, callbacks.SILENT_SECONDS = 0.05, 0.2
    results = queue.SimpleQueue()

    def parent():
        all_reduce_then(lambda: results.put(summed(1)))
        return results.get()

    [future] = all_reduce_then(parent)
    post("issued")
    return future.wait()


def test_a_silent_callback_is_overtaken_by_one_that_it_has_attached():
    assert run_ranks(_unseen_wait_for_a_child, timeout=10) == [3, 3]


def _between_ready_and_running(rank):
    """A future of an idle group is complete at once, so its callback would pass the one that is about to begin."""
    if rank == 1:
        return take_part(1)
    owner, was_idle = backend_of()._group.queue.callbacks, []

    class Ready(deque):
        def remove(self, turn):
            super().remove(turn)
            was_idle.append(owner.is_idle())

    owner._ready = Ready()
    [future] = all_reduce_then(bool)
    post("issued")
    future.wait()
    return was_idle


def test_a_group_is_not_idle_while_a_callback_begins():
    assert run_ranks(_between_ready_and_running)[0] == [False]


def _message_after_a_deferred_collective(rank):
    tensor, received = torch.tensor([rank + 1]), torch.tensor([0])
    if rank == 1:
        take_part(1)
        work = dist.irecv(received, 0)
        dist.all_reduce(tensor)
        return work.wait() and received.item()

    def hook():
        return *all_reduce_then(bool), dist.all_reduce(tensor, async_op=True), dist.isend(tensor, 1)

    pending = in_a_backward_pass(hook)
    post("issued")
    for each in reversed(pending):
        each.wait()
    return tensor.item()


@pytest.mark.parametrize("backend", [*PLUGINS, "handles-concurrent"])
def test_a_message_reads_what_a_deferred_collective_writes(backend):
    assert run_ranks(_message_after_a_deferred_collective, backend=backend, timeout=20) == [3, 3]


def _held_for_the_timeout(rank, is_waited_for):
    if rank == 1:
        take_part(1)
        return await_post("timed out")
    has_begun, is_over = threading.Event(), threading.Event()

    def hook():
        return *all_reduce_then(lambda: has_begun.set() or is_over.wait()), dist.barrier(async_op=True)

    future, work = in_a_backward_pass(hook)
    post("issued")
    has_begun.wait()
    backend_of().set_timeout(timedelta(seconds=0.3))
    if not is_waited_for:
        eventually(lambda: not work.is_success())
    with pytest.raises(dist.DistBackendError, match=r"barrier timed out after 0\.3 s, behind a future's callback"):
        work.wait()
    is_over.set()
    future.wait()
    return post("timed out")


@pytest.mark.parametrize("is_waited_for", [True, False])
def test_a_collective_that_a_callback_holds_times_out(is_waited_for):
    run_ranks(_held_for_the_timeout, is_waited_for)


def _destroyed_with_deferred_collectives(rank):
    group, tensors = dist.new_group(), torch.tensor([[1], [2], [3], [4], [5]]) * 10**rank

    def all_reduce(index):
        return dist.all_reduce(tensors[index], group=group, async_op=True)

    def then_all_reduce(first, second):
        return all_reduce(first).get_future().then(lambda _: all_reduce(second).wait())

    if rank == 0:
        in_a_backward_pass(lambda: (then_all_reduce(0, 1), then_all_reduce(2, 3), all_reduce(4)))
        threading.Timer(0.3, post, ["destroying"]).start()
    else:
        await_post("destroying")
        for index in range(5):
            all_reduce(index).wait()
    dist.destroy_process_group(group)
    return tensors.flatten().tolist()


@pytest.mark.parametrize("backend", [*PLUGINS, "blocking"])
def test_destroying_a_group_lets_the_callbacks_before_a_deferred_collective_finish(backend):
    assert run_ranks(_destroyed_with_deferred_collectives, backend=backend, timeout=20) == [[11, 22, 33, 44, 55]] * 2


def _power_sgd(rank):
    def one_bucket_at_a_time(state, bucket):
        (future := powerSGD_hook(state, bucket)).wait()
        return future

    def train(hook):
        torch.manual_seed(0)
        widths = 24, 40, 32, 48, 24  # Unequal buckets, and biases, which the hook all-reduces uncompressed.
        layers = torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in itertools.pairwise(widths)))
        model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1e-3)
        model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for batch in torch.randn(8, 8, 24, generator=torch.Generator().manual_seed(rank)):
            optimizer.zero_grad()
            (model(batch) - batch).pow(2).mean().backward()
            optimizer.step()
        return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).tolist()

    expected = train(one_bucket_at_a_time)
    assert all(train(powerSGD_hook) == expected for _ in range(4))
    return expected


@pytest.mark.parametrize("backend", [*PLUGINS, "blocking"])
def test_power_sgd_with_several_buckets(backend):
    first, second = run_ranks(_power_sgd, backend=backend, timeout=20)
    assert first == second


def _in_another_group(rank):
    other = dist.new_group()

    def reduce_there(value, seconds):
        time.sleep(seconds)
        dist.all_reduce(tensor := torch.tensor([value]), group=other)
        return tensor.item()

    for _ in range(3):  # So that the callbacks' calls have a plan.
        reduce_there(0, 0)
    if rank == 0:
        futures = all_reduce_then(lambda: reduce_there(1, 1.5 * callbacks.SLOW_SECONDS), lambda: reduce_there(100, 0))
        post("issued")
        sums = torch.futures.wait_all(futures)
    else:
        take_part(2)
        sums = [reduce_there(1, 0), reduce_there(100, 0)]
    assert sums == [2, 200]


def test_a_slow_callback_keeps_its_place_in_another_group():
    run_ranks(_in_another_group)
