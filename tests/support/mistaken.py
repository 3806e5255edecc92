"""The backend `oops`: a plugin with the mistake in its broadcast that the variable MISTAKE names.

Importing `mistaken.NAME` sets that variable.
"""

import ctypes
import os
import sys
import time
from importlib.machinery import ModuleSpec

import torch.distributed as dist

from c10dplug import BackendInfo, hookimpl, register_plugin

__path__ = []


class Choosing:
    def find_spec(self, name, path=None, target=None):
        if name.startswith(f"{__name__}."):
            os.environ["MISTAKE"] = name.partition(".")[2]
            return ModuleSpec(name, None, is_package=True)
        return None


class Communicator:
    def __init__(self, context):
        self.rank, self.mistake = context.rank, os.environ["MISTAKE"]
        if self.mistake == "constructor" and self.rank == 1:
            raise OSError("this rank has no card")
        if self.mistake == "options" and context.options != "options for oops":
            raise OSError(f"the options are {context.options!r}")
        self.library = dist.ProcessGroupGloo(context.store, context.rank, context.size, context.timeout)

    @hookimpl
    def send(self, tensor, peer, tag):
        return self.library.send([tensor], peer, tag)

    @hookimpl
    def recv(self, tensor, peer, tag):
        return self.library.recv([tensor], peer, tag)

    @hookimpl
    def broadcast(self, tensor, root):
        if self.mistake in ("wrong", "talks"):
            print(f"rank {self.rank} says <hello>")
        if self.mistake == "stops":
            breakpoint()
        if self.rank == 1 and self.mistake == "hangs":
            time.sleep(1000)
        if self.rank == 1 and self.mistake == "crashes":
            ctypes.string_at(0)
        if self.rank == 1 and self.mistake == "raises":
            self.libary.broadcast(tensor, root)
        return self.library.broadcast(tensor[:-1] if self.mistake == "wrong" else tensor, root)

    def allreduce(self, tensor, op): ...


class Plugin:
    @hookimpl
    def describe_backend(self):
        return BackendInfo(
            spec_version=2,
            device="cpu",
            communicator=Communicator,
            blocking=False,
            tags=True,
            concurrent_p2p=True,
            variables=["MISTAK"],
        )

    @hookimpl
    def library_version(self):
        return "liboops 1.2"


def pg_options(backend):
    return f"options for {backend}"


sys.meta_path.append(Choosing())
register_plugin("oops", Plugin())
