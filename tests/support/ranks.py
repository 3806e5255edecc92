"""Run a function of a test module on several real ranks."""

import gc
import importlib.util
import inspect
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import threading
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch", "torch.distributed._functional_collectives", "c10dplug.bridge.creation", "pytest"]
)


def run_ranks(function, *args, size=2, backend="plug-gloo", timeout=60, env=None, deadline=180, exit_codes=None):
    """Call `function(rank, *args)` in `size` new processes, and return the results by rank.

    The function's module is imported afresh in each. With a `backend`, the module's `register_plugins()` is called if
    it has one, and the default group exists during the call. Without, `init_method()` says where to meet. `exit_codes`
    maps the ranks that are expected to die to their status.

    The ranks have the test's warning filters. As in the test, an exception in a thread or a finalizer is a failure.
    """
    with tempfile.TemporaryDirectory() as folder:
        variables = {"GLOO_SOCKET_IFNAME": "lo", "TEST_INIT_METHOD": Path(folder, "store").as_uri()}
        variables |= {"XDG_CACHE_HOME": folder, **(env or {})}  # The flight recorder's dumps go there.
        job = inspect.getfile(function), function.__name__, args, size, backend, timeout, variables, warnings.filters
        pipes = [_context.Pipe(duplex=False) for _ in range(size)]
        ranks = [_context.Process(target=_rank, args=(rank, pipes[rank][1], *job)) for rank in range(size)]
        end = time.monotonic() + deadline
        try:
            for process, (_, sender) in zip(ranks, pipes, strict=True):
                process.start()
                sender.close()
            results = _collect([receiver for receiver, _ in pipes], end)
            for process in ranks:
                process.join(max(0, end - time.monotonic()))
            assert [process.exitcode for process in ranks] == [(exit_codes or {}).get(r, 0) for r in range(size)]
            return results
        finally:
            for process in ranks:
                if process.pid is not None:
                    process.kill()
                    process.join()


def init_method():
    return os.environ["TEST_INIT_METHOD"]


def _collect(receivers, end):
    results, waiting = [None] * len(receivers), list(receivers)
    while waiting:
        ready = multiprocessing.connection.wait(waiting, max(0, end - time.monotonic()))
        if not ready:
            pytest.fail(f"ranks {[receivers.index(receiver) for receiver in waiting]} hang")
        for receiver in ready:
            waiting.remove(receiver)
            rank = receivers.index(receiver)
            try:
                failure, results[rank] = receiver.recv()
            except EOFError:
                continue  # The exit status tells.
            if failure:
                pytest.fail(f"rank {rank}:\n{failure}", pytrace=False)
    return results


def _rank(rank, pipe, path, name, args, size, backend, timeout, variables, filters):
    os.environ.update(variables)
    gc.freeze()  # So that collecting need not go through all of torch.
    torch.set_num_threads(1)
    warnings.resetwarnings()
    warnings.filters.extend(filters)
    unhandled = _note_unhandled_exceptions()
    try:
        module = _import(path)
        if backend:
            if "register_plugins" in module:
                module["register_plugins"]()
            dist.init_process_group(backend, init_method(), timedelta(seconds=timeout), size, rank)
        result = module[name](rank, *args)
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()  # A socket or a file that was left open warns only when it is freed.
        pipe.send(("".join(unhandled), result))
    except BaseException:
        pipe.send((traceback.format_exc(), None))


def _note_unhandled_exceptions():
    lines = []

    def note(event):
        lines.append("In a thread or a finalizer:\n")
        lines.extend(traceback.format_exception(event.exc_type, event.exc_value, event.exc_traceback))

    sys.unraisablehook = threading.excepthook = note
    return lines


def _import(path):
    spec = importlib.util.spec_from_file_location("test_module", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def post(key):
    """Tell the other ranks something, past the backend."""
    dist.distributed_c10d._get_default_store().set(key, "")


def await_post(key):
    store = dist.distributed_c10d._get_default_store()
    while not store.check([key]):  # A blocking wait would keep signals and other threads from the store.
        time.sleep(0.005)
