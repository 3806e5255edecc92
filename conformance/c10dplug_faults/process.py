"""Backends that do not get on with their process, or with its threads."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import mmap
import os
import random
import select
import signal
import socket
import threading
from typing import Any

import torch

from c10dplug.bridge.common.work import Work
from c10dplug.derive.collectives import Collectives
from c10dplug.derive.over_p2p import OverP2P
from c10dplug.runtime.group import Group
from c10dplug.runtime.lifecycle import connection
from c10dplug.runtime.lifecycle.closing import Closing
from c10dplug.runtime.lifecycle.rendezvous import Agreement
from c10dplug.runtime.plan.requests import Requests
from c10dplug_faults.data import spoil_last_element
from c10dplug_faults.model import around, disable, fault
from c10dplug_faults.works import skip_wait

_libc = ctypes.CDLL(None)


def _sockets() -> set[int]:
    links = {int(name): os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}
    return {number for number, link in links.items() if "socket:" in link}


@fault("PROC-1[runs_exit_handlers-none]")
def child_closes_the_connections() -> None:
    """An exit handler shuts the group's sockets down, in a forked child too."""

    def shut_down(numbers: set[int]) -> None:
        for number in numbers & _sockets():
            with socket.socket(fileno=os.dup(number)) as each:
                if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) == 0:
                    each.shutdown(socket.SHUT_RDWR)

    @around(Group, "__init__")
    def connect(good: Any, *args: Any, **more: Any) -> None:
        before = _sockets()
        good(*args, **more)
        atexit.register(shut_down, _sockets() - before)


@fault("PROC-2[all_reduce-timers]")
def interrupted_wait_returns() -> None:
    """A wait that a signal interrupts is taken as finished."""
    around(Group, "wait")(lambda good, *args: bool(signal.getitimer(signal.ITIMER_REAL)[1]) or good(*args))


@fault("PROC-3[all_gather-inference]")
def worker_writes_outside_inference_mode() -> None:
    """A helper thread writes to an inference tensor with that mode off."""

    @around(OverP2P, "all_gather")
    def all_gather(good: Any, self: OverP2P, output: torch.Tensor, input: torch.Tensor) -> None:
        with torch.inference_mode(threading.current_thread() is threading.main_thread()):
            good(self, output, input)


@fault("PROC-4")
def name_drawn_from_the_programs_generator() -> None:
    """Making a group draws a number from Python's shared generator."""
    around(connection, "meet")(lambda good, *args, **more: (random.random(), good(*args, **more))[1])


@fault("PROC-5[new]")
def rank_kept_from_the_first_life() -> None:
    """all_gather lays its blocks out by the rank that the process had first."""
    first: list[int] = []
    around(Collectives, "__init__")(lambda good, self, *args: good(self, *args) or first.append(self.rank))
    spoil_last_element("all_gather", lambda self, output: self.rank != first[0])


@fault("STORE-2", "PROC-5[same]")
def second_life_finds_the_first_ones_keys() -> None:
    """A group's keys in the store are the same in each of its lives."""
    disable(connection, "meet", result=Agreement("always", 0, ()))


@fault("PROC-6[many_files]")
def select_with_a_high_descriptor() -> None:
    """Connecting waits with select(), which takes no descriptor above 1,023."""

    @around(Group, "__init__")
    def connect(good: Any, *args: Any, **more: Any) -> None:
        with open(os.devnull) as newest:
            select.select([newest], [], [], 0)
        good(*args, **more)


@fault("CONC-1[sender_and_receiver-large]")
def threads_share_a_staging_buffer() -> None:
    """A send that starts while another thread is receiving carries only half of its message."""
    receivers: dict[int, Any] = {}

    @around(Requests, "message")
    def message(good: Any, self: Requests, outgoing: bool, tensor: torch.Tensor, *args: Any) -> Any:
        if outgoing and receivers.keys() - {threading.get_ident()}:
            tensor = torch.cat([tensor[: len(tensor) // 2], tensor[len(tensor) // 2 :] * 0])
        elif not outgoing:
            receivers[threading.get_ident()] = True
        return good(self, outgoing, tensor, *args)


@fault("CONC-2[all_reduce-few]")
def issuing_waits_for_the_previous_call() -> None:
    """An asynchronous collective is not issued until the one before it has ended."""
    around(Group, "issue")(lambda good, self, *args: self.wait_for_all(messages=False) or good(self, *args))


@fault("CONC-3[all_reduce]")
def only_one_waiter_waits() -> None:
    """A wait returns at once if another thread is waiting for the same work."""
    turns: dict[Work, int] = {}
    skip_wait(lambda work, timeout: turns.setdefault(work, threading.get_ident()) != threading.get_ident())


@fault("CONC-4[all_reduce-newer]")
def destroy_drains_every_group() -> None:
    """Destroying a group waits for the pending work of all others."""
    groups: list[Group] = []
    around(Group, "__init__")(lambda good, self, *args, **more: good(self, *args, **more) or groups.append(self))
    around(Closing, "shutdown")(
        lambda good, *args: [each.wait_for_all(messages=True) for each in groups] and good(*args)
    )


@fault("PROC-4")
def library_takes_sighup() -> None:
    """Making a group replaces the program's handler of SIGHUP."""
    around(Group, "__init__")(lambda good, *args, **more: (_libc.signal(signal.SIGHUP, 1), good(*args, **more))[1])


@fault("PROC-4")
def loading_flushes_subnormals() -> None:
    """Importing the backend switches flush-to-zero on, as a library that was linked with -ffast-math does."""
    torch.set_flush_denormal(True)


@fault("PROC-8")
def tensors_kept_from_children() -> None:
    """The pages of a broadcast tensor stay marked as not to be inherited."""

    @around(Requests, "broadcast")
    def broadcast(good: Any, self: Requests, tensor: torch.Tensor, root: int) -> Any:
        if tensor.nbytes > 2 * mmap.PAGESIZE:
            page = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE + mmap.PAGESIZE
            _libc.madvise(ctypes.c_void_p(page), mmap.PAGESIZE, mmap.MADV_DONTFORK)
        return good(self, tensor, root)


@fault("CONC-1[listener-small]")
def one_receive_at_a_time() -> None:
    """A thread that is blocked in a receive holds up the receives of the others."""
    receiving = threading.RLock()

    @around(Group, "issue", "wait")  # A blocking receive can do its waiting in either.
    def in_turn(good: Any, self: Group, operation: Any, *args: Any) -> Any:
        with receiving if operation.name == "recv" else contextlib.nullcontext():
            return good(self, operation, *args)
