"""A barrier of POSIX semaphores in shared memory.

POSIX makes a post and the wait that takes it synchronise memory, so what a rank wrote before the barrier is visible
after it on every architecture.
"""

from __future__ import annotations

import ctypes
import functools
import os
import time
from typing import Any

from c10dplug_shm.peers import Peers

_SPACING = 128  # A sem_t, on a cache line of its own.
_SPINS, _POLITE_SPINS = 100, 600  # Together about half a millisecond.
_NAP_NANOSECONDS = 50_000_000  # Between looks at whether the peer is alive.


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


@functools.cache
def _libc() -> tuple[Any, Any]:
    """The C library twice: for calls that keep the GIL, which saves time, and for those that may block."""
    return ctypes.PyDLL(None, use_errno=True), ctypes.CDLL(None)


def size_in_bytes(ranks: int) -> int:
    return ranks * ranks * _SPACING


def initialise(address: int, ranks: int) -> None:
    for offset in range(0, size_in_bytes(ranks), _SPACING):
        if _libc()[0].sem_init(ctypes.c_void_p(address + offset), 1, 0):
            raise OSError(ctypes.get_errno(), "cannot create a semaphore in shared memory")


class Barrier:
    def __init__(self, address: int, rank: int, size: int, peers: Peers, spins: bool) -> None:
        def semaphore(sender: int, receiver: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(address + (sender * size + receiver) * _SPACING)

        others = [(rank + shift) % size for shift in range(1, size)]
        self._outgoing = [semaphore(rank, peer) for peer in others]
        self._incoming = [(semaphore(peer, rank), peer) for peer in others]
        self._peers, self._spins = peers, spins
        quick, blocking = _libc()
        self._post, self._try_wait, self._timed_wait = quick.sem_post, quick.sem_trywait, blocking.sem_timedwait

    def wait(self) -> None:
        for semaphore in self._outgoing:
            self._post(semaphore)
        for semaphore, peer in self._incoming:
            if self._try_wait(semaphore) and not (self._spins and self._spin(semaphore)):
                self._sleep(semaphore, peer)

    def _spin(self, semaphore: ctypes.c_void_p) -> bool:
        try_wait = self._try_wait
        for _ in range(_SPINS):
            if not try_wait(semaphore):
                return True
        for _ in range(_POLITE_SPINS):
            os.sched_yield()  # The peer may be waiting for this very core.
            if not try_wait(semaphore):
                return True
        return False

    def _sleep(self, semaphore: ctypes.c_void_p, peer: int) -> None:
        while self._timed_wait(semaphore, ctypes.byref(_Timespec(*divmod(time.time_ns() + _NAP_NANOSECONDS, 10**9)))):
            if self._peers.has_hung_up(peer):
                if self._try_wait(semaphore):  # It may have posted just before it left.
                    raise self._peers.gone(peer)
                return
