"""Ranks that make different calls get an error that names both, wherever the framework moves the bytes."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import ReduceOp

import models
from c10dplug import Disagreement, backend_of
from c10dplug.derive.envelopes import Envelope
from c10dplug.runtime.link import comparing
from c10dplug.signatures import signature_of
from demo import needs_demo, register_variant, run_on_demo
from ranks import await_post, init_method, post, run_ranks
from recording import eventually

SMALL, MEDIUM, LARGE = 4, 1000, 100_000  # In an envelope; in one only on plug-gloo; in none.


def register_plugins():
    import all_gather  # noqa: F401
    import send_recv  # noqa: F401

    models.register_plugins()


def call(group, name, count=SMALL, dtype=torch.int32, op=ReduceOp.SUM, root=0):
    size = group.size()
    one, many = torch.ones(count, dtype=dtype), torch.ones(count * size, dtype=dtype)
    {
        "all_reduce": lambda: dist.all_reduce(one, op, group),
        "reduce_scatter": lambda: dist.reduce_scatter(one, list(many.chunk(size)), op, group),
        "broadcast": lambda: dist.broadcast(one, root, group),
        "all_gather": lambda: dist.all_gather(list(many.chunk(size)), one, group),
        "all_to_all": lambda: dist.all_to_all_single(many, many.clone(), group=group),
        "coalesced": lambda: group.allreduce_coalesced(
            list(torch.ones(8, dtype=dtype).split([count, 8 - count]))
        ).wait(),
        "barrier": lambda: dist.barrier(group),
    }[name]()


def pairs(backend):
    """Yield the others' call, the last rank's, and a part of the description of each."""
    summed = {"name": "all_reduce"}
    for count in SMALL, MEDIUM, LARGE:
        sized = summed | {"count": count}
        yield sized, sized | {"name": "broadcast"}, "all_reduce(", "broadcast("
        yield sized, sized | {"dtype": torch.float32}, "x int32", "x float32"
        yield sized | {"dtype": torch.float32}, sized | {"dtype": torch.float32, "op": ReduceOp.AVG}, "SUM", "AVG"
        yield sized, summed | {"count": 0}, f"({count} x", "(0 x"
    yield summed, summed | {"count": 2 * SMALL}, f"({SMALL} x", f"({2 * SMALL} x"
    yield summed | {"count": MEDIUM}, summed | {"count": LARGE}, f"({MEDIUM} x", f"({LARGE} x"
    yield summed, summed | {"dtype": torch.int16}, "x int32", "x int16"
    yield summed | {"dtype": torch.uint8, "op": ReduceOp.MAX}, summed | {"dtype": torch.bool}, "x uint8", "x bool"
    yield summed, {"name": "barrier"}, "all_reduce(", "barrier("
    yield {"name": "coalesced", "count": 3}, {"name": "coalesced", "count": 5}, "checksum", "checksum"
    yield {"name": "reduce_scatter"}, {"name": "all_to_all"}, "reduce_scatter(", "all_to_all(int32"
    if backend != "all-gather":  # There it goes straight to the library.
        yield {"name": "all_gather"}, {"name": "reduce_scatter"}, "all_gather(", "reduce_scatter("
    # Without all_gather, each of these waits for a message that nobody sends.
    yield {"name": "broadcast", "root": 1}, {"name": "broadcast", "root": 0}, "root 1", "root 0"


def _disagree(rank, backend):
    last = dist.get_world_size() - 1
    for ours, theirs, our_words, their_words in pairs(backend):
        group = dist.new_group(timeout=timedelta(seconds=30))
        with pytest.raises(dist.DistBackendError) as caught:
            call(group, **(theirs if rank == last else ours))
            call(group, "barrier")  # A rank that only sends is right, and learns of it now.
        first, _, second = str(caught.value).partition("the ranks disagree: ")[2].partition(f"; rank {last} called ")
        assert our_words in first and their_words in second, (ours, theirs, caught.value)
        dist.destroy_process_group(group)


@pytest.mark.parametrize(
    ("backend", "size"),
    [("plug-gloo", 2), ("plug-gloo", 3), ("send-recv", 2), ("all-gather", 2), ("polled-interruptible", 2)],
)
def test_the_error_names_both_calls(backend, size):
    run_ranks(_disagree, backend, size=size, backend=backend)


def _init_with(rank, hooks, asserts, size=2):
    comparing.can_assert = lambda device: asserts
    lacking = {"all_reduce", "broadcast", "all_gather", "all_to_all", "gather", "scatter", "barrier", "send", "recv"}
    register_variant("partial", dict.fromkeys((lacking | {"reduce", "reduce_scatter"}) - hooks))
    torch.accelerator.set_device_index(rank)
    dist.init_process_group("partial", init_method=init_method(), rank=rank, world_size=size)


def _on_streams(rank, hooks, asserts):
    from torch_demo.controls import host_waits

    _init_with(rank, hooks, asserts)
    tensor, before = torch.ones(4, device="demo"), host_waits()
    dist.all_reduce(tensor)
    assert host_waits() == before and tensor.cpu().eq(2).all()
    dist.all_reduce(tensor, ReduceOp.AVG if rank else ReduceOp.SUM)
    torch.accelerator.synchronize()
    eventually(lambda: backend_of().get_error().name != "SUCCESS")
    with pytest.raises(dist.DistBackendError, match=r"rank 0 called all_reduce\(4 x float32, SUM\); rank 1 .*AVG"):
        dist.all_reduce(tensor)


@needs_demo
@pytest.mark.parametrize("hooks", [{"send", "recv"}, {"all_gather"}], ids=["messages", "all_gather"])
@pytest.mark.parametrize("asserts", [True, False])
def test_with_streams_the_group_fails_once_the_call_has_run(hooks, asserts):
    run_on_demo(_on_streams, hooks, asserts, backend=None, env={"C10DPLUG_HANDLE_FAILURES": "1"})


def _host_waits(rank, way, asserts, size):
    _init_with(rank, {"send", "recv"}, asserts, size)
    dist.all_reduce(tensor := torch.ones(4, device="demo"))
    dist.barrier(device_ids=[rank])
    work = dist.all_reduce(tensor, ReduceOp.MAX if rank == size - 1 else ReduceOp.SUM, async_op=True)
    with pytest.raises(dist.DistBackendError, match="the ranks disagree"):
        if way == "timeout":
            work.wait(timedelta(seconds=30))
        elif way == "is_completed":
            while not work.is_completed():
                pass
            work.wait()
        else:
            work.wait()
            backend_of().monitored_barrier() if way == "monitored" else dist.barrier(device_ids=[rank])


@needs_demo
@pytest.mark.parametrize(
    ("way", "asserts", "size"),
    [("timeout", True, 2), ("is_completed", False, 2), ("barrier", False, 4), ("monitored", True, 4)],
)
def test_with_streams_a_wait_on_the_host_raises_a_disagreement(way, asserts, size):
    """Of four ranks, the first gets no message from the last."""
    run_on_demo(_host_waits, way, asserts, size, size=size, backend=None, env={"C10DPLUG_HANDLE_FAILURES": "1"})


def _interrupts_a_barrier(rank, is_monitored):
    _init_with(rank, {"send", "recv"}, True)
    dist.all_reduce(tensor := torch.ones(4, device="demo"))
    dist.barrier(device_ids=[rank])
    if rank:
        await_post("interrupted")
        return eventually(lambda: backend_of().get_error().name != "SUCCESS")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not is_monitored:
        dist.all_reduce(tensor, async_op=True).wait()
    for seconds in 0.5, 3:
        threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGINT]).start()
    backend_of().set_timeout(timedelta(days=1))
    with pytest.raises(KeyboardInterrupt):
        backend_of().monitored_barrier() if is_monitored else dist.barrier(device_ids=[rank])
    post("interrupted")


@needs_demo
@pytest.mark.parametrize("is_monitored", [False, True])
def test_ctrl_c_again_ends_a_barrier_with_streams(is_monitored):
    run_on_demo(_interrupts_a_barrier, is_monitored, backend=None, env={"C10DPLUG_HANDLE_FAILURES": "1"})


def _comes_late(rank):
    _init_with(rank, {"send", "recv"}, True)
    dist.all_reduce(tensor := torch.ones(4, device="demo"))
    dist.barrier(device_ids=[rank])
    time.sleep(2.5 * rank)
    dist.all_reduce(tensor, async_op=True).wait()
    time.sleep(2.5 * rank)
    with pytest.raises(dist.DistBackendError, match="did not arrive within 3 s"):
        backend_of().monitored_barrier(timedelta(seconds=3))


@needs_demo
def test_the_wait_for_signatures_counts_against_a_monitored_barriers_timeout():
    run_on_demo(_comes_late, backend=None, env={"C10DPLUG_HANDLE_FAILURES": "1"})


def _unequal_splits(rank):
    size = dist.get_world_size()
    for sent, expected in (2, 3), (0, 1), (1, 0), (LARGE, LARGE - 1):
        group, arriving, leaving = dist.new_group(), [1] * size, [1] * size
        arriving[0], leaving[1] = expected if rank == 1 else 1, sent if rank == 0 else 1
        with pytest.raises(dist.DistBackendError, match=f"{4 * sent} bytes to rank 1, which expects {4 * expected}"):
            dist.all_to_all_single(torch.ones(sum(arriving)), torch.ones(sum(leaving)), arriving, leaving, group)
            dist.barrier(group)


@pytest.mark.parametrize("size", [2, 5])
def test_unequal_splits(size):
    run_ranks(_unequal_splits, size=size)


def _idle_rank(rank, dtype):
    splits = [0, 0, 0] if rank == 2 else [1, 1, 0]
    tensor = torch.empty(0, dtype=dtype) if rank == 2 else torch.full((2,), rank)
    dist.all_to_all_single(output := torch.empty_like(tensor), tensor, splits, splits)
    assert output.tolist() == ([] if rank == 2 else [0, 1])


@pytest.mark.parametrize(("backend", "dtype"), [("plug-gloo", torch.float32), ("plug-shm", torch.int64)])
def test_a_rank_may_have_nothing_to_exchange(backend, dtype):
    run_ranks(_idle_rank, dtype, size=3, backend=backend)


def _to_itself(rank):
    group = dist.group.WORLD
    group.send([torch.ones(2)], 0, 0).wait()
    with pytest.raises(dist.DistBackendError, match="sent itself another dtype"):
        group.recv([torch.ones(2, dtype=torch.int32)], 0, 0).wait()


def test_a_message_to_itself_keeps_its_dtype():
    run_ranks(_to_itself, size=1)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(eager_bytes=st.sampled_from([0, 64, 1000]), sent=st.integers(0, 300), expected=st.integers(0, 300))
def test_an_envelope_fits_its_room_whatever_the_sender_called(eager_bytes, sent, expected):
    outgoing, incoming = Envelope(eager_bytes), Envelope(eager_bytes)
    payload, target = torch.arange(sent, dtype=torch.int32), torch.zeros(expected).int()
    theirs, mine = (signature_of(("broadcast", count, torch.int32, None, 0, 0), 7) for count in (sent, expected))
    outgoing.seal(mine, target)  # An earlier call leaves no trace.
    sealed, room = outgoing.seal(theirs, payload), incoming.room(target)
    assert len(sealed) <= len(room) if eager_bytes else len(sealed) == len(room)
    room[: len(sealed)] = sealed
    if sent != expected:
        with pytest.raises(Disagreement, match=rf"rank 3 called broadcast\({sent} x int32, root 0\) as collective 7"):
            incoming.open(mine, target, 3, 5)
        assert not target.any()
    incoming.open(theirs, copy := torch.zeros_like(payload), 3, 5)
    assert torch.equal(copy, payload if incoming.holds(payload) else torch.zeros_like(payload))


def test_an_envelope_of_inference_mode_serves_later_calls():
    with torch.inference_mode():
        envelope = Envelope(0)
    signature = signature_of(("broadcast", 3, torch.float32, None, 0, 0), 7)
    envelope.room(target := torch.zeros(3)).copy_(Envelope(0).seal(signature, torch.arange(3.0)))
    envelope.open(signature, target, 0, 1)
    assert target.tolist() == [0, 1, 2]
