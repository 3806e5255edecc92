"""A Unix socket between every two ranks. It passes segments, and closes when a rank dies."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
import socket
import struct
import weakref
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from c10dplug import GroupContext
from c10dplug_shm.segments import Segment

_NUMBER, _CREDENTIALS = struct.Struct("Q"), struct.Struct("iII")
_GRACE = timedelta(seconds=10)  # For the ranks to learn why their group failed. One of them may be dead.
_open: weakref.WeakSet[Peers] = weakref.WeakSet()


class Peers:
    def __init__(self, context: GroupContext, version: str) -> None:
        """`version` is that of this rank's core."""
        self._version = version
        self._rank, self._names, self.sockets = context.rank, context.global_ranks, dict[int, socket.socket]()
        self.cores = 0
        _open.add(self)

    @contextlib.contextmanager
    def joining(self, context: GroupContext) -> Iterator[contextlib.ExitStack]:
        """Connect, and run the block. If either fails on any rank, all unwind the stack and raise with the reason."""
        try:
            with contextlib.ExitStack() as undo, socket.socket(socket.AF_UNIX) as listener:
                undo.callback(self.close)
                self._connect(context, listener)
                yield undo
                for connection in self.sockets.values():
                    connection.sendall(b".", socket.MSG_NOSIGNAL)
                for peer, connection in self.sockets.items():
                    if not connection.recv(1):
                        raise self.gone(peer)
                    connection.settimeout(None)
                undo.pop_all()
        except (OSError, dist.DistBackendError) as error:
            raise dist.DistBackendError(_explain(context, error)) from error

    def _connect(self, context: GroupContext, listener: socket.socket) -> None:
        name = f"\0c10dplug-shm-{secrets.token_hex(16)}"  # An abstract name leaves no file behind.
        seconds, lower = context.timeout.total_seconds(), range(context.rank)
        listener.bind(name)
        listener.listen(context.size)
        listener.settimeout(seconds)
        # A rank that has introduced itself calls every lower one whatever happens, since those wait in accept().
        for peer in lower:
            self.sockets[peer] = socket.socket(socket.AF_UNIX)
        cards = _introduce(context, name, self._version)
        self.cores = len({core for card in cards for core in card["cores"]})
        if refused := [peer for peer in lower if self.sockets[peer].connect_ex(cards[peer]["socket"])]:
            raise self.gone(refused[0])
        for peer, connection in self.sockets.items():
            if not _is_same_user(connection):
                raise dist.DistBackendError(f"plug-shm: rank {self._names[peer]} belongs to another user")
            connection.settimeout(seconds)
            connection.sendall(_NUMBER.pack(context.rank), socket.MSG_NOSIGNAL)
        while len(self.sockets) < context.size - 1:
            with contextlib.ExitStack() as undo:
                connection = undo.enter_context(listener.accept()[0])
                if _is_same_user(connection):  # An abstract name has no permissions.
                    connection.settimeout(seconds)
                    if not (number := connection.recv(_NUMBER.size, socket.MSG_WAITALL)):
                        raise ConnectionError("a rank has died or left the group")
                    self.sockets[_NUMBER.unpack(number)[0]] = connection
                    undo.pop_all()

    def trade(self, mine: list[Segment], undo: contextlib.ExitStack) -> dict[int, list[Segment]]:
        """Give every peer these segments, and return every rank's."""
        rank, size, segments = self._rank, len(self._names), {self._rank: mine}
        for shift in range(1, size):  # One at a time, since a user's descriptors in flight count against the limit too.
            try:
                socket.send_fds(self.sockets[(rank + shift) % size], [b"."], [each.descriptor for each in mine])
            except OSError as error:
                if error.errno == errno.ETOOMANYREFS:
                    raise _out_of_descriptors() from error
                raise
            peer = (rank - shift) % size
            _, descriptors, flags, _ = socket.recv_fds(self.sockets[peer], 1, 2)
            segments[peer] = [undo.enter_context(contextlib.closing(Segment(each))) for each in descriptors]
            if flags & socket.MSG_CTRUNC:  # The kernel drops those that do not fit, without an error.
                raise _out_of_descriptors()
            if not descriptors:
                raise self.gone(peer)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
        return segments

    def gone(self, peer: int) -> Exception:
        return ConnectionError(f"rank {self._names[peer]} has died or left the group")

    def interrupt(self) -> None:
        for connection in self.sockets.values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for connection in self.sockets.values():
            connection.close()


def _introduce(context: GroupContext, name: str, version: str) -> list[dict[str, Any]]:
    try:  # This also shows that a descriptor is left for a file store.
        place = [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/net")]
    except FileNotFoundError:  # As under gVisor, whose numbers of namespaces say nothing either.
        place = [socket.gethostname()]
    card = {
        "socket": name,
        "host": socket.gethostname(),
        "place": place,
        "version": version,
        "cores": sorted(os.sched_getaffinity(0)),
    }
    texts = context.store.multi_get(_post(context, "card", json.dumps(card), context.timeout))
    cards = [json.loads(text) for text in texts]
    if None in cards:
        raise ConnectionError(f"rank {context.global_ranks[cards.index(None)]} has left the group")
    for rank, theirs in zip(context.global_ranks, cards, strict=True):
        if theirs["place"] != cards[0]["place"]:
            raise dist.DistBackendError(
                f"plug-shm needs all ranks on one host and in one network namespace, and rank {rank} "
                f"({theirs['host']}) is not with rank {context.global_ranks[0]} ({cards[0]['host']}). Use plug-gloo"
            )
        if (own := theirs["version"]) != (first := cards[0]["version"]):
            raise dist.DistBackendError(
                f"plug-shm needs the same native core on all ranks, and rank {rank} has {own} "
                f"where rank {context.global_ranks[0]} has {first}. Install c10dplug in one way for all"
            )
    return cards


def _explain(context: GroupContext, error: Exception) -> str:
    """Tell the other ranks why this one failed to join. If it only lost a peer, return that peer's reason."""
    reason = f"plug-shm cannot create the group: {error}" if isinstance(error, OSError) else str(error)
    is_echo = isinstance(error, ConnectionError)
    with contextlib.suppress(RuntimeError):
        context.store.compare_set(f"card/{context.rank}", "", "null")  # The others may still be waiting for it.
        mine = None if is_echo else f"on rank {context.global_ranks[context.rank]}, {reason}"
        reasons = context.store.multi_get(_post(context, "reason", json.dumps(mine), _GRACE))
        if is_echo:
            reason = next(filter(None, map(json.loads, reasons)), reason)
        _post(context, "read", "", _GRACE)  # The store's host must not leave before the others know why.
    return reason


def _post(context: GroupContext, topic: str, text: str, timeout: timedelta) -> list[str]:
    """Store this rank's text, wait for every rank's, and return their keys."""
    keys = [f"{topic}/{rank}" for rank in range(context.size)]
    context.store.set(keys[context.rank], text)
    context.store.wait(keys, timeout)
    return keys


def _out_of_descriptors() -> OSError:
    return OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def _close_in_child() -> None:
    """A data loader's workers would otherwise keep a dead rank's sockets open."""
    for peers in list(_open):
        peers.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
