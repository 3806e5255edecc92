"""Whatever a signal's handler does during a call ends as it does on stock Gloo, which every test runs too."""

import asyncio
import contextlib
import ctypes
import faulthandler
import functools
import os
import random
import signal
import sys
import tempfile
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import models
import recording
from c10dplug import backend_of
from c10dplug.runtime.process.signals import INSIST_SECONDS
from ranks import await_post, post, run_ranks
from recording import Sockets, eventually

register_plugins = models.register_plugins
LONG = 600  # A timeout that no test may sit out.


def _batch(rank, tensor):
    members = [dist.P2POp(dist.isend, torch.full((4,), 2.0), 1 - rank), dist.P2POp(dist.irecv, tensor, 1 - rank)]
    return dist.batch_isend_irecv(members)


CALLS = {
    "blocking": lambda rank, tensor: dist.all_reduce(tensor),
    "wait": lambda rank, tensor: dist.all_reduce(tensor, async_op=True).wait(),
    "recv": lambda rank, tensor: dist.send(tensor.fill_(2), 0) if rank else dist.recv(tensor, 1),
    "batch": lambda rank, tensor: [work.wait() for work in _batch(rank, tensor)],
}


BACKENDS = ["gloo", "plug-gloo", "plug-shm", "blocking", "polled", "patient"]


@contextlib.contextmanager
def signalled_inside(key, number=signal.SIGTERM):
    """Signal the main thread once it is blocked, and only then post the key that its peer waits for."""
    store, main = dist.distributed_c10d._get_default_store(), threading.main_thread().ident

    def send():
        seen = None
        while seen != (seen := time.clock_gettime(time.pthread_getcpuclockid(main)) // 0.02):
            time.sleep(0.2)
        signal.pthread_kill(main, number)
        time.sleep(0.1)
        store.set(key, "")

    (sender := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        sender.join()


def summed():
    dist.all_reduce(tensor := torch.ones(1))
    return tensor.item()


def _handler_raises(rank, error):
    def handler(number, frame):
        raise error

    signal.signal(signal.SIGTERM, handler)
    for name, call in CALLS.items():
        if name == "batch" and dist.get_backend() == "gloo":
            continue  # It loses the message whose work is dropped.
        tensor = torch.ones(4)
        if rank == 0:
            with pytest.raises(error), signalled_inside(name):
                call(rank, tensor)
        else:
            await_post(name)
            call(rank, tensor)
        assert name != "blocking" or tensor.tolist() == [2] * 4
        assert summed() == 2


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("backend", BACKENDS)
def test_what_a_handler_raises_comes_out_and_the_group_goes_on(backend, error):
    run_ranks(_handler_raises, error, backend=backend, timeout=LONG)


def _handler_uses_the_group(rank):
    sums = []
    signal.signal(signal.SIGTERM, lambda *_: sums.append(summed()))
    for name, call in CALLS.items():
        tensor = torch.ones(4)
        with signalled_inside(name) if rank == 0 else contextlib.nullcontext(await_post(name)):
            call(rank, tensor)
        if rank == 1:
            sums.append(summed())
        assert tensor.tolist() == [2] * 4
    assert sums == [2] * len(CALLS)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_handler_may_use_the_group(backend):
    run_ranks(_handler_uses_the_group, backend=backend, timeout=LONG)


def _handler_destroys(rank, name):
    signal.signal(signal.SIGTERM, lambda *_: dist.destroy_process_group())
    tensor = torch.ones(4)
    with signalled_inside(name) if rank == 0 else contextlib.nullcontext(await_post(name)):
        CALLS[name](rank, tensor)
    assert (tensor.tolist(), dist.is_initialized()) == ([2] * 4, rank == 1)


@pytest.mark.parametrize("name", ["blocking", "wait", "recv"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_handler_may_destroy_the_group(backend, name):
    run_ranks(_handler_destroys, name, backend=backend, timeout=LONG)


def _handler_inside_a_block(rank):
    sums = []
    signal.signal(signal.SIGTERM, lambda *_: sums.append(summed()))
    with dist._coalescing_manager(device=torch.device("cpu")):
        signal.raise_signal(signal.SIGTERM)
    assert sums == [2]


def test_a_handlers_calls_do_not_join_an_open_batch():
    run_ranks(_handler_inside_a_block)


def _during_backward(rank):
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1e-4)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for step in range(4):
        model.zero_grad()
        loss = model(torch.full((1, 8), float(rank))).sum()
        if step == 2 and rank == 0:  # DDP has settled its buckets by now.
            # This hook is C, so as after a kernel, the next Python to run is the backend's or the caller's.
            libc = ctypes.CDLL(None)
            kill = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_int, ctypes.py_object)(("kill", libc))
            hook = functools.partial(kill, os.getpid(), signal.SIGINT)
            loss.grad_fn.register_prehook(hook)
            with pytest.raises(KeyboardInterrupt):
                loss.backward()
        else:
            loss.backward()
    return layers[0].weight.grad.tolist()


@pytest.mark.parametrize("backend", ["gloo", "plug-gloo"])
def test_ctrl_c_during_backward_leaves_ddp_usable(backend):
    first, second = run_ranks(_during_backward, backend=backend, timeout=20)
    assert first == second


def _at_random_in_backward(rank):
    def handler(number, frame):
        fired.append(number)
        if torch._C._current_graph_task_id() != -1:  # Stock runs no handler there, and DDP would not survive this.
            raise KeyboardInterrupt

    layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3)))
    model, dice, fired = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1e-3), random.Random(0), []
    signal.signal(signal.SIGALRM, handler)
    for step in range(150):
        loss = model(torch.ones(2, 32)).sum()
        signal.setitimer(signal.ITIMER_REAL, dice.uniform(0.0003, 0.002))
        loss.backward()
        eventually(lambda step=step: len(fired) == step + 1)


@pytest.mark.parametrize("backend", ["gloo", "plug-gloo"])
def test_no_handler_runs_inside_ddps_reducer(backend):
    run_ranks(_at_random_in_backward, backend=backend)


def _failed_backward(rank):
    def hook(gradient):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
        dist.barrier()

    seen, leaf = [], torch.ones(1, requires_grad=True)
    signal.signal(signal.SIGTERM, lambda *_: seen.append(True))
    if rank == 0:
        backend_of().set_timeout(timedelta(seconds=1))
        leaf.register_hook(hook)
        with pytest.raises(dist.DistBackendError):
            leaf.sum().backward()
        eventually(lambda: seen)
        post("done")
    await_post("done")


def test_a_backward_pass_that_fails_loses_no_signal():
    run_ranks(_failed_backward)


def _asyncio(rank):
    def hook(gradient):
        with signalled_inside("signalled", signal.SIGHUP) if rank == 0 else contextlib.nullcontext():
            if rank == 1:
                await_post("signalled")
            dist.barrier()

    async def step():
        loop, last = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGHUP, heard.append, None)
        loop.add_signal_handler(signal.SIGUSR1, last.set)
        leaf.sum().backward()
        signal.raise_signal(signal.SIGUSR1)
        await last.wait()

    heard, leaf = [], torch.ones(1, requires_grad=True)
    leaf.register_hook(hook)
    asyncio.run(step())
    assert len(heard) == 1 - rank


@pytest.mark.parametrize("backend", ["gloo", "plug-gloo"])
def test_asyncio_hears_a_signal_of_a_backward_pass_once(backend):
    run_ranks(_asyncio, backend=backend)


def _constructor_installs_a_handler(rank):
    class Library(Sockets):
        def __init__(self, context):
            super().__init__(context)
            signal.signal(signal.SIGUSR1, print)

    recording.register("installing", Library)
    dist.init_process_group("installing", store=dist.HashStore(), rank=0, world_size=1)
    assert signal.getsignal(signal.SIGUSR1) is print


def test_a_constructor_may_install_a_handler():
    run_ranks(_constructor_installs_a_handler, size=1, backend=None)


def _while_creating(rank):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if rank == 0:
        with pytest.raises(KeyboardInterrupt), signalled_inside("signalled"):
            dist.new_group()
    else:
        await_post("signalled")
        dist.new_group()
    assert summed() == 2


@pytest.mark.parametrize("backend", ["gloo", "plug-gloo"])
def test_a_signal_while_a_group_is_created_leaves_no_peer_waiting(backend):
    run_ranks(_while_creating, backend=backend, timeout=LONG)


def _at_random(rank, backend):
    def keep_calling():  # Inside a `with`, Python 3.14 would leave this loop's jump out of the handler's range.
        for _ in range(10_000):
            dist.all_reduce(torch.ones(4))
            dist.all_reduce(torch.ones(4), async_op=True).wait()
            if backend != "gloo":  # Stock has no such block, and an interrupt leaves its other kind open.
                with dist._coalescing_manager(device=torch.device("cpu")):
                    dist.all_reduce(torch.ones(4))

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    dice = random.Random(0)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=LONG))
    for _ in range(400):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, dice.uniform(0.0001, 0.002))
            keep_calling()
        dist.all_gather_into_tensor(gathered := torch.zeros(1), torch.ones(1))
        assert gathered.item() == 1


@pytest.mark.parametrize("backend", ["gloo", "plug-gloo", "plug-shm"])
def test_no_instant_of_an_interrupt_strands_an_operation(backend):
    run_ranks(_at_random, backend, size=1, backend=None)


def _interrupted_while_a_peer_is_late(rank, name):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tensor = torch.full((4,), rank + 1.0)
    if rank == 1:
        await_post("pressed")
        time.sleep(1.2)
        return CALLS[name](rank, tensor)
    main = threading.get_ident()
    threading.Timer(0.3, lambda: (signal.pthread_kill(main, signal.SIGINT), post("pressed"))).start()
    with pytest.raises(KeyboardInterrupt):
        CALLS[name](rank, tensor)
    assert tensor.ne(1).all()


@pytest.mark.parametrize(("backend", "name"), [("plug-shm", "blocking"), ("plug-shm", "recv"), ("polled", "recv")])
def test_a_blocking_call_has_ended_when_ctrl_c_comes_out(backend, name):
    run_ranks(_interrupted_while_a_peer_is_late, name, backend=backend, timeout=LONG)


def _stuck(rank, name, presses):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if rank == 0:
        for press in range(presses):
            delay = 0.5 + press * (INSIST_SECONDS + 1)
            threading.Timer(delay, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            CALLS[name](rank, torch.ones(4))
        post("out")
    await_post("out")
    if presses == 1:  # The operation has gone on without its caller.
        if rank == 1:
            CALLS[name](rank, torch.ones(4))
        assert summed() == 2
    dist.group.WORLD.abort()


@pytest.mark.parametrize(
    ("backend", "name", "presses"),
    [
        ("blocking", "wait", 1),
        ("polled", "wait", 1),
        ("plug-shm", "wait", 1),
        ("plug-shm", "blocking", 2),
        ("plug-shm", "recv", 2),
        ("blocking-interruptible", "blocking", 2),
    ],
)
def test_ctrl_c_ends_a_wait_for_a_peer_that_never_comes(backend, name, presses):
    run_ranks(_stuck, name, presses, backend=backend, timeout=LONG)


def _no_trace(rank):
    def handler(number, frame):
        seen.append(number)

    seen = []
    signal.signal(signal.SIGUSR1, handler)
    with tempfile.TemporaryFile() as dump:
        faulthandler.register(signal.SIGUSR1, dump, chain=True)  # A handler in C, in front of Python's.
        dist.init_process_group("plug-gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
        signal.raise_signal(signal.SIGUSR1)
        assert dump.tell() and seen == [signal.SIGUSR1]
        faulthandler.unregister(signal.SIGUSR1)
    assert signal.getsignal(signal.SIGUSR1) is handler
    assert signal.signal(signal.SIGUSR1, signal.SIG_IGN) is handler
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN


def test_the_guards_do_not_show():
    run_ranks(_no_trace, size=1, backend=None)


def _hook_exits(rank):
    if rank == 1:
        return await_post("done")
    models.strike = lambda *_: sys.exit(3)
    with pytest.raises(SystemExit):
        dist.barrier()
    with pytest.raises(dist.DistBackendError, match="SystemExit"):
        dist.barrier()
    post("done")


def test_system_exit_from_a_hook_comes_out_as_itself():
    run_ranks(_hook_exits, backend="blocking-interruptible")
