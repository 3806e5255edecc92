"""The backend ``send-recv``: a blocking send and a blocking receive, from which every operation is derived.

PYTHONPATH=examples/plugins c10dplug conform send-recv --import send_recv
"""

from __future__ import annotations

import mesh
import torch

from c10dplug import BackendInfo, GroupContext, hookimpl, register_plugin


class Communicator:
    def __init__(self, context: GroupContext) -> None:
        self.peers = mesh.connect(context)

    @hookimpl
    def send(self, tensor: torch.Tensor, peer: int) -> None:
        mesh.write(self.peers[peer], tensor)

    @hookimpl
    def recv(self, tensor: torch.Tensor, peer: int) -> None:
        mesh.read(self.peers[peer], tensor)

    @hookimpl
    def shutdown(self) -> None:
        for connection in self.peers.values():
            connection.close()


class Plugin:
    @hookimpl
    def describe_backend(self) -> BackendInfo:
        return BackendInfo(spec_version=2, device="cpu", communicator=Communicator, blocking=True)


register_plugin("send-recv", Plugin())
