"""Checks that run on the caller's thread, before anything is sent."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from c10dplug.derive.arithmetic import refusal
from c10dplug.errors import UnsupportedError
from c10dplug.hookspec import ReduceOp
from c10dplug.loading.plugin import Variant
from c10dplug.runtime.plan.staging import dtypes_named

_NO_ARITHMETIC = dtypes_named(r"u?int[1-7]|bits.*|float4.*")


class Validator:
    def __init__(self, variant: Variant, device: torch.device, size: int, reserved: int | None) -> None:
        """`reserved` is the tag of derived operations, if they have one."""
        self._name, self._info, self._size = variant.plugin.name, variant.info, size
        self._device, self._on_cpu = device, device.type == "cpu"
        self._has_p2p = "send" in variant.hooks
        self._highest_tag = (variant.info.max_tag or 0) if reserved is None else reserved - 1

    def error(self, op: str, problem: str) -> ValueError:
        return ValueError(f"{self._name}: {op}: {problem}")

    def tensors(self, op: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        first = (inputs or outputs)[0]
        for tensor in inputs if inputs is outputs else (*inputs, *outputs):
            if not (self._on_cpu and tensor.is_cpu):
                self.device(op, tensor, first)
            if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
                raise self.error(op, "takes only dense tensors")
            if tensor is not first and tensor.dtype is not first.dtype:
                raise self.error(op, f"the tensors must have one dtype, not {first.dtype} and {tensor.dtype}")
        for tensor in outputs:
            if not tensor.is_contiguous() and _overlaps_itself(tensor):
                raise self.error(op, "several elements of an output share one memory location; clone() it first")

    def device(self, op: str, tensor: torch.Tensor, first: torch.Tensor) -> None:
        device, ours = tensor.device, self._device
        if device.type != ours.type or (ours.index is not None and not self._on_cpu and device.index != ours.index):
            raise self.error(op, f"this group takes tensors on the device {ours}, not {device}")
        if device != first.device:
            raise self.error(op, f"the tensors must be on one device, not {first.device} and {device}")

    def barrier_device(self, index: int) -> torch.device | None:
        """Without streams a barrier uses no device, and as in Gloo the index means nothing."""
        if not self._info.streams:
            return None
        ours = self._device
        if not 0 <= index < (count := torch.get_device_module(ours.type).device_count()):
            raise self.error("barrier", f"device_ids names device {index}, and there are {count} of type {ours.type}")
        if ours.index not in (None, index):
            raise self.error("barrier", f"this group is bound to {ours}, and device_ids names device {index}")
        return torch.device(ours.type, index)

    def reduction(self, op: str, dtype: torch.dtype, reduce_op: ReduceOp, scaled: bool) -> None:
        if dtype in _NO_ARITHMETIC and dtype not in self._info.dtypes:
            raise self.error(op, f"torch has no arithmetic for {dtype}")
        if scaled and not (dtype.is_floating_point or dtype.is_complex):
            raise self.error(op, f"PREMUL_SUM needs a floating-point tensor, not {dtype}")
        if reduce_op is not ReduceOp.SUM and (reason := refusal(dtype, reduce_op)):
            raise self.error(op, reason)

    def rank(self, op: str, role: str, rank: int) -> None:
        if not 0 <= rank < self._size:
            raise self.error(op, f"the {role} {rank} is no rank of this group of {self._size}")

    def numel(self, op: str, role: str, tensor: torch.Tensor, expected: int) -> None:
        if tensor.numel() != expected:
            raise self.error(op, f"the size of the {role} must be {expected} elements, not {tensor.numel()}")

    def per_rank(self, op: str, role: str, items: Sequence[object]) -> None:
        if len(items) != self._size:
            raise self.error(op, f"the {role} needs one entry per rank, {self._size}, and has {len(items)}")

    def blocks(self, op: str, role: str, tensors: Sequence[torch.Tensor], numel: int) -> None:
        """Check one block of `numel` elements per rank, as a list or in a single tensor."""
        if len(tensors) == 1:
            self.numel(op, role, tensors[0], numel * self._size)
            return
        for tensor in tensors:
            self.numel(op, role, tensor, numel)

    def splits(self, role: str, tensor: torch.Tensor, rows: Sequence[int]) -> list[int]:
        """Turn all_to_all_single's split of the first dimension into element counts."""
        if tensor.dim() == 0:
            raise self.error("all_to_all", f"the {role} has no dimension to split")
        total = tensor.shape[0]
        if not rows:
            if total % self._size:
                raise self.error("all_to_all", f"the {role}'s size {total} does not divide among {self._size} ranks")
            rows = [total // self._size] * self._size
        self.per_rank("all_to_all", f"{role}'s list of split sizes", rows)
        if min(rows) < 0 or sum(rows) != total:
            raise self.error("all_to_all", f"the split sizes {list(rows)} do not add up to the {role}'s size {total}")
        width = tensor.numel() // total if total else 0
        return [int(count) * width for count in rows]

    def message(self, op: str, tensor: torch.Tensor, peer: int | None, tag: int) -> None:
        if not self._has_p2p:
            raise UnsupportedError(f"{self._name} does not support point-to-point operations")
        if peer is not None:
            self.rank(op, "peer", peer)
        elif not self._info.any_source:
            raise UnsupportedError(f"{self._name} does not support receiving from any source; name the sender")
        elif (most := self._info.max_count) and most < (
            tensor.numel() if tensor.dtype in self._info.dtypes else tensor.nbytes
        ):
            raise UnsupportedError(f"{self._name} receives at most {most} elements from any source; name the sender")
        if tag and not self._info.tags:
            raise UnsupportedError(f"{self._name} does not support tags, and got the tag {tag}")
        if not 0 <= tag <= self._highest_tag:
            raise self.error(op, f"the tag {tag} is not between 0 and {self._highest_tag}")


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
