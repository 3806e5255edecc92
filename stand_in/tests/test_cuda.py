"""The stand-in's device, through plain torch.cuda."""

import contextlib
import ctypes
import os
import threading

import pytest
import torch

import cuda_stand_in
from simulated import needs_stand_in, run_simulated

pytestmark = needs_stand_in


def run_alone(function):
    run_simulated(function, size=1, backend=None, gpus=2, deadline=20)


class Gate:
    """Holds the current stream until it is opened, so that what is tested depends on no clock."""

    def __init__(self):
        self._opened = threading.Event()
        self._wait = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: self._opened.wait())
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert ctypes.CDLL(None).cudaLaunchHostFunc(stream, self._wait, None) == 0

    def open(self):
        self._opened.set()
        torch.cuda.synchronize()


def full_queue(rank):
    tensor, launched = torch.zeros(1, device="cuda"), []

    def launch():
        for count in range(2000):
            tensor.add_(1)
            launched.append(count)

    gate = Gate()  # It takes one place.
    (thread := threading.Thread(target=launch)).start()
    while len(launched) < 1023:
        thread.join(0.01)
    thread.join(0.2)
    assert len(launched) == 1023
    gate.open()
    thread.join()
    assert tensor.item() == 2000


def test_a_full_launch_queue_blocks_the_host():
    run_alone(full_queue)


def lazy_loading(rank):
    tensor = torch.ones(2, device="cuda").sin_()
    doubles = tensor.double()
    with torch.cuda.stream(torch.cuda.Stream()):
        gate = Gate()
    tensor.sin().zero_().copy_(tensor)  # These have no kernel left to load.
    (thread := threading.Thread(target=doubles.sin)).start()
    thread.join(0.2)
    assert thread.is_alive()
    gate.open()
    thread.join()


def test_with_lazy_loading_a_first_launch_waits_for_the_device():
    run_simulated(lazy_loading, size=1, backend=None, deadline=20, env={"C10DPLUG_STAND_IN_LAZY_LOADING": "1"})


def streams(rank):
    source, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    pinned = torch.zeros(4).pin_memory()
    gate = Gate()
    source.add_(1)
    computed = torch.cat([source * 2, source.sum(0, keepdim=True)])
    resized = torch.add(source, source, out=torch.empty(0, device="cuda"))
    pinned.copy_(source, non_blocking=True)
    with pytest.raises(RuntimeError, match="must match"):
        source + computed
    event = torch.cuda.Event()
    event.record()
    with torch.cuda.stream(side):
        assert source.tolist() == [0] * 4, "a missing dependency gives old data"
        side.wait_event(event)
        ordered = source.clone()
    with torch.cuda.device(1):
        assert torch.cuda.current_stream().query()
    assert not event.query() and not side.query() and pinned.tolist() == [0] * 4
    gate.open()
    assert ordered.tolist() == pinned.tolist() == [1] * 4
    assert computed.tolist() == [2, 2, 2, 2, 4] and resized.tolist() == [2] * 4

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    torch.cuda._sleep(20_000_000)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 10


def test_streams_run_behind_the_host():
    run_alone(streams)


def kernels(rank):
    values = torch.arange(6.0).view(2, 3)
    on_device = values.cuda()
    assert torch.equal(on_device.t().to("cuda:1", torch.float64).cpu(), values.t().double())
    assert on_device[on_device > 3].tolist() == [4, 5]
    sparse = values.to_sparse(1).cuda()
    assert torch.equal((sparse + sparse).coalesce().to_dense().cpu(), 2 * values)
    with pytest.raises(RuntimeError, match="same device"):
        on_device + values

    torch.manual_seed(1)
    state, first, second = torch.get_rng_state(), torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
    assert torch.equal(torch.get_rng_state(), state) and not torch.equal(first, second)
    torch.manual_seed(1)
    assert torch.equal(torch.rand(4, device="cuda"), first)

    weight = torch.ones(3, device="cuda", requires_grad=True)
    (on_device @ weight).sum().backward()
    assert weight.grad.tolist() == [3, 5, 7]


def test_kernels_compute_what_the_cpu_does():
    run_alone(kernels)


def contexts(rank):
    assert torch.cuda.device_count() == 2 and torch.cuda.current_device() == 0
    assert cuda_stand_in.open_contexts() == []
    torch.cuda.set_device(1)
    assert cuda_stand_in.open_contexts() == [1]
    torch.ones(1, device="cuda").item()
    assert [torch._C._cuda_hasPrimaryContext(device) for device in (0, 1)] == [False, True]

    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_device()))
    thread.start()
    thread.join()
    assert seen == [0]

    if not (child := os.fork()):
        os._exit(ctypes.CDLL(None).cudaSetDevice(0))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3  # cudaErrorInitializationError


def test_contexts_threads_and_forks():
    run_alone(contexts)


def graphs(rank):
    total, side, graph = torch.zeros(2, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total.add_(1)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            doubled = total * 2
        captured = side.record_event()
        captured.wait()
    assert total.tolist() == [0, 0]
    for replays in 1, 2:
        graph.replay()
        assert doubled.tolist() == [2 * replays] * 2

    def leave_unjoined():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            total.add_(1)

    runtime, outside = ctypes.CDLL(None), torch.cuda.current_stream().record_event()
    for mistake, at_once, at_the_end in [
        (torch.cuda.synchronize, "stream is capturing", 901),
        (outside.query, "stream is capturing", 901),
        (outside.wait, "uncaptured work", 901),
        (captured.wait, "invalid argument", 0),
        (leave_unjoined, None, 904),
    ]:
        with torch.cuda.stream(torch.cuda.Stream()):  # Without torch's graph, which does not recover from a failure.
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            assert runtime.cudaStreamBeginCapture(stream, 0) == 0
            with pytest.raises(RuntimeError, match=at_once) if at_once else contextlib.nullcontext():
                mistake()
            assert runtime.cudaStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p())) == at_the_end
            runtime.cudaGetLastError()


def test_graphs_replay_and_capture_has_rules():
    run_alone(graphs)
