"""The transport of the example plugins: a TCP connection on loopback between every two ranks."""

from __future__ import annotations

import socket

import torch

from c10dplug import GroupContext
from c10dplug.kits import bytes_of


def connect(context: GroupContext) -> dict[int, socket.socket]:
    """Return this rank's connection to each other rank. It dials the lower ranks, and the higher ones dial it."""
    peers = {}
    with socket.create_server(("127.0.0.1", 0), backlog=context.size) as listener:
        listener.settimeout(context.timeout.total_seconds())
        context.store.set(f"port/{context.rank}", str(listener.getsockname()[1]))
        for peer in range(context.rank):
            peers[peer] = socket.create_connection(("127.0.0.1", int(context.store.get(f"port/{peer}"))))
            peers[peer].sendall(context.rank.to_bytes(4, "big"))
        while len(peers) < context.size - 1:
            connection, _ = listener.accept()
            peers[int.from_bytes(connection.recv(4, socket.MSG_WAITALL), "big")] = connection
    for connection in peers.values():
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return peers


def write(connection: socket.socket, tensor: torch.Tensor) -> None:
    connection.sendall(bytes_of(tensor))


def read(connection: socket.socket, tensor: torch.Tensor) -> None:
    missing = bytes_of(tensor)
    while missing:
        count = connection.recv_into(missing)
        if count == 0:
            raise ConnectionError("the peer closed the connection")
        missing = missing[count:]
