"""plug-shm without its core: messages over the sockets, from which c10dplug derives the collectives."""

from __future__ import annotations

import socket
import struct
from contextlib import closing

import torch

from c10dplug import SIGNATURE_BYTES, Allocator, GroupContext, hookimpl
from c10dplug.kits import bytes_of
from c10dplug_shm.arena import Arena
from c10dplug_shm.calls import disagreement
from c10dplug_shm.peers import Peers

_HEADER = struct.Struct(f"Q{SIGNATURE_BYTES}s")  # The length, and the signature.


class SocketCommunicator:
    def __init__(self, context: GroupContext) -> None:
        self._peers, self._rank, self._names = Peers(context, None), context.rank, context.global_ranks
        with self._peers.joining(context) as undo:
            self._arena = Arena()  # It saves no copy here, but programs that ask for it keep working.
            undo.enter_context(closing(self._arena.segment))

    @hookimpl
    def send(self, tensor: torch.Tensor, peer: int, signature: bytes) -> None:
        try:
            for data in _HEADER.pack(tensor.nbytes, signature), bytes_of(tensor):
                self._peers.sockets[peer].sendall(data, socket.MSG_NOSIGNAL)
        except ConnectionError as error:
            raise self._peers.gone(peer) from error

    @hookimpl
    def recv(self, tensor: torch.Tensor, peer: int, signature: bytes) -> None:
        self._peers.fill(memoryview(header := bytearray(_HEADER.size)), peer)
        length, theirs = _HEADER.unpack(header)
        if length != tensor.nbytes or theirs != signature:
            raise disagreement({self._names[peer]: theirs, self._names[self._rank]: signature})
        self._peers.fill(bytes_of(tensor), peer)

    @hookimpl
    def mem_allocator(self) -> Allocator:
        return self._arena

    @hookimpl
    def abort(self) -> None:
        self._peers.interrupt()

    @hookimpl
    def shutdown(self) -> None:
        self._peers.close()
        del self._arena
