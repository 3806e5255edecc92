"""The backend ``all-gather``: one collective, from which the others are derived. It has no point-to-point calls.

PYTHONPATH=examples/plugins c10dplug conform all-gather --import all_gather
"""

from __future__ import annotations

import contextlib
import socket

import mesh
import torch

from c10dplug import BackendInfo, GroupContext, hookimpl, register_plugin


class Communicator:
    def __init__(self, context: GroupContext) -> None:
        self.rank, self.size = context.rank, context.size
        self.peers = mesh.connect(context)

    @hookimpl
    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        # The ranks take turns to send, because two that sent to each other at once could both block.
        for sender, block in enumerate(output.chunk(self.size)):
            if sender == self.rank:
                for connection in self.peers.values():
                    mesh.write(connection, input)
                block.copy_(input)
            else:
                mesh.read(self.peers[sender], block)

    @hookimpl
    def abort(self) -> None:
        for connection in self.peers.values():
            with contextlib.suppress(OSError):  # The peer may have hung up first.
                connection.shutdown(socket.SHUT_RDWR)

    @hookimpl
    def shutdown(self) -> None:
        for connection in self.peers.values():
            connection.close()


class Plugin:
    @hookimpl
    def describe_backend(self) -> BackendInfo:
        return BackendInfo(spec_version=2, device="cpu", communicator=Communicator, blocking=True, interruptible=True)


register_plugin("all-gather", Plugin())
