"""What many pending operations, many ranks and large tensors cost. Work is counted, not timed."""

import ctypes
import gc
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import models
from c10dplug import backend_of
from c10dplug.runtime.process.threads import pool
from ranks import await_post, post, run_ranks
from recording import eventually

register_plugins = models.register_plugins


def lines_run(job):
    """Count the lines of Python that this thread runs."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        job()
    finally:
        sys.settrace(None)
    return count


def _many_pending(rank, kind, count):
    received, sent = torch.zeros(count, 2), torch.ones(2)

    def issue(number):
        target = received[0 if kind == "one buffer" else number]
        if kind != "batches":
            return dist.irecv(target, 1, tag=number)
        return dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, target, 1 - rank)]
        )[0]

    if rank == 1:
        await_post("pending")
        for number in range(count):
            issue(number).wait() if kind == "batches" else dist.send(sent, 0, tag=count - 1 - number)
        return
    before, works = threading.active_count(), [issue(number) for number in range(10)]
    deadlines = backend_of()._group._deadlines

    def cost():
        deadlines._next_look = 0
        return lines_run(lambda: (works.append(issue(len(works))), deadlines.overdue(time.monotonic())))

    early = cost()
    works += [issue(number) for number in range(len(works), count - 1)]
    assert cost() < 2 * early
    time.sleep(0.3)
    assert threading.active_count() - before < 20
    post("pending")
    for work in works:
        work.wait()
    assert threading.active_count() - before < 20
    assert received[: 1 if kind == "one buffer" else count].eq(1).all()


@pytest.mark.parametrize(
    ("backend", "kind", "count"),
    [
        ("plug-gloo", "tags", 20_000),
        ("plug-gloo", "one buffer", 2_000),
        ("plug-gloo", "batches", 2_000),
        ("plug-shm", "batches", 2_000),
        ("handles-concurrent", "tags", 2_000),
        ("polled", "tags", 2_000),
    ],
)
def test_pending_messages_take_few_threads_and_a_flat_cost(backend, kind, count):
    run_ranks(_many_pending, kind, count, backend=backend)


def _futures(rank, tagged):
    if rank == 1:
        await_post("pending")
        for number in reversed(range(500)):
            dist.send(torch.ones(1), 0, tag=number * tagged)
        return
    before = threading.active_count()
    futures = [dist.irecv(torch.zeros(1), 1, tag=number * tagged).get_future() for number in range(500)]
    assert threading.active_count() - before < 20
    post("pending")
    assert sum(value[0].item() for value in torch.futures.wait_all(futures)) == 500


@pytest.mark.parametrize(("backend", "tagged"), [("polled", True), ("plug-gloo", False)])
def test_futures_share_a_thread_if_handles_are_polled_or_match_alike(backend, tagged):
    run_ranks(_futures, tagged, backend=backend)


def _dropped(rank):
    if rank == 1:
        dist.recv(torch.zeros(1), 0, tag=99)
        dist.send(torch.zeros(1), 0, tag=99)
        await_post("freed")
        for tag in range(10):
            dist.send(torch.zeros(1), 0, tag=tag)
        return
    standing = [dist.irecv(torch.zeros(1), 1, tag=tag) for tag in range(10)]
    tensors = [torch.zeros(1), torch.zeros(1)]
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
    dist.isend(tensors.pop(), 1, tag=99)
    dist.irecv(tensors.pop(), 1, tag=99)
    eventually(lambda: all(storage.expired() for storage in storages))
    post("freed")
    for work in standing:
        work.wait()


def test_dropped_messages_are_freed_beside_standing_ones():
    run_ranks(_dropped)


def _no_threads(rank, call):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    if rank == 0:
        backend_of().set_timeout(timedelta(seconds=0.3))
        threading.Thread.start = refuse
        eventually(lambda: pool.dismiss_idle() or threading.active_count() == 3)  # The watchdog and the reserve.
        with pytest.raises(dist.DistBackendError, match="timed out" if call == "blocking" else "thread cannot start"):
            dist.barrier(async_op=call != "blocking").wait(timedelta(minutes=1))  # A helper keeps that limit.
        post("done")
    await_post("done")
    eventually(lambda: rank == 0 or backend_of().get_error().name == "REMOTE_ERROR")


@pytest.mark.parametrize("call", ["blocking", "asynchronous"])
def test_thread_that_cannot_start_is_an_error(call):
    run_ranks(_no_threads, call)


def _peak_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024


def _staging(rank):
    ctypes.CDLL(None).mallopt(-3, 65536)  # M_MMAP_THRESHOLD. Otherwise the peak counts holes in the heap.
    numel, average, scaled = (1 << 25) + 2, dist.ReduceOp.AVG, dist._make_nccl_premul_sum(0.5)
    cases = [(torch.float16, average), (torch.int16, dist.ReduceOp.MAX), (torch.int8, average), (torch.float32, scaled)]
    for dtype, op in cases:
        for call in dist.all_reduce, dist.reduce, dist.reduce_scatter_tensor:
            tensor, output = torch.full((numel,), 2 + 2 * rank, dtype=dtype), torch.zeros(numel // 2, dtype=dtype)
            tensor[-1] = 6
            gc.collect()
            with open("/proc/self/clear_refs", "w") as reset:
                reset.write("5")
            before = _peak_bytes()
            arguments = {dist.all_reduce: (tensor,), dist.reduce: (tensor, 0)}.get(call, (output, tensor))
            call(*arguments, op=op)
            assert _peak_bytes() - before < 40 << 20, (dtype, call)
            result = arguments[0]
            value = 4 if dtype is torch.int16 or (call is dist.reduce and rank) else 3
            last = value if result is output and rank == 0 else 6
            assert (result[:-1].min(), result[:-1].max(), result[-1]) == (value, value, last), (dtype, call)


def test_staging_of_recoded_reductions_is_bounded():
    run_ranks(_staging)
