import os
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from c10dplug_gloo import unavailable_reason, waiting
from ranks import await_post, post, run_ranks


def _policies(rank):
    threads = [os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")]
    return os.sched_getscheduler(0), os.SCHED_BATCH in threads


def test_only_gloos_threads_get_the_batch_policy():
    assert run_ranks(_policies) == [(os.SCHED_OTHER, True)] * 2


def _native_routes(rank):
    size = dist.get_world_size()
    output = torch.empty(size, dtype=torch.int64)
    dist.all_to_all_single(output, torch.arange(size) + 10 * rank)
    assert output.tolist() == [10 * peer + rank for peer in range(size)]
    for numel in 3, 100_000:
        dist.broadcast(tensor := torch.arange(numel) + rank, 2)
        assert torch.equal(tensor, torch.arange(numel) + 2)
    with pytest.raises(TypeError, match="pg_options"):
        dist.new_group(pg_options="fast")


def test_routes_of_larger_groups():
    run_ranks(_native_routes, size=5)


def _pair_reductions_among_others(rank):
    small = [torch.full((3,), float(index + rank)) for index in range(150)]
    large, root, works = torch.ones(100_000), torch.tensor([rank]), []
    for index, tensor in enumerate(small):
        works.append(dist.all_reduce(tensor, dist.ReduceOp.PRODUCT if index % 2 else dist.ReduceOp.SUM, async_op=True))
        if index % 50 == 7:  # Gloo's own ring, and a derived collective on the pair's tag.
            works += dist.all_reduce(large, async_op=True), dist.broadcast(root, 1, async_op=True)
    for work in works if rank else reversed(works):
        work.wait()
    assert [each[0].item() for each in small] == [n * (n + 1) if n % 2 else 2 * n + 1 for n in range(150)]
    assert (large.unique().tolist(), root.item()) == ([8], 1)
    dist.all_reduce(nan := torch.tensor([0x7FC00001 + rank], dtype=torch.int32).view(torch.float32))
    return nan.view(torch.int32).item()


def test_two_ranks_reduce_among_other_collectives_and_get_the_same_bits():
    first, second = run_ranks(_pair_reductions_among_others)
    assert first == second


def _shapes_in_turn(rank):
    counts, dtypes = (1, 1024, 1025, 32_768, 5, 100_000), (torch.uint8, torch.float64, torch.int32)
    for turn, in_flight in enumerate((1, 7, 140, 3)):
        values = [
            (torch.arange(counts[n % 6]) + n + turn).remainder(100).to(dtypes[n % 5 % 3]) for n in range(in_flight)
        ]
        tensors = [each + rank for each in values]
        with torch.inference_mode(turn == 0):
            for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()
        assert all(torch.equal(tensor, 2 * each + 1) for tensor, each in zip(tensors, values, strict=True))


def test_reused_buffers_keep_calls_of_every_size_and_dtype_apart():
    run_ranks(_shapes_in_turn)


def _aborted_in_the_middle(rank, call):
    tensors = torch.ones(1 << 20), torch.ones(1 << 20)
    for attempt in range(12):
        group = dist.new_group(timeout=timedelta(minutes=10))
        timer = threading.Timer(0.01 + attempt / 300, group.abort if rank == 0 else bool)
        timer.start()
        with pytest.raises(dist.DistBackendError):
            while True:
                if call == "all_reduce":
                    dist.all_reduce(tensors[0].zero_(), group=group)
                    continue
                for work in dist.isend(tensors[0], 1 - rank, group), dist.irecv(tensors[1], 1 - rank, group):
                    work.wait()
        timer.join()
        dist.barrier()
    os._exit(0)  # Gloo's own threads may be stuck, and leaving them behind takes seconds.


@pytest.mark.parametrize("call", ["messages", "all_reduce"])
def test_abort_ends_a_transfer_whose_bytes_are_moving(call):
    run_ranks(_aborted_in_the_middle, call, deadline=90, exit_codes={0: 0, 1: 0})


def _default_options(rank):
    dist.barrier(dist.new_group(pg_options=dist.ProcessGroupGloo._Options()))


def test_options_without_devices_are_taken():
    run_ranks(_default_options)


def _ended_without_closing(rank):
    if rank == 0:
        gloo = dist.group.WORLD._get_backend(torch.device("cpu"))
        for start in gloo.send, gloo.recv:  # The peer answers neither.
            work = start([torch.ones(1)], 1, 7)
            threading.Timer(0.1, waiting._end_wait, [work]).start()
            assert work.wait(timedelta(seconds=20)) is False
        post("ended")
    await_post("ended")


def test_the_cpp_abort_of_a_transfer_is_found_and_ends_its_wait():
    """This fails on a torch that moves the symbols, or lays out the Python object or the C++ one in another way."""
    run_ranks(_ended_without_closing, backend="gloo")


def test_it_cannot_run_on_a_torch_that_hides_that_abort(monkeypatch):
    assert unavailable_reason() is None
    monkeypatch.setattr(waiting, "_aborts", waiting._aborts.__wrapped__)
    monkeypatch.setattr(waiting, "_TRANSFERS", ["N4c10d7Renamed"])
    assert "hides the C++ abort" in unavailable_reason()
