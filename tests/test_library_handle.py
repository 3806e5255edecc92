"""The kit for C libraries frees a handle only when no call is using it. The library reports each call to the test."""

import contextlib
import ctypes
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from c10dplug import GroupContext, ReduceOp, hookimpl
from c10dplug.kits import LibraryCommunicator, LibraryPlugin
from c10dplug.runtime.process.threads import call_bounded

PLAIN = "GetUniqueId CommDestroy CommAbort CommSplit CommGetAsyncError AllGather AllReduce GroupStart GroupEnd Special"
SOURCE = """
int (*report)(const char *);
int toyCommInitRank(void **comm) { *comm = &report; return report("CommInitRank"); }
""" + "".join(f'int toy{name}(void) {{ return report("{name}"); }}\n' for name in PLAIN.split())
REPORT = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)
SECONDS = 60
DATA = torch.ones(1, dtype=torch.uint8)


class Library:
    def __init__(self, path):
        self.path, self.calls, self.sticks_in, self.fails_in = path, [], None, None
        self._stuck, self._released = threading.Event(), threading.Event()
        self._report = REPORT(lambda name: self.report(name.decode()))
        ctypes.c_void_p.in_dll(ctypes.CDLL(path), "report").value = ctypes.cast(self._report, ctypes.c_void_p).value

    def report(self, name):
        if name == self.sticks_in:
            self._stuck.set()
            self._released.wait(SECONDS)
        self.calls.append(name)  # In the order of their returns.
        return int(name == self.fails_in)

    def connect(self, **fields):
        tables = {"device": "cpu", "streams": True, "dtypes": {torch.uint8: 1}, "reduce_ops": {ReduceOp.SUM: 0}}
        plugin = LibraryPlugin(path=self.path, prefix="toy", **tables | fields)
        place = {"store": dist.HashStore(), "rank": 0, "size": 1, "global_ranks": (0,), "name": "g"}
        context = GroupContext(**place, device=torch.device("cpu"), timeout=timedelta(seconds=SECONDS))
        communicator = plugin.describe_backend().communicator(context)
        self.calls.clear()
        return communicator

    @contextlib.contextmanager
    def stuck(self, name, action):
        """Another thread is inside that function for as long as the block lasts."""
        self.sticks_in = name
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(action)
            try:
                assert self._stuck.wait(SECONDS)
                yield
            finally:
                self._released.set()
            call.result()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    path = tmp_path_factory.mktemp("toy") / "libreporting.so"
    command = ["cc", "-Wall", "-Werror", "-shared", "-fPIC", "-xc", "-o", path, "-"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return str(path)


@pytest.fixture
def library(path):
    return Library(path)


class Extended(LibraryCommunicator):
    @hookimpl
    def all_to_all(self, output, input, output_splits, input_splits):
        self.call("GroupStart")
        self.transfer("Special")
        self.transfer("AllGather", 0, 0, 0, 0)
        self.call("GroupEnd")

    @hookimpl
    def broadcast(self, tensor, root):
        self.call("Special", self.handle)


class OwnTransfer(LibraryCommunicator):
    def transfer(self, name, *args):
        ctypes.CDLL(self.plugin.path).toySpecial(self.handle)


def reduce(communicator):
    communicator.all_reduce(DATA, ReduceOp.SUM)


def exchange(communicator):
    communicator.all_to_all(DATA, DATA, [1], [1])


def batch(communicator):
    communicator.start_coalescing()
    reduce(communicator)
    communicator.end_coalescing()


@pytest.mark.parametrize(("hook", "ending"), [("abort", "CommAbort"), ("shutdown", "CommDestroy")])
@pytest.mark.parametrize(
    ("kind", "action", "sticks_in", "calls"),
    [
        (LibraryCommunicator, reduce, "AllReduce", "AllReduce"),
        (LibraryCommunicator, batch, "AllReduce", "GroupStart AllReduce GroupEnd"),
        (LibraryCommunicator, batch, "GroupEnd", "GroupStart AllReduce GroupEnd"),
        (LibraryCommunicator, lambda each: each.split([], None), "CommSplit", "CommSplit"),
        (LibraryCommunicator, lambda each: each.get_error(), "CommGetAsyncError", "CommGetAsyncError"),
        (Extended, exchange, "Special", "GroupStart Special AllGather GroupEnd"),
        (Extended, lambda each: each.broadcast(DATA, 0), "Special", "Special"),
        (OwnTransfer, reduce, "Special", "Special"),
    ],
)
def test_the_end_is_put_off_until_the_call_returns(kind, action, sticks_in, calls, hook, ending, library):
    communicator = library.connect(communicator=kind, abort_ends_calls=False)
    with library.stuck(sticks_in, lambda: action(communicator)):
        getattr(communicator, hook)()
        communicator.shutdown()
        assert ending not in library.calls
    communicator.shutdown()
    assert library.calls == [*calls.split(), ending]


def test_an_open_batch_puts_off_the_abort(library):
    communicator = library.connect()
    communicator.start_coalescing()
    reduce(communicator)
    communicator.abort()
    library.fails_in = "GroupEnd"
    with pytest.raises(dist.DistBackendError, match="toyGroupEnd failed"):
        communicator.end_coalescing()
    assert library.calls == ["GroupStart", "AllReduce", "GroupEnd", "CommAbort"]


def test_a_batch_that_a_failed_hook_left_open_is_closed(library):
    communicator, library.fails_in = library.connect(communicator=Extended), "Special"
    with pytest.raises(dist.DistBackendError, match="toySpecial failed"):
        exchange(communicator)
    communicator.abort()
    assert library.calls == ["GroupStart", "Special", "GroupEnd", "CommAbort"]


def test_a_freed_handle_never_reaches_the_library(library):
    communicator = library.connect()
    handle = communicator.handle
    communicator.abort()
    for use in lambda: reduce(communicator), lambda: communicator.call("Special", handle):
        with pytest.raises(dist.DistBackendError, match="was aborted"):
            use()
    assert communicator.get_error() is None
    assert library.calls == ["CommAbort"]


@pytest.mark.parametrize(
    ("fields", "hook", "action", "sticks_in", "calls"),
    [
        ({"streams": False}, "abort", reduce, "AllReduce", "CommAbort AllReduce"),
        ({"abort_ends_calls": True}, "abort", reduce, "AllReduce", "CommAbort AllReduce"),
        ({"streams": False, "abort_ends_calls": False}, "abort", reduce, "AllReduce", "AllReduce CommAbort"),
        (
            {"streams": False},
            "abort",
            LibraryCommunicator.get_error,
            "CommGetAsyncError",
            "CommGetAsyncError CommAbort",
        ),
        ({"streams": False}, "shutdown", lambda each: each.split([], None), "CommSplit", "CommSplit CommDestroy"),
    ],
)
def test_a_library_whose_abort_ends_calls(fields, hook, action, sticks_in, calls, library):
    communicator = library.connect(**fields)
    with library.stuck(sticks_in, lambda: action(communicator)):
        getattr(communicator, hook)()
    assert library.calls == calls.split()


@pytest.mark.parametrize(("is_helper", "calls"), [(False, "CommAbort AllReduce"), (True, "AllReduce CommAbort")])
def test_as_a_last_resort_an_abort_ends_a_call_that_holds_the_program(is_helper, calls, library):
    communicator = library.connect()
    call = partial(reduce, communicator)
    with library.stuck("AllReduce", partial(call_bounded, call, SECONDS) if is_helper else call):
        communicator.abort()
    assert library.calls == calls.split()


def test_a_subclass_can_give_up_the_handle(library):
    communicator = library.connect()
    communicator.handle = None
    communicator.shutdown()
    assert library.calls == []
