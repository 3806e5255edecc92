"""The device alone: it computes, it really races, and each of torch's means of ordering ends the race."""

import os
import sys
import time

import psutil
import pytest
import torch

import commands
import demo

pytestmark = demo.needs_demo


def run_alone(function, *args, **choices):
    return demo.run_on_demo(function, *args, backend=None, size=1, **choices)


def _trains(rank):
    def losses(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.GELU()).to(device)
        optimizer, batch = torch.optim.Adam(model.parameters(), lr=0.1), torch.randn(4, 8).to(device)
        for _ in range(3):
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            optimizer.step()
            yield loss.item()

    assert list(losses("demo:1")) == pytest.approx(list(losses("cpu")), rel=1e-4)


def test_a_model_trains_as_on_the_cpu():
    run_alone(_trains)


def _queues(rank):
    from torch_demo.controls import held, host_waits

    def compute(x):
        chosen = torch.where(x > 2, x, -x).add_(1).to(torch.bfloat16) * 2.5
        return chosen, torch.cat([x, x]).sum(0), x @ x.t(), x.int() | 4, x.bool() & x.lt(3), x.zero_()

    on_host = torch.arange(6.0).view(2, 3)
    on_device, waits = on_host.to("demo"), host_waits()
    with held():
        results = compute(on_device)
        assert host_waits() == waits and not torch.accelerator.current_stream().query()
    torch.testing.assert_close([result.cpu() for result in results], list(compute(on_host)))


def test_common_kernels_are_queued():
    run_alone(_queues)


def _races(rank):
    from torch_demo.controls import held

    value, producer = torch.zeros(1, device="demo"), torch.Stream()
    torch.accelerator.synchronize()
    with held(producer):
        with producer:
            value.fill_(1)
        produced = producer.record_event()
        assert value.item() == 0 and not produced.query()
        produced.wait()
        ordered = value.clone()
    assert ordered.item() == 1 and produced.query()


def test_only_an_event_orders_two_streams():
    run_alone(_races)


def _frees_early(rank, is_recorded):
    from torch_demo.controls import held

    freed, copy, reader = torch.ones(256, device="demo"), torch.empty(256, device="demo"), torch.Stream()
    reader.wait_stream(torch.accelerator.current_stream())
    with held(reader):
        with reader:
            copy.copy_(freed)
        if is_recorded:
            freed.record_stream(reader)
        address = freed.data_ptr()
        del freed
        other = torch.full((256,), 7.0, device="demo")
        torch.accelerator.current_stream().synchronize()
    reader.synchronize()
    assert copy.unique().tolist() == [1 if is_recorded else 7]
    assert address in (other.data_ptr(), torch.empty(256, device="demo").data_ptr())


@pytest.mark.parametrize("is_recorded", [False, True])
def test_freed_memory_is_reused_at_once_unless_its_stream_was_recorded(is_recorded):
    run_alone(_frees_early, is_recorded)


def _stressed(rank):
    from torch_demo.controls import held

    freed, copy, reader = torch.ones(8, dtype=torch.uint8, device="demo"), torch.empty(8, device="demo"), torch.Stream()
    with held(reader):
        with reader:
            copy.copy_(freed)
        del freed
        torch.accelerator.current_stream().synchronize()
    reader.synchronize()
    return copy.unique().tolist()


@pytest.mark.parametrize(("stress", "seen"), [("0", 1), ("1", 0x77)])
def test_under_stress_freed_memory_is_overwritten(stress, seen):
    assert run_alone(_stressed, env={"DEMO_STRESS": stress}) == [[seen]]


def _copies(rank):
    from torch_demo.controls import held

    pageable, pinned, dropped = torch.ones(4), torch.ones(4).pin_memory(), torch.ones(1 << 20).pin_memory()
    assert pinned[1:].is_pinned() and not pageable.is_pinned()
    with held():
        copies = [each.to("demo", non_blocking=True) for each in (pageable, pinned, dropped)]
        back = copies[0].to("demo:1").to("cpu", non_blocking=True)
        pageable.fill_(2), pinned.fill_(2)
        del dropped
    torch.accelerator.synchronize(1)
    assert [each.unique().tolist() for each in (*copies, back)] == [[1], [2], [1], [1]]


def test_a_queued_copy_reads_only_pinned_memory_late():
    run_alone(_copies)


def _opens(rank):
    from torch_demo.controls import open_devices

    with torch.demo.device("demo:1"):
        assert torch.accelerator.current_device_index() == 1
    assert torch.ones(1, device="demo:2").item() == 1 and open_devices() == [2]
    with pytest.raises(IndexError, match="there is no demo:3; DEMO_DEVICES is 3"):
        torch.ones(1, device="demo:3")
    assert not {"Stream", "Event", "stream", "current_stream", "synchronize", "_sleep"} & set(dir(torch.demo))


def test_a_device_is_opened_by_its_first_use():
    run_alone(_opens, env={"DEMO_DEVICES": "3"})


def _fails(rank):
    ones = torch.ones(2, dtype=torch.int32, device="demo")
    with pytest.raises(RuntimeError, match="not implemented for 'Float'"):
        ones.float() & ones.float()
    assert ones.tolist() == [1, 1]
    ones % (ones - 1)
    for wait in torch.accelerator.synchronize, torch.accelerator.current_stream().query:
        with pytest.raises(RuntimeError, match="a kernel failed on demo:0: ZeroDivisionError"):
            wait()


def test_a_wrong_dtype_raises_at_once_and_a_failed_kernel_breaks_the_device():
    run_alone(_fails)


def _idles(rank):
    from torch_demo.controls import held

    def wakings():
        tasks = [psutil.Process(int(task)) for task in os.listdir("/proc/self/task")]
        return {task.pid: (task.status(), task.num_ctx_switches()) for task in tasks if task.name() == "demo-stream"}

    with held():
        torch.Stream().wait_stream(torch.accelerator.current_stream())
        for _ in range(100):
            before, _, after = wakings(), time.sleep(0.2), wakings()
            if len(after) == 2 and before == after and all(status == "sleeping" for status, _ in after.values()):
                return
    pytest.fail(f"the streams' threads keep running: {after}")


def test_waiting_streams_sleep():
    run_alone(_idles)


def test_a_program_exits_with_kernels_queued_and_needs_no_c10dplug():
    demo.build()
    program = """if True:
        import sys, torch, torch_demo
        x = torch.ones(512, 512, device="demo")
        for _ in range(500):
            x = (x @ x).tanh()
        print([name for name in sys.modules if name.startswith("c10dplug")])
    """
    variables = {"PYTHONPATH": demo.PYTHONPATH, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    assert commands.run(sys.executable, "-c", program, timeout=120, **variables) == "[]\n"
