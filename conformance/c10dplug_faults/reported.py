"""Faults from public reports, each as narrow as its report. They were chosen without a look at the cases."""

from __future__ import annotations

import os
import signal
import struct
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from c10dplug import ReduceOp
from c10dplug.bridge.common.backend import Common
from c10dplug.bridge.common.work import Work
from c10dplug.derive.collectives import Collectives
from c10dplug.runtime.operation import ENDED, Operation
from c10dplug.runtime.plan.fusion import Fusion
from c10dplug.runtime.plan.requests import Reduction, Requests
from c10dplug_faults.model import around, fault


@fault("NUM-8[all_reduce-int16]")
def int16_sum_saturates() -> None:
    """A sum of eight or more int16 stops at the type's limit, and does not wrap (Open MPI #8045)."""

    @around(Collectives, "all_reduce")
    def all_reduce(good: Any, self: Collectives, tensor: torch.Tensor, op: ReduceOp) -> None:
        if tensor.dtype is not torch.int16 or op is not ReduceOp.SUM or len(tensor) < 8:
            return good(self, tensor, op)
        good(self, wide := tensor.int(), op)
        self._then(lambda: tensor.copy_(wide.clamp(-(2**15), 2**15 - 1)))


@fault("NUM-4[reduce-uint8-min]")
def unsigned_minimum_is_signed() -> None:
    """reduce with MIN compares uint8 as int8 (MPICH #6083)."""

    @around(Collectives, "reduce")
    def reduce(good: Any, self: Collectives, tensor: torch.Tensor, op: ReduceOp, root: int) -> None:
        good(self, tensor.view(torch.int8) if tensor.dtype is torch.uint8 and op is ReduceOp.MIN else tensor, op, root)


@fault("LIFE-5[all_reduce]")
def buffer_kept_for_every_size() -> None:
    """all_reduce keeps a buffer for each size that it has met (PyTorch #7702)."""
    buffers: dict[tuple[torch.dtype, int], torch.Tensor] = {}

    @around(Collectives, "all_reduce")
    def all_reduce(good: Any, self: Collectives, tensor: torch.Tensor, op: ReduceOp) -> None:
        if (key := (tensor.dtype, len(tensor))) not in buffers:
            buffers[key] = tensor.clone()
        good(self, tensor, op)


@fault("VAL-6[all_gather]")
def empty_all_gather_divides_by_zero() -> None:
    """An all_gather of empty tensors into a list kills the process (PyTorch #85234)."""

    @around(Requests, "all_gather")
    def all_gather(good: Any, self: Requests, outputs: Sequence[torch.Tensor], input: torch.Tensor) -> Any:
        if len(outputs) > 1 and not any(output.numel() for output in outputs):
            os.kill(os.getpid(), signal.SIGFPE)
        return good(self, outputs, input)


@fault("VAL-8[all_reduce-bfloat16-premul_sum]")
def bfloat16_factor_read_from_a_float() -> None:
    """For bfloat16, PREMUL_SUM takes the low two bytes of a float factor (PyTorch #190745)."""

    @around(Reduction, "scale")
    def scale(good: Any, self: Reduction, flat: torch.Tensor) -> Any:
        if flat.dtype is torch.bfloat16 and isinstance(self.factor, float):
            self = self._replace(factor=struct.unpack("<f", bytes(2) + struct.pack("<f", self.factor)[:2])[0])
        return good(self, flat)


@fault("ARG-9[managed.all_reduce-large]")
def large_members_share_a_dtype() -> None:
    """Coalesced all-reduces of 4 Mi elements, some float16 and some float32, run out of bounds (NCCL #560)."""

    @around(Fusion, "all_reduce")
    def all_reduce(good: Any, self: Fusion, tensors: Sequence[torch.Tensor], how: Reduction) -> Any:
        if {torch.float16, torch.float32} <= {tensor.dtype for tensor in tensors if tensor.numel() >= 4 << 20}:
            os.kill(os.getpid(), signal.SIGSEGV)
        return good(self, tensors, how)


@fault("LAY-7[send_recv-uint8]")
def long_receive_rounds_its_address_down() -> None:
    """A receive of more than 64 KiB of bytes lands at the multiple of 4 below its address (mpi4py #186)."""

    @around(Requests, "message")
    def message(good: Any, self: Requests, outgoing: bool, tensor: torch.Tensor, *args: Any) -> Any:
        if not outgoing and tensor.dtype is torch.uint8 and tensor.numel() > 64 << 10:
            tensor = tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() // 4 * 4)
        return good(self, outgoing, tensor, *args)


@fault("CONC-1[one_way_batches-small]")
def batches_of_two_threads_mix() -> None:
    """While another thread's batch is pending on the group, a batch fills only its first receive (PyTorch #49968)."""
    latest = weakref.WeakKeyDictionary[Any, dict[int, Operation]]()

    @around(Common, "_end_batch")
    def end_batch(good: Any, self: Common) -> Any:
        batches, me = latest.setdefault(self._group, {}), threading.get_ident()
        if (batch := self._group.batches.current()) is not None:
            if any(thread != me and other.state < ENDED for thread, other in batches.copy().items()):
                for member in [each for each in batch.members if each.name == "recv"][1:]:
                    member.messages = [each._replace(tensor=each.tensor.clone()) for each in member.messages]
            batches[me] = batch.operation
        return good(self)


@fault("LIFE-1[send_recv-late_rank]")
def send_dies_with_its_work() -> None:
    """A send's data are gone once its work is dropped (Gloo #308, where the receiver then hangs)."""

    def lose(operation: Operation, tensor: torch.Tensor) -> None:
        if operation.state < ENDED:
            tensor.data.zero_()

    @around(Work, "__init__")
    def construct(good: Any, self: Work, group: Any, operation: Operation) -> None:
        good(self, group, operation)
        if operation.name == "send":
            weakref.finalize(self, lose, operation, operation.inputs[0])


@fault("LIM-4[all_gather-32MiB]")
def large_all_gather_into_a_list_crashes() -> None:
    """An all_gather of 11 MiB or more from each rank into a list kills the process (torch-ccl #56)."""

    @around(Requests, "all_gather")
    def all_gather(good: Any, self: Requests, outputs: Sequence[torch.Tensor], input: torch.Tensor) -> Any:
        if len(outputs) > 1 and not input.is_sparse and input.nbytes >= 11 << 20:
            os.kill(os.getpid(), signal.SIGSEGV)
        return good(self, outputs, input)
