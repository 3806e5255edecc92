"""Repeated calls on streams, and plugins that know nothing of streams, on the C++ device."""

import importlib
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import demo
from c10dplug import BackendInfo, backend_of, hookimpl, register_plugin
from commands import c10dplug
from ranks import await_post, post
from recording import eventually

pytestmark = demo.needs_demo
BACKENDS = pytest.mark.parametrize("backend", ["dccl-wrapped", "dccl-library"])
HANDLED = {"C10DPLUG_HANDLE_FAILURES": "1"}
tricks = []  # Each takes the place of one call of the hook all_reduce of `tricky`.


def register_plugins():
    wrapped = importlib.import_module("dccl_wrapped")

    class Tricky(wrapped.Communicator):
        @hookimpl
        def all_reduce(self, tensor, op, async_op):
            result = tricks.pop()() if tricks else None
            return super().all_reduce(tensor, op, async_op) if result is None else result

    class ThroughHost:
        def __init__(self, context):
            self.gloo = dist.ProcessGroupGloo(context.store, context.rank, context.size, context.timeout)

        @hookimpl
        def all_gather(self, output, input):
            assert torch.accelerator.current_device_index() == input.device.index
            self.gloo._allgather_base(gathered := torch.empty(len(output), dtype=input.dtype), input.cpu()).wait()
            arrived = gathered.to("demo")
            pause(torch.accelerator.current_stream())
            output.copy_(arrived)
            if tricks:
                tricks.pop()()

        @hookimpl
        def abort(self):
            self.gloo.abort()

    class OnOneThread(ThroughHost):
        @hookimpl
        def all_gather(self, output, input):
            return SimpleNamespace(wait=lambda: ThroughHost.all_gather(self, output, input))

        @hookimpl
        def poll(self, handle):
            return True

    class InPoll(ThroughHost):
        @hookimpl
        def all_gather(self, output, input):
            return SimpleNamespace(wait=bool, move=lambda: ThroughHost.all_gather(self, output, input))

        @hookimpl
        def poll(self, handle):
            handle.move()
            return True

    class OnlyGathers(wrapped.Communicator):
        send = recv = None

        @hookimpl
        def all_gather(self, output, input, async_op):
            tricks.pop()()
            return super().all_gather(output, input, async_op)

    def register(name, **fields):
        info = BackendInfo(spec_version=2, device="demo", **fields)
        register_plugin(name, type("Plugin", (), {"describe_backend": hookimpl(lambda self: info)})())

    register("tricky", communicator=Tricky, blocking=False, streams=True, connects_lazily=True)
    register("through-host", communicator=ThroughHost, blocking=True, interruptible=True)
    register("one-thread", communicator=OnOneThread, blocking=False, single_thread="communicator")
    register("in-poll", communicator=InPoll, blocking=False, single_thread="communicator")
    register("only-gathers", communicator=OnlyGathers, blocking=False, streams=True)


def held(*args):
    return importlib.import_module("torch_demo.controls").held(*args)


def pause(stream, seconds=0.05):
    """Have the stream stand still for a moment."""
    hold = held(stream)
    hold.__enter__()
    threading.Timer(seconds, hold.__exit__, (None, None, None)).start()


def warm(call):
    """From now on the call has a plan."""
    for _ in range(3):
        call()
    torch.accelerator.synchronize()
    eventually(backend_of()._group.queue.is_empty)


def _no_operations(rank):
    queue, tensors = backend_of()._group.queue, [torch.zeros(4, device="demo") for _ in range(3)]
    streams = [torch.Stream() for _ in range(3)]
    warm(lambda: dist.all_reduce(tensors[0]))
    with queue.lock, held(streams[0]):  # With the lock, the watchdog makes no operation of them either.
        with streams[0]:
            tensors[0].fill_(rank + 1)
            first = dist.all_reduce(tensors[0], async_op=True)
        with streams[1]:  # Nothing but the group's order puts this after the first.
            dist.all_reduce(tensors[0])
        with streams[2]:
            future = dist.all_reduce(tensors[0], async_op=True).get_future()
        assert len(queue.line) == 3
    tensors[1].copy_(future.wait()[0])
    assert tensors[1].tolist() == [12] * 4 and first.wait() and first.is_completed()


@BACKENDS
def test_repeated_calls_need_no_operation_and_keep_their_order(backend):
    demo.run_on_demo(_no_operations, backend=backend)


def _memory(rank):
    warm(lambda: dist.all_reduce(torch.ones(4, device="demo")))
    with held():
        dist.all_reduce(waited := torch.ones(4, device="demo"), async_op=True).wait()
        dist.all_reduce(blocking := torch.ones(4, device="demo"))
        dist.all_reduce(dropped := torch.ones(4, device="demo"), async_op=True)
        storages = [StorageWeakRef(each.untyped_storage()) for each in (waited, blocking, dropped)]
        del waited, blocking, dropped
        assert [each.expired() for each in storages] == [True, True, False]
    eventually(storages[2].expired)


@BACKENDS
def test_a_repeated_call_keeps_its_tensors_until_it_is_waited_for_or_has_run(backend):
    demo.run_on_demo(_memory, backend=backend)


def _stuck(rank, where):
    tensor = torch.ones(4, device="demo")
    warm(lambda: dist.all_reduce(tensor))
    if rank:
        return await_post("raised") or backend_of().abort()
    backend_of().set_timeout(timedelta(seconds=0.3))
    if where == "in the hook":
        tricks.append(lambda: eventually(lambda: backend_of()._group.health.failure))
    with pytest.raises(dist.DistBackendError, match=r"all_reduce \(sequence number 4\) timed out"):
        work = dist.all_reduce(tensor, async_op=True)
        eventually(lambda: backend_of()._group.health.failure)
        work.wait()
    post("raised")


@pytest.mark.parametrize("where", ["on the device", "in the hook"])
def test_a_repeated_call_times_out(where):
    demo.run_on_demo(_stuck, where, backend="tricky", env=HANDLED)


def _shortens(rank):
    executor = backend_of()._group.executor
    executor.check = lambda: None  # As on a busy host, no helper has yet seen that the call has run.
    time.sleep(0.5 * rank)
    dist.all_reduce(tensor := torch.ones(1, device="demo"))
    assert tensor.item() == 2
    backend_of().set_timeout(timedelta(seconds=0.1))
    time.sleep(0.5)
    del executor.check
    assert backend_of().get_error().name == "SUCCESS"


def test_a_call_that_has_run_does_not_time_out():
    demo.run_on_demo(_shortens, env=HANDLED)


def _other_outcomes(rank, is_async):
    def call():
        work = dist.all_reduce(tensor, async_op=is_async)
        return work and work.wait()

    tensor, stream = torch.ones(4, device="demo"), torch.accelerator.current_stream()
    warm(call)
    tricks.append(lambda: NotImplemented)
    call()
    assert tensor.tolist() == [16] * 4
    dist.barrier(device_ids=[rank])
    tricks.append(lambda: 1 / 0)
    with pytest.raises(dist.DistBackendError, match="ZeroDivisionError"):
        call()
    assert torch.accelerator.current_stream() == stream


@pytest.mark.parametrize("is_async", [False, True])
def test_the_hook_of_a_repeated_call_may_decline_or_raise(is_async):
    demo.run_on_demo(_other_outcomes, is_async, backend="tricky", env=HANDLED)


def run_out_of_memory():
    empty = torch.empty
    torch.empty = lambda count, **kind: empty(2**48 if kind.get("dtype") is torch.uint8 else count, **kind)


def _left_behind(rank, has_room):
    tensor, connected, backend = torch.ones(4, device="demo"), threading.Event(), backend_of()
    if not has_room:
        run_out_of_memory()
    tricks.append(lambda: (post("stuck"), connected.wait())[0])
    threading.Thread(target=lambda: (await_post("stuck"), backend.abort()), daemon=True).start()
    with pytest.raises(dist.DistBackendError, match="aborted"):
        dist.all_reduce(tensor)
    connected.set()


def test_a_first_call_that_has_the_programs_memory_is_never_left_behind(capsys):
    demo.run_on_demo(_left_behind, True, backend="tricky", size=1)
    demo.run_on_demo(_left_behind, False, backend="tricky", size=1, exit_codes={0: 1})
    assert "had no room for copies" in capsys.readouterr().out


def _no_room(rank):
    run_out_of_memory()
    dist.all_reduce(tensor := torch.ones(4, device="demo"), async_op=True).wait()
    assert tensor.tolist() == [2] * 4


def test_a_first_call_needs_no_room_for_copies():
    demo.run_on_demo(_no_room, backend="tricky")


def _doubled(future):
    pause(torch.accelerator.current_stream())
    return future.value()[0].mul_(2)


def _without_streams(rank):
    for form in ["blocking", "wait", "callback"] * 3:
        with torch.Stream() as side:
            tensor = torch.zeros(4, 2, device="demo")[:, 0]
            pause(side)
            tensor.fill_(rank + 1)
            if work := dist.all_reduce(tensor, async_op=form != "blocking"):
                (work.get_future().then(_doubled) if form == "callback" else work).wait()
            assert tensor.clone().tolist() == [6 if form == "callback" else 3] * 4


@pytest.mark.parametrize("backend", ["through-host", "one-thread"])
def test_a_plugin_without_streams_is_right_on_a_side_stream(backend):
    demo.run_on_demo(_without_streams, backend=backend)


def _own_stream(rank):
    output, side = torch.zeros(2, device="demo"), torch.Stream()
    torch.accelerator.synchronize()
    with held(), side:  # The default stream is busy with something else.
        tricks.append(lambda: 1 / 0)
        with pytest.raises(dist.DistBackendError, match="ZeroDivisionError"):
            dist.all_gather_into_tensor(output, torch.ones(2, device="demo"), async_op=True).wait()
        output.fill_(5)
        side.synchronize()
    torch.accelerator.synchronize()
    assert output.tolist() == [5] * 2


def test_a_plugin_without_streams_needs_no_stream_of_the_programs_and_leaves_no_kernel_behind():
    demo.run_on_demo(_own_stream, backend="through-host", size=1, timeout=10)


def _late_futures(rank):
    tensor, other = torch.zeros(4, device="demo"), torch.zeros(4, device="demo")
    warm(lambda: dist.all_reduce(tensor))
    work = dist.all_reduce(tensor.fill_(1), async_op=True)
    eventually(lambda: not backend_of()._group.queue.line)
    with torch.Stream():
        assert work.get_future().then(_doubled).wait().tolist() == [4] * 4

    first = dist.all_reduce(tensor, async_op=True)
    with torch.Stream() as side, held(side):
        second = dist.all_reduce(other, async_op=True)
        with torch.Stream():
            assert first.get_future().wait()[0].tolist() == [8] * 4
        assert not second.is_completed()


def test_a_future_that_is_asked_for_late_orders_streams_after_its_own_call_alone():
    demo.run_on_demo(_late_futures)


def test_list_checks_the_device_of_a_plugin_that_a_module_registers():
    demo.build()
    output = c10dplug("list", "--import", "dccl_wrapped", PYTHONPATH=demo.PYTHONPATH)
    assert "dccl-wrapped" in output and "demo: ready" in output and "plug-gloo" not in output
    assert "FSDP2 needs Stream, Event, current_stream, stream in torch.demo" in output


def _many_late_futures(rank):
    tensors, others = [torch.ones(4, device="demo") for _ in range(40)], [torch.Stream() for _ in range(8)]
    warm(lambda: dist.all_reduce(tensors[0], async_op=True))
    with held():
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        futures = [work.get_future() for work in works]
        assert all(stream.query() for stream in others)  # Streams come from a pool, so new ones are others' too.
    assert futures[1].wait()[0].tolist() == [2] * 4


def test_late_futures_hold_up_no_other_stream():
    demo.run_on_demo(_many_late_futures)


def _polled(rank):
    output = torch.zeros(2, device="demo")
    dist.all_gather_into_tensor(output, torch.full((1,), rank + 1.0, device="demo"))
    assert output.tolist() == [1, 2]


def test_a_plugin_without_streams_may_move_data_when_it_is_polled():
    demo.run_on_demo(_polled, backend="in-poll")


def _raises_later(rank):
    tensor = torch.ones(2**23, dtype=torch.int32, device="demo")
    with held(None, 1), pytest.raises(dist.DistBackendError, match="ZeroDivisionError"):
        tricks.extend([lambda: 1 / 0, bool])
        dist.all_reduce(tensor, dist.ReduceOp.BOR)


def test_an_error_in_a_derived_call_is_not_taken_for_a_disagreement():
    demo.run_on_demo(_raises_later, backend="only-gathers", env=HANDLED)
