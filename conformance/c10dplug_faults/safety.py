"""Backends that are right until something goes wrong, or that trouble the rest of the process."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch.distributed as dist

import c10dplug_gloo
from c10dplug.runtime.engine import lone
from c10dplug.runtime.engine.cleanup import Cleanup
from c10dplug.runtime.group import Group
from c10dplug.runtime.lifecycle.closing import Closing
from c10dplug.runtime.link import link, wire
from c10dplug.signatures import SIGNATURE_BYTES
from c10dplug_faults.model import around, disable, fault
from c10dplug_gloo.communicator import GlooCommunicator


@fault("ERR-11[send_recv-whole-small-abort]")
def failed_receive_stays_posted() -> None:
    """A failure ends the waits, and leaves their calls with the library."""
    around(c10dplug_gloo, "BackendInfo")(lambda good, **fields: good(**fields | {"interruptible": False}))
    disable(Cleanup, "reclaim")
    disable(GlooCommunicator, "abort")


@fault("ERR-12")
def abort_waits_for_the_store() -> None:
    """The library's calls are ended only when the store has answered."""
    around(GlooCommunicator, "abort")(lambda good, self: (self.context.store.add("aborts", 1), good(self)))


@fault("ERR-13[reduction]", "ERR-13[dtype]", "ERR-13[reduction-repeated]", keeps_plans=True)
def calls_are_not_compared() -> None:
    """Every collective has the same signature."""
    for module in link, lone, wire:
        disable(module, "signature_of", result=bytes(SIGNATURE_BYTES))


@fault("PROC-9")
def method_replaced_for_every_group() -> None:
    """Making a group puts a Python function on torch's class, which pybind takes for an override in every subclass."""

    @around(Group, "__init__")
    def __init__(good: Any, *args: Any, **more: Any) -> None:
        good(*args, **more)
        around(dist.ProcessGroup, "alltoall_base")(lambda stock, *args, **more: stock(*args, **more))


@fault("PROC-10[abort]")
def abort_leaves_a_dump() -> None:
    """The program's own abort writes a dump to the home folder."""
    around(Closing, "abort")(lambda good, self: (Path.home().joinpath(f"dump-{os.getpid()}").touch(), good(self)))
