"""CPU tensors over oneCCL, through the kit for C libraries."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from ctypes import c_size_t, c_void_p
from typing import Any

import torch

from c10dplug import ReduceOp, hookimpl
from c10dplug.kits import LibraryCommunicator, LibraryPlugin
from c10dplug_xccl import containment, environment, forking

_INSTALL = "run `pip install --no-deps oneccl`, and after it `pip install --no-deps oneccl-cpu`"


class OneCclCommunicator(LibraryCommunicator):
    """It has every collective, which spares each group a second communicator for derived ones."""

    def connect(self) -> c_void_p:
        environment.set_defaults(self.context)
        with forking.sockets_not_for_children():
            return super().connect()

    def call(self, name: str, *args: Any) -> None:
        with containment.guard():
            super().call(name, *args)

    @hookimpl
    def all_to_all(
        self, output: torch.Tensor, input: torch.Tensor, output_splits: Sequence[int], input_splits: Sequence[int]
    ) -> None:
        counts = c_size_t * self.context.size
        sent = c_void_p(input.data_ptr()), counts(*input_splits)
        received = c_void_p(output.data_ptr()), counts(*output_splits)
        self.transfer("AllToAllV", *sent, *received, self.plugin.dtypes[input.dtype])

    @hookimpl
    def gather(self, output: torch.Tensor | None, input: torch.Tensor, root: int) -> None:
        ranks, count = range(self.context.size), input.numel()
        sent = [count if rank == root else 0 for rank in ranks]
        received = [0 if output is None else count for _ in ranks]
        self.all_to_all(input.new_empty(0) if output is None else output, input, received, sent)

    @hookimpl
    def get_error(self) -> str | None:
        return containment.fatal_error()

    @hookimpl
    def abort(self) -> None:
        # oneCCL cannot end a call. Its worker may still be using the communicator, which therefore is never freed.
        self.handle = None


plugin = LibraryPlugin(
    path=environment.locate("libccl.so.2"),
    prefix="oneccl",
    device="cpu",
    streams=False,
    unique_id_bytes=4096,
    dtypes={torch.int8: 0, torch.uint8: 1, torch.int32: 2, torch.int64: 4, torch.float32: 7, torch.float64: 8},
    reduce_ops={ReduceOp.SUM: 0, ReduceOp.PRODUCT: 1},
    without=(
        *("CommAbort", "MemAlloc", "MemFree"),  # Exported, but not implemented for the CPU.
        *("GroupStart", "GroupEnd"),  # Every grouped call logs an error.
    ),
    communicator=OneCclCommunicator,
)


@functools.cache
def unavailable_reason() -> str | None:
    if sys.platform != "linux":
        return "it needs Linux"
    if reason := plugin.unavailable_reason():
        return f"oneCCL 2022 or later is needed ({reason}): {_INSTALL}"
    try:
        ctypes.CDLL(environment.locate("libccl_legacy_cpu.so"))
    except OSError as error:
        return f"oneCCL's CPU backend does not load ({error}): {_INSTALL}"
    try:
        environment.load_libfabric()
    except OSError as error:
        return f"oneCCL needs libfabric ({error}): on Debian, install libfabric1"
    return None
