"""A call that has been made before goes by a plan, and on a quiet group needs no operation. Nothing else may differ."""

import contextlib
import gc
import itertools
import math
import pickle
import threading
import time
import warnings
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import models
import recording
from c10dplug import backend_of, hookimpl
from c10dplug.bridge.version import RELEASE
from c10dplug.runtime.engine import cleanup, host
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.process.watchdog import watchdog
from ranks import await_post, post, run_ranks

CHEAP = ["plug-gloo", "plug-shm", "in-flight", "patient", "blocking-interruptible"]


class Declining(models.Interruptible, models.Library):
    model, asked = models.MODELS["in-flight"], 0

    @hookimpl
    def all_reduce(self, tensor, op):
        self.asked += 1
        return NotImplemented if self.asked % 3 == 0 else super().all_reduce(tensor, op)


class Lingering(recording.Sockets):
    """Its transfers end by themselves, but one that is stuck only a while after the abort. Then it writes."""

    model, is_stuck, on_wait = {"blocking": False, "interruptible": True}, False, bool

    @hookimpl
    def all_reduce(self, tensor, op):
        scratch = tensor.clone()
        handle = SimpleNamespace(tensor=tensor, ended=threading.Event(), wait=lambda: tensor.copy_(scratch.add_(1)))
        self.handle = handle
        if not self.is_stuck:
            handle.ended.set()
        return handle

    @hookimpl
    def all_gather(self, output, input):
        (ended := threading.Event()).set()
        return SimpleNamespace(ended=ended, wait=lambda: (output.zero_(), self.on_wait()))

    @hookimpl
    def poll(self, handle, seconds):
        if self.is_stuck and self.abort_now():
            self.abort_now = bool
        return handle.ended.wait(seconds)

    @hookimpl
    def abort(self):
        if self.is_stuck:
            threading.Timer(0.4, lambda: (self.handle.tensor.fill_(666), self.handle.ended.set())).start()


def register_plugins():
    models.register_plugins()
    recording.register("declining", Declining, **Declining.model)
    recording.register("lingering", Lingering, **Lingering.model)


def ones(*shape):
    return torch.ones(*shape, dtype=torch.int64)


def warm_up():
    for _ in range(3):
        dist.all_reduce(ones(4))


def operations_made_by(call):
    """The watchdog makes one of a call that it finds in the line, so this counts those of the calling thread."""
    made, stock = [], Operation.__init__
    Operation.__init__ = lambda *args: made.append(threading.get_ident()) or stock(*args)
    try:
        call()
    finally:
        Operation.__init__ = stock
    return made.count(threading.get_ident())


def _every_form(rank):
    name, functional = dist.group.WORLD.group_name, torch.ops._c10d_functional

    def filled(call, shape, *inputs):
        call(output := torch.zeros(shape), *inputs)
        return output

    def in_place(call, *arguments):
        def run(mine, both):
            call(mine, *arguments)
            return mine

        return run

    def rooted(mine, both):
        dist.gather(mine, list(both.chunk(2)) if rank == 0 else None)
        dist.scatter(mine, list(both.chunk(2))[::-1] if rank == 0 else None)
        return mine

    def listed(call, input):
        call(outputs := [torch.zeros(2, 3), torch.zeros(2, 3)], input)
        return outputs[1]

    # Each takes a tensor of `step + rank`, and one of two such blocks. The last is its result on ranks 0 and 1.
    forms = {
        "all_reduce": (in_place(dist.all_reduce), lambda step: [2 * step + 1] * 2),
        "waited": (in_place(lambda mine: dist.all_reduce(mine, async_op=True).wait()), lambda step: [2 * step + 1] * 2),
        "broadcast": (in_place(dist.broadcast, 1), lambda step: [step + 1] * 2),
        "reduce": (in_place(dist.reduce, 1), lambda step: [step, 2 * step + 1]),
        "barrier": (in_place(lambda mine: dist.barrier()), lambda step: [step, step + 1]),
        "message": (in_place(dist.recv if rank else dist.send, 1 - rank), lambda step: [step] * 2),
        "all_gather": (lambda mine, _: filled(dist.all_gather_into_tensor, (4, 3), mine)[2:], lambda s: [s + 1] * 2),
        "reduce_scatter": (lambda _, both: filled(dist.reduce_scatter_tensor, (2, 3), both), lambda s: [2 * s + 1] * 2),
        "all_to_all": (lambda _, both: filled(dist.all_to_all_single, (4, 3), both)[:2], lambda step: [step] * 2),
        "functional all_gather": (
            lambda mine, _: functional.wait_tensor(functional.all_gather_into_tensor(mine, 2, name))[2:],
            lambda step: [step + 1] * 2,
        ),
        "functional reduce_scatter": (
            lambda _, both: functional.wait_tensor(functional.reduce_scatter_tensor(both, "sum", 2, name)),
            lambda step: [2 * step + 1] * 2,
        ),
        "all_gather of a list": (lambda mine, _: listed(dist.all_gather, mine), lambda step: [step + 1] * 2),
        "all_to_all of lists": (lambda mine, _: listed(dist.all_to_all, [mine, -mine]), lambda s: [s + 1, -s - 1]),
        "reduce_scatter of a list": (
            lambda mine, _: filled(dist.reduce_scatter, (2, 3), [mine, -mine]),
            lambda step: [2 * step + 1, -2 * step - 1],
        ),
        "gather and scatter": (rooted, lambda step: [step + 1, step]),
    }
    for form, (call, expected) in forms.items():

        def check(step, form=form, call=call, expected=expected):
            result = call(torch.full((2, 3), step + rank + 0.0), torch.full((4, 3), step + rank + 0.0))
            assert result.eq(expected(step)[rank]).all(), (form, step, result)

        made = [operations_made_by(lambda step=step: check(step)) for step in range(30)]
        assert made.count(0) > 10, (form, made)


def test_every_form_goes_by_its_plan():
    run_ranks(_every_form, backend="plug-shm")


def _look_alikes(rank):
    def summed(tensor, op=dist.ReduceOp.SUM):
        dist.all_reduce(tensor, op)
        return tensor

    def values():
        return torch.arange(4.0).view(2, 2) + rank

    expected = 2 * torch.arange(4.0).view(2, 2) + 1
    for _ in range(3):
        for _ in range(3):
            assert summed(values()).equal(expected)
        # The transpose and the gaps are on one rank only, so that reducing the memory as it lies would be wrong.
        assert summed(values().t().contiguous().t() if rank else values()).equal(expected)
        whole = values().repeat_interleave(2, 1)
        assert summed(whole[:, ::2] if rank else values()).equal(expected) and whole[:, 1::2].equal(values())
        assert summed(torch._neg_view(-values()) if rank else values()).equal(expected)
        assert summed(values().to_sparse()).to_dense().equal(expected)
        assert summed(values(), dist.ReduceOp.MAX).equal(values() - rank + 1)
        for factor in 2.0, 2.0, 2.0, 3.0:
            assert summed(values(), dist._make_nccl_premul_sum(factor)).equal(factor * expected)
        with torch.inference_mode():
            tensors = [summed(values()) for _ in range(3)]
            work = dist.all_reduce(tensors[0], async_op=True)
        work.wait()
        assert tensors[0].equal(2 * expected) and all(summed(each).equal(2 * expected) for each in tensors[1:])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # These layouts are in beta.
            refused = [torch.nested.nested_tensor(list(values())), values().to_sparse_csr(), values().to_mkldnn()]
        for tensor in *refused, torch.ones(1).expand(2, 2):
            for _ in range(3):
                summed(values())
            with pytest.raises((ValueError, RuntimeError)):
                summed(tensor)


@pytest.mark.parametrize("backend", ["plug-gloo", "plug-shm"])
def test_a_call_that_only_looks_like_an_earlier_one_gets_no_plan_of_its(backend):
    run_ranks(_look_alikes, backend=backend)


def _overlapping(rank):
    for start in 4, 4, 4, 2 * rank, 1, 2 - 2 * rank:
        memory = torch.zeros(6)
        memory[start : start + 2] = rank + 1
        dist.all_gather_into_tensor(memory[:4], memory[start : start + 2])
        assert memory[:4].tolist() == [1, 1, 2, 2]


def test_a_plan_looks_at_each_call_for_tensors_that_overlap():
    run_ranks(_overlapping, backend="plug-shm")


def _lists(rank):
    """Each call reads what the one before it has yet to write."""
    for step, way in enumerate(["in order"] * 4 + ["last", "future", "dropped"] * 2):
        mine, blocks, result = ones(3) * (step + rank), [ones(3), ones(3)], ones(3)
        works = [
            dist.all_reduce(mine, async_op=True),
            dist.all_gather(blocks, mine, async_op=True),
            dist.reduce_scatter(result, blocks, async_op=True),
        ]
        if way == "future":
            assert torch.cat(works[1].get_future().wait()).tolist() == [2 * step + 1] * 6
        elif way == "dropped":
            works = [dist.barrier(async_op=True)]
        assert all(work.wait() for work in works[:: 1 if way == "in order" else -1])
        assert torch.cat(blocks).tolist() == [2 * step + 1] * 6 and result.tolist() == [4 * step + 2] * 3
        assert all(block._version == 0 for block in blocks)
    for _ in range(3):  # It is the memory that counts, not what has become of the tensor.
        blocks = (memory := ones(4, 2)).chunk(2)
        work = dist.all_gather(list(blocks), ones(2, 2) * rank, async_op=True)
        blocks[0].t_()
        assert work.wait() and memory.flatten().tolist() == [0] * 4 + [1] * 4
        memory = torch.full((2,), 7, dtype=torch.uint8)  # torch cannot copy this dtype.
        dist.all_gather(list(memory.view(torch.uint4).chunk(2)), (ones(1).byte() * rank).view(torch.uint4))
        assert memory.tolist() == [0, 1]
    for other in ones(3).int(), ones(1).expand(3):
        with pytest.raises(ValueError):
            dist.all_gather([ones(3), other], mine)
    dist.all_gather([ones(3), (whole := ones(6) * 7)[::2]], ones(3) * rank)
    assert whole.tolist() == [1, 7] * 3 and not models.violations


@pytest.mark.parametrize("backend", [*CHEAP, "interruptible-taking-turns", "handles"])
def test_repeated_lists_are_joined_in_their_turn(backend):
    run_ranks(_lists, backend=backend)


def _gathers_after_an_abort(rank, async_op):
    def call():
        work = dist.all_gather(blocks, ones(2), async_op=async_op)
        return work and work.wait()

    def abort_and_refill():
        backend_of().abort()
        for block in blocks:
            block.fill_(7)

    if rank:  # This library sends nothing.
        return await_post("checked")
    blocks, library = [ones(2), ones(2)], backend_of()._group.communicator
    for _ in range(3):
        call()
    library.on_wait = lambda: (abort := threading.Thread(target=abort_and_refill)).start() or abort.join()
    cleanup._ABORT_SECONDS = 0.1  # The library's wait outlasts it.
    with pytest.raises(dist.DistBackendError, match="aborted"):
        call()
    assert torch.cat(blocks).tolist() == [7] * 4
    post("checked")


@pytest.mark.parametrize("async_op", [False, True])
def test_a_repeated_list_is_not_written_after_an_abort(async_op):
    run_ranks(_gathers_after_an_abort, async_op, backend="lingering")


def _overloads(rank):
    group, tensor, output = dist.group.WORLD, torch.ones(1, 2), torch.zeros(1, 4)
    backend = backend_of(group)
    for _ in range(4):
        works = group.allreduce(tensor.fill_(1), dist.ReduceOp.SUM), backend._allgather_base(output, tensor, None)
        assert all(work.wait() for work in works) and output.tolist() == [[2] * 4]
        assert backend.allreduce(tensor, dist.AllreduceOptions()).get_future().wait()[0].tolist() == [[4, 4]]
        (group.recv if rank else group.send)([tensor], 1 - rank, 3).wait()
        with pytest.raises(TypeError):
            group.send([tensor], 1 - rank, opts=3)


def test_overloads_may_be_repeated():
    run_ranks(_overloads, backend="plug-shm")


def _watched(rank):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **kwargs or {})

    tensor, seen = ones(4), []
    for _ in range(3):
        dist.all_reduce(tensor), dist.barrier()
    with Noting():
        for _ in range(3):
            dist.all_reduce(tensor), dist.barrier()
    assert (seen.count("c10d.allreduce_.default"), seen.count("c10d.barrier.default")) == (3, 3)
    with torch.profiler.profile() as profile:
        dist.all_reduce(tensor)
    assert "plug-shm:all_reduce" in [event.name for event in profile.events()]
    seen.clear()
    dist.group.WORLD._register_on_completion_hook(seen.append)
    warm_up()
    backend_of()._wait_for_pending_works()
    assert len(seen) == 3


def test_modes_the_profiler_and_completion_hooks_see_repeated_calls():
    run_ranks(_watched, backend="plug-shm")


def _hooked(rank, kind):
    tensor, seen = torch.ones(4), []
    for _ in range(3):
        dist.all_reduce(tensor)
    if kind == "pre":
        dist.group.WORLD.register_pre_hook(1, lambda _: seen.append(1))
        dist.all_reduce(tensor)
        assert seen == [1]
    else:
        seen.append(torch._C._distributed_c10d.NanCheckHook.attach(dist.group.WORLD))
        with pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(tensor.fill_(math.nan))


@pytest.mark.skipif(RELEASE < (2, 14), reason="this torch has no such hooks")
@pytest.mark.parametrize("kind", ["pre", "nan"])
def test_the_dispatchers_hooks_see_repeated_calls(kind):
    run_ranks(_hooked, kind, backend="plug-shm")


def _works(rank):
    sequences = []
    for way in ["wait"] * 3 + ["future", "poll", "timeout", "second", "dropped"] * 3:
        work = dist.all_reduce(tensor := ones(4), async_op=True)
        if way == "future":
            assert work.get_future().wait()[0].tolist() == [2] * 4
        elif way == "poll":
            recording.eventually(work.is_completed)
        elif way == "second":
            dist.all_reduce(tensor)
            tensor //= 2
        elif way == "dropped":
            storage, work, tensor = StorageWeakRef(tensor.untyped_storage()), None, None
            recording.eventually(storage.expired)
            continue
        work.wait(*[timedelta(minutes=1)] * (way == "timeout"))
        assert tensor.tolist() == [2] * 4 and work.is_completed() and work.result()[0].data_ptr() == tensor.data_ptr()
        assert work.get_future().done()
        sequences.append(work._get_sequence_number())
    assert sequences[:7] == [1, 2, 3, 4, 5, 6, 7]
    for _ in range(3):
        assert (dist.recv(ones(1), 0) if rank else dist.send(ones(1), 1)) == (0 if rank else None)
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
    numbers = [entry["collective_seq_id"] for entry in entries if not entry["is_p2p"]]
    assert numbers == list(range(1, 22)) and {entry["state"] for entry in entries} == {"completed"}
    assert [entry["p2p_seq_id"] for entry in entries if entry["is_p2p"]] == [1, 2, 3]
    assert not models.violations


@pytest.mark.parametrize("backend", CHEAP)
def test_the_work_and_the_record_of_a_repeated_call(backend):
    run_ranks(_works, backend=backend)


def burst(tensors):
    return [dist.all_reduce(tensor, async_op=True) for tensor in tensors]


def _bursts(rank):
    def in_order():
        tensors = [ones(4) * number for number in range(3)]
        assert all(work.wait() for work in burst(tensors))
        assert [tensor[0].item() for tensor in tensors] == [0, 2, 4]

    host._GRACE_SECONDS = 60  # Or the machine's load would decide whether a helper takes over.
    assert [operations_made_by(in_order) for _ in range(30)].count(0) > 10
    for _ in range(3):
        memory = ones(6)
        works = burst([memory[:4], memory[2:], memory[:4], ones(4)])
        works[2].wait()
        assert all(work.is_completed() for work in works[:2]) and memory.tolist() == [4, 4, 8, 8, 2, 2]
        works[3].wait()
    assert not models.violations


SEVERAL = ["plug-shm", "in-flight", "handles-interruptible"]


@pytest.mark.parametrize("backend", SEVERAL)
def test_several_repeated_calls_need_no_operations_and_keep_their_order(backend):
    run_ranks(_bursts, backend=backend)


def _exchanges(rank, backwards):
    def exchange(step):
        sent, received = [ones(4) * (step + number) for number in range(2)], [ones(4), ones(4)]
        sends = [partial(dist.isend, each, 1 - rank) for each in sent]
        receives = [partial(dist.irecv, each, 1 - rank) for each in received]
        works = [start() for start in (sends + receives if rank else receives + sends)]
        assert all(work.wait() for work in works[:: -1 if backwards else 1])
        assert torch.cat(received).equal(torch.cat(sent))
        return works

    host._GRACE_SECONDS = 60
    assert [operations_made_by(partial(exchange, step)) for step in range(30)].count(0) > 10
    assert exchange(0)[2 * rank]._source_rank() == 1 - rank
    for _ in range(4):  # The send has to wait for the receive.
        tensor = ones(4) * rank
        works = [dist.irecv(tensor, 1), dist.isend(tensor, 1)] if rank == 0 else [dist.isend(ones(4) * 5, 0)]
        if rank:
            dist.recv(tensor, 0)
        assert all(work.wait() for work in works) and tensor.tolist() == [5] * 4
    assert not models.violations


@pytest.mark.parametrize(
    ("backend", "backwards"),
    [("plug-shm", False), ("plug-gloo", True), ("in-flight", True), ("interruptible-taking-turns", False)],
)
def test_repeated_messages_in_flight_need_no_operations(backend, backwards):
    run_ranks(_exchanges, backwards, backend=backend)


def _drops_messages(rank):
    """Messages that never come take up every sweeper, so only the end of its work frees the last one's tensor."""
    start = dist.irecv if rank else dist.isend
    for _ in range(3):
        start(ones(4), 1 - rank, tag=99).wait()
        dist.irecv(ones(4), 0).wait() if rank else dist.isend(ones(4), 1).wait()
    if rank == 0:
        await_post("dropped")
        dist.send(ones(4), 1, tag=99)
        await_post("freed")
        for _ in range(8):
            dist.send(ones(4), 1)
        return
    backend_of().set_timeout(timedelta(seconds=0.2))  # It does not count for a message that nothing waits for.
    standing = [dist.irecv(ones(4), 0) for _ in range(8)]
    storage = StorageWeakRef((tensor := ones(4)).untyped_storage())
    dist.irecv(tensor, 0, tag=99)
    del tensor
    time.sleep(0.5)
    backend_of().set_timeout(timedelta(seconds=60))
    post("dropped")
    recording.eventually(storage.expired)
    post("freed")
    assert all(work.wait() for work in standing)


def test_a_repeated_message_may_stand_or_be_dropped():
    run_ranks(_drops_messages, backend="plug-gloo")


def _leaves_a_burst(rank, waited):
    warm_up()
    watchdog.groups = []  # It would find the calls too, but late.
    works = burst(tensors := [ones(4) for _ in range(4)])
    assert all(work.wait() for work in (works if rank else works[:waited]))
    post("ended") if rank else await_post("ended")
    assert all(work.wait() for work in works) and torch.cat(tensors).eq(2).all()


@pytest.mark.parametrize("waited", [0, 1, 2])
def test_repeated_calls_take_their_turns_though_nobody_waits(waited):
    run_ranks(_leaves_a_burst, waited, backend="handles-interruptible")


def _waits_in_inference_mode(rank):
    for _ in range(10):
        first, second = burst(tensors := [ones(4), ones(4)])
        with torch.inference_mode():
            first.wait()
        assert second.wait() and torch.cat(tensors).eq(2).all()


def test_a_waiters_inference_mode_does_not_reach_the_next_hook():
    run_ranks(_waits_in_inference_mode, backend="lingering", size=1)


def _promotes_slowly(rank):
    def promote(lone):
        thread.start()
        thread.join(0.2)
        return stock(lone)

    warm_up()
    watchdog.groups, queue, seen = [], backend_of()._group.queue, []
    work, thread = burst([ones(4)])[0], threading.Thread(target=lambda: seen.append(queue.is_empty()))
    stock, queue._promote = queue._promote, promote
    queue.promote_all()
    thread.join()
    assert seen == [False] and work.wait()


def test_a_call_that_is_becoming_an_operation_counts_as_pending():
    """Or `destroy_process_group` would not wait for it."""
    run_ranks(_promotes_slowly, backend="in-flight")


def _burst_fails(rank):
    warm_up()
    if rank == 1:
        return await_post("raised")
    backend_of().set_timeout(timedelta(seconds=0.3))
    tensors = [ones(4) for _ in range(3)]
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
    for work in burst(tensors):
        with pytest.raises(dist.DistBackendError, match=r"\(sequence number 4\) timed out"):
            work.wait()
    del tensors, work
    recording.eventually(lambda: gc.collect() >= 0 and all(storage.expired() for storage in storages))
    post("raised")


@pytest.mark.parametrize("backend", SEVERAL)
def test_a_timeout_fails_and_frees_all_repeated_calls_in_flight(backend):
    run_ranks(_burst_fails, backend=backend)


def _declines(rank):
    for number, async_op in zip(range(1, 13), itertools.cycle([False, True]), strict=False):
        work = dist.all_reduce(tensor := ones(4), async_op=async_op)
        assert (work is None or work.wait()) and tensor.tolist() == [2] * 4
        assert models.communicators[0].asked == number


def test_a_hook_may_decline_a_repeated_call_and_is_asked_once():
    run_ranks(_declines, backend="declining")


def _fails(rank, form, cause):
    def call():
        if form == "recv":
            return dist.send(ones(4), 0) if rank else dist.recv(tensor, 1)
        if form == "irecv":
            return dist.send(ones(4), 0) if rank else dist.irecv(tensor, 1).wait()
        work = dist.all_reduce(tensor, async_op=form == "wait")
        return work and work.wait()

    tensor = ones(4)
    for _ in range(3):
        call()
    if rank == 1:
        await_post("raised")
        with contextlib.suppress(dist.DistBackendError):
            call()
        return post("came")
    if cause == "timed out":
        backend_of().set_timeout(timedelta(seconds=0.3))
    elif cause == "aborted":
        threading.Timer(0.2, backend_of().abort).start()
    else:
        models.faults.append(models.Fault("hook"))
    with pytest.raises(dist.DistBackendError, match=rf"\(sequence number 4\).*{cause}"):
        call()
    tensor.fill_(7)
    post("raised")
    await_post("came")
    time.sleep(0.1)
    assert tensor.tolist() == [7] * 4 and not models.violations
    with pytest.raises(dist.DistBackendError, match=cause):
        call()


@pytest.mark.parametrize(
    ("backend", "form", "cause"),
    [
        *zip(CHEAP, itertools.cycle(["blocking", "wait", "recv"]), itertools.repeat("timed out"), strict=False),
        *zip(CHEAP, itertools.cycle(["wait", "recv", "blocking"]), itertools.repeat("aborted"), strict=False),
        *(("in-flight", form, "injected") for form in ("blocking", "wait", "recv", "irecv")),
        ("plug-gloo", "irecv", "timed out"),
        ("plug-shm", "irecv", "aborted"),
    ],
)
def test_a_repeated_call_fails_like_any_other(backend, form, cause):
    run_ranks(_fails, form, cause, backend=backend)


def _ends_late(rank, async_op):
    def call():
        work = dist.all_reduce(tensor, async_op=async_op)
        return work and work.wait()

    def abort_now():
        threading.Thread(target=backend_of().abort).start()
        recording.eventually(lambda: backend_of()._group.health.failure)
        return True

    tensor, library = ones(4), backend_of()._group.communicator
    for _ in range(3):
        call()
    library.is_stuck, library.abort_now = True, abort_now
    with pytest.raises(dist.DistBackendError, match="aborted"):
        call()
    tensor.fill_(7)
    assert library.handle.ended.wait(20) and tensor.tolist() == [7] * 4


@pytest.mark.parametrize("async_op", [False, True])
def test_the_error_of_a_repeated_call_waits_for_its_handle(async_op):
    run_ranks(_ends_late, async_op, backend="lingering", size=1)


def _raises(rank):
    warm_up()
    gc.disable()
    models.faults.append(models.Fault("hook"))
    storage = StorageWeakRef((tensor := ones(4)).untyped_storage())
    with contextlib.suppress(dist.DistBackendError):
        dist.all_reduce(tensor)
    del tensor
    recording.eventually(storage.expired)


def test_a_repeated_call_that_raises_keeps_no_tensor():
    run_ranks(_raises, backend="in-flight")


def _evaluates(rank):
    normal = torch.ones(2, 2)
    with torch.inference_mode():
        for _ in range(3):
            dist.all_reduce(normal)
        work, loss = dist.all_reduce(normal, async_op=True), torch.ones(2, 2)
    work.get_future().wait()  # A helper ends it, with scratch memory that the hook made in that mode.
    dist.all_reduce(loss)
    assert (normal.min().item(), loss.min().item()) == (16 if dist.get_world_size() == 2 else 5, 2)


@pytest.mark.parametrize(("backend", "size"), [("plug-gloo", 2), ("lingering", 1)])
def test_inference_mode_is_not_taken_for_an_inference_tensor(backend, size):
    run_ranks(_evaluates, backend=backend, size=size)


def _in_a_kernel(rank):
    kernels = torch._C._AutoDispatchBelowADInplaceOrView, torch._C._AutoDispatchBelowAutograd
    for inside_kernel, issues_in_the_mode in itertools.product(kernels, [True, False]):
        with inside_kernel():
            for _ in range(3):
                dist.all_reduce(ones(2, 2))
        with torch.inference_mode():
            tensor = ones(2, 2)
        with torch.inference_mode(issues_in_the_mode):
            work = dist.all_reduce(tensor, async_op=True)
        assert work.wait() and tensor.eq(2).all()


def test_a_kernels_plan_does_not_serve_inference():
    run_ranks(_in_a_kernel, backend="plug-gloo")


def _splits_in_a_tensor(rank):
    counts, values = torch.tensor([2, 2]), torch.arange(4) + 10 * rank
    splits = list(counts)
    for kept in 2, 2, 2, 1:
        counts[rank], counts[1 - rank] = kept, 4 - kept
        dist.all_to_all_single(output := ones(4), values, splits, splits)
    assert output.tolist() == ([1, 2, 3, 13] if rank else [0, 10, 11, 12])


def test_split_sizes_count_by_their_values():
    run_ranks(_splits_in_a_tensor, backend="plug-shm")
