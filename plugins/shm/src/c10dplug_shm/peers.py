"""A Unix socket between every two ranks. It passes segments, carries sends, and closes when a rank dies."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import secrets
import select
import socket
import struct
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from c10dplug import GroupContext
from c10dplug_shm.segments import Segment

_NUMBER, _CREDENTIALS = struct.Struct("Q"), struct.Struct("iII")
_open: weakref.WeakSet[Peers] = weakref.WeakSet()


class Peers:
    def __init__(self, context: GroupContext, problem: str | None) -> None:
        """Every rank raises if any has a `problem`, or is out of reach."""
        self._names, self._sockets = context.global_ranks, dict[int, socket.socket]()
        _open.add(self)
        name = f"\0c10dplug-shm-{secrets.token_hex(16)}"  # An abstract name leaves no file behind.
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(name)
            listener.listen(context.size)
            listener.settimeout(context.timeout.total_seconds())
            cards = _introduce(context, name, problem)
            try:
                self._connect(context, listener, cards)
            except BaseException:
                self.close()
                raise
        self.cores = len({core for card in cards for core in card["cores"]})

    def _connect(self, context: GroupContext, listener: socket.socket, cards: list[dict[str, Any]]) -> None:
        for peer in range(context.rank):
            self._sockets[peer] = connection = socket.socket(socket.AF_UNIX)
            connection.connect(cards[peer]["socket"])
            if not _is_same_user(connection):
                raise dist.DistBackendError(f"plug-shm: rank {self._names[peer]} belongs to another user")
            connection.sendall(_NUMBER.pack(context.rank))
        while len(self._sockets) < context.size - 1:
            connection, _ = listener.accept()
            if not _is_same_user(connection):  # An abstract name has no permissions.
                connection.close()
                continue
            connection.settimeout(context.timeout.total_seconds())
            self._sockets[_NUMBER.unpack(connection.recv(_NUMBER.size, socket.MSG_WAITALL))[0]] = connection

    def trade(self, mine: list[Segment], seconds: float) -> dict[int, list[Segment]]:
        """Give every peer these segments, and return theirs."""
        for connection in self._sockets.values():
            socket.send_fds(connection, [b"."], [segment.descriptor for segment in mine])
        theirs = {}
        for peer, connection in self._sockets.items():
            connection.settimeout(seconds)
            descriptors = socket.recv_fds(connection, 1, 2)[1]
            connection.settimeout(None)
            if not descriptors:
                raise self.gone(peer)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            theirs[peer] = [Segment(descriptor) for descriptor in descriptors]
        return theirs

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        self._sockets[peer].sendall(_NUMBER.pack(tensor.nbytes), socket.MSG_NOSIGNAL)
        self._sockets[peer].sendall(_bytes_of(tensor), socket.MSG_NOSIGNAL)

    def recv(self, tensor: torch.Tensor, peer: int) -> None:
        self._fill(memoryview(header := bytearray(_NUMBER.size)), peer)
        if (length := _NUMBER.unpack(header)[0]) != tensor.nbytes:
            raise ValueError(f"rank {self._names[peer]} sent {length} bytes, and this rank expects {tensor.nbytes}")
        self._fill(_bytes_of(tensor), peer)

    def _fill(self, missing: memoryview, peer: int) -> None:
        while missing:
            if not (count := self._sockets[peer].recv_into(missing)):
                raise self.gone(peer)
            missing = missing[count:]

    def has_hung_up(self, peer: int) -> bool:
        """Also true after `interrupt`."""
        poller = select.poll()
        poller.register(self._sockets[peer], select.POLLRDHUP)
        return bool(poller.poll(0))

    def gone(self, peer: int) -> Exception:
        return ConnectionError(f"rank {self._names[peer]} has died or left the group")

    def interrupt(self) -> None:
        for connection in self._sockets.values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for connection in self._sockets.values():
            connection.close()


def _introduce(context: GroupContext, name: str, problem: str | None) -> list[dict[str, Any]]:
    kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    card = {
        "socket": name,
        "host": socket.gethostname(),
        "place": [kernel, os.readlink("/proc/self/ns/net")],
        "cores": sorted(os.sched_getaffinity(0)),
        "problem": problem,
    }
    keys = [str(rank) for rank in range(context.size)]
    context.store.set(keys[context.rank], json.dumps(card))
    context.store.wait(keys, context.timeout)
    cards = [json.loads(text) for text in context.store.multi_get(keys)]
    for rank, theirs in zip(context.global_ranks, cards, strict=True):
        if theirs["place"] != cards[0]["place"]:
            problem = (
                f"plug-shm needs all ranks on one host and in one network namespace, and rank {rank} "
                f"({theirs['host']}) is not with rank {context.global_ranks[0]} ({cards[0]['host']}). Use plug-gloo"
            )
        elif theirs["problem"]:
            problem = f"on rank {rank}, {theirs['problem']}"
    if problem:
        context.store.set(f"read/{context.rank}", "")  # The store's host must not leave before the others know why.
        with contextlib.suppress(RuntimeError):
            context.store.wait([f"read/{key}" for key in keys], context.timeout)
        raise dist.DistBackendError(problem)
    return cards


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _close_in_child() -> None:
    """A data loader's workers would otherwise keep a dead rank's sockets open."""
    for peers in list(_open):
        peers.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
