"""The simulated interconnect: TCP on loopback."""

from __future__ import annotations

import contextlib
import select
import socket
import struct

import torch
import torch.distributed as dist

from c10dplug.kits import bytes_of

_LOOPBACK = "127.0.0.1"
_NUMBER = struct.Struct("!Q")


class Links:
    """One connection to each other rank. It carries contiguous host tensors, in order, and its calls block."""

    def __init__(self, store: dist.Store, rank: int, size: int, seconds: float) -> None:
        self._sockets: dict[int, socket.socket] = {}
        try:
            self._connect(store, rank, size, seconds)
        except BaseException:
            self.close()
            raise

    def _connect(self, store: dist.Store, rank: int, size: int, seconds: float) -> None:
        with socket.create_server((_LOOPBACK, 0), backlog=size) as listener:
            listener.settimeout(seconds)
            store.set(str(rank), str(listener.getsockname()[1]))
            for peer in range(rank):
                self._sockets[peer] = socket.create_connection((_LOOPBACK, int(store.get(str(peer)))), seconds)
                self._sockets[peer].sendall(_NUMBER.pack(rank))
            for _ in range(rank + 1, size):
                connection, _address = listener.accept()
                connection.settimeout(seconds)
                self._sockets[_read_number(connection)] = connection
        for connection in self._sockets.values():
            connection.settimeout(None)  # From here on, whoever times the calls interrupts them.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def write(self, tensor: torch.Tensor, peer: int) -> None:
        if _has_hung_up(self._sockets[peer]):  # TCP would take a first write, and a late rank's call would succeed.
            raise ConnectionError("the connection was closed")
        data = bytes_of(tensor)
        sent = self._sockets[peer].sendmsg([_NUMBER.pack(len(data)), data])
        if sent < _NUMBER.size + len(data):
            self._sockets[peer].sendall(_NUMBER.pack(len(data))[sent:])
            self._sockets[peer].sendall(data[max(0, sent - _NUMBER.size) :])

    def read(self, tensor: torch.Tensor, peer: int) -> None:
        length = _read_number(self._sockets[peer])
        if length != tensor.nbytes:
            raise ValueError(f"rank {peer} sent {length} bytes, and this rank expects {tensor.nbytes}")
        _fill(self._sockets[peer], bytes_of(tensor))

    def interrupt(self) -> None:
        """Make every call in progress raise, here and at the other ends."""
        for connection in self._sockets.values():
            with contextlib.suppress(OSError):  # The peer may have hung up first.
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for connection in self._sockets.values():
            connection.close()


def _has_hung_up(connection: socket.socket) -> bool:
    if not hasattr(select, "POLLRDHUP"):
        return False
    (poller := select.poll()).register(connection, select.POLLRDHUP)
    return bool(poller.poll(0))


def _read_number(connection: socket.socket) -> int:
    data = bytearray(_NUMBER.size)
    _fill(connection, memoryview(data))
    return _NUMBER.unpack(data)[0]


def _fill(connection: socket.socket, missing: memoryview) -> None:
    while missing:
        count = connection.recv_into(missing)
        if count == 0:
            raise ConnectionError("the connection was closed")
        missing = missing[count:]
