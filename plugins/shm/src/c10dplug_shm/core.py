"""A group in the native core, with the memory and the descriptors that it uses, and the handles of its operations."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import closing

from c10dplug import SIGNATURE_BYTES, GroupContext
from c10dplug_shm import calls, library
from c10dplug_shm.arena import Arena
from c10dplug_shm.calls import FAILED, PENDING
from c10dplug_shm.peers import Peers
from c10dplug_shm.segments import Segment

_SLICE_SECONDS = 0.05  # The core looks for dead peers when a wait ends without a result.
_LOCAL_SIZES = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE"


class Core:
    def __init__(self, context: GroupContext) -> None:
        rank, size = context.rank, context.size
        self._library, self._names = library.load().waiting, context.global_ranks
        self.group = ctypes.c_void_p()  # NULL once it is closed, which the library takes for aborted.
        self._closing = threading.Lock()
        self._peers = peers = Peers(context, library.version(library.load()))
        with peers.joining(context) as undo:
            self.arena = Arena()
            mine = [undo.enter_context(closing(self.arena.segment))]
            if rank == 0:
                mine.append(table := undo.enter_context(closing(Segment.create())))
                table.reserve(0, self._library.plugshm_table_bytes(size))
            segments = peers.trade(mine, undo)
            table = segments[0][1]
            sockets = [-1 if peer == rank else peers.sockets[peer].fileno() for peer in range(size)]
            members = b"".join(calls.MEMBER.pack(sockets[peer], segments[peer][0].descriptor) for peer in range(size))
            spins = _ranks_on_this_host(context) <= peers.cores
            if error := self._library.plugshm_open(
                ctypes.byref(self.group), rank, size, table.address, table.size, members, spins
            ):
                raise OSError(error, os.strerror(error))
            # The finaliser holds the segments, so that they outlive the core's thread.
            self._close = weakref.finalize(self, _close, self.group, peers, segments)
            self._close.atexit = False
            undo.callback(self._close)

    def error(self) -> Exception:
        self._retire_arena()
        failure = ctypes.create_string_buffer(calls.FAILURE.size)
        signatures = ctypes.create_string_buffer(SIGNATURE_BYTES * len(self._names))
        self._library.plugshm_explain(self.group, failure, signatures)
        return calls.error_for(failure.raw, signatures.raw, self._names)

    def abort(self) -> None:
        self._retire_arena()
        with self._closing:
            self._library.plugshm_abort(self.group)
            self._peers.interrupt()

    def _retire_arena(self) -> None:
        if arena := vars(self).get("arena"):
            arena.is_retired = True

    def close(self) -> None:
        with self._closing:
            self._close()
            vars(self).pop("arena", None)  # Handles refer to this object, and may live on.


def _close(group: ctypes.c_void_p, peers: Peers, segments: object) -> None:
    address, group.value = group.value, None
    library.load().waiting.plugshm_close(address)
    peers.close()


def _ranks_on_this_host(context: GroupContext) -> int:
    launched = next((int(value) for name in _LOCAL_SIZES if (value := os.environ.get(name, "")).isdecimal()), None)
    return max(context.size, launched or max(context.global_ranks) - min(context.global_ranks) + 1)


class Transfer:
    """The handle of one operation. Whoever waits for it advances all of the group's."""

    __slots__ = "_core", "_result", "_ticket", "_wait"

    def __init__(self, core: Core, wait: Callable[..., int], ticket: int) -> None:
        self._core, self._wait, self._ticket, self._result = core, wait, ticket, PENDING

    def poll(self, seconds: float) -> bool:
        if self._result == PENDING:
            self._result = self._wait(self._core.group, self._ticket, int(seconds * 1e6))
        return self._result != PENDING

    def wait(self) -> int:
        while self._result == PENDING:
            self.poll(_SLICE_SECONDS)
        if self._result == FAILED:
            raise self._core.error()
        return self._result
