"""Wrong values."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from c10dplug import ReduceOp
from c10dplug.derive import arithmetic
from c10dplug.derive.collectives import Collectives
from c10dplug.runtime.plan import requests, staging
from c10dplug.runtime.plan.requests import Reduction, Requests
from c10dplug.runtime.plan.validation import Validator
from c10dplug_faults.model import around, disable, fault


def spoil_last_element(hook: str, when: Callable[[Collectives, torch.Tensor], bool]) -> None:
    @around(Collectives, hook)
    def spoiled(good: Any, self: Collectives, output: torch.Tensor | None, *args: Any) -> None:
        good(self, output, *args)
        if output is not None and output.numel() and when(self, output):
            self._then(lambda: output[-1:].view(torch.uint8).bitwise_xor_(0x11))


def _replace_alias(alias: Callable[[Any, torch.Tensor], torch.Tensor | None]) -> None:
    around(staging, "alias")(alias)
    around(requests, "alias")(alias)


@fault("LAY-1[all_reduce-output-stepped-all_ranks]", "LAY-2[all_to_all_single-input]")
def strides_ignored() -> None:
    """Every tensor is taken as its address and its number of elements."""
    _replace_alias(lambda good, tensor: tensor.data.as_strided((tensor.numel(),), (1,)))


@fault("LAY-3[all_reduce-output-negative-one_rank]")
def negative_bit_ignored() -> None:
    """A negative view is sent as it lies in memory."""
    _replace_alias(lambda good, tensor: good(torch._neg_view(tensor) if tensor.is_neg() else tensor))


@fault("LAY-4[all_reduce-output]")
def leaf_reduced_in_a_copy() -> None:
    """A tensor that requires a gradient is copied, and the copy gets the result."""
    around(Requests, "all_reduce")(
        lambda good, self, t, how: good(self, t.detach().clone() if t.requires_grad else t, how)
    )


@fault("VAL-1[gather-float32-sync]", "OBJ-1[gather-world]")
def gather_in_reverse_order() -> None:
    """gather fills its outputs from the last rank down, which equal inputs would hide."""
    around(Requests, "gather")(lambda good, self, outputs, *args: good(self, outputs[::-1], *args))


@fault("VAL-3[broadcast]")
def one_call_spoils_the_rest() -> None:
    """After a broadcast from rank 0, every broadcast of the process gives wrong data."""
    roots: set[int] = set()
    around(Requests, "broadcast")(lambda good, self, tensor, root: roots.add(root) or good(self, tensor, root))
    spoil_last_element("broadcast", lambda self, output: 0 in roots)


@fault("DTENSOR-2[rows]", "CKPT-1[first]")
def scatter_in_reverse_order() -> None:
    """scatter hands out its inputs from the last rank down."""
    around(Requests, "scatter")(lambda good, self, output, inputs, root: good(self, output, inputs[::-1], root))


@fault(
    *("DDP-1[default]", "FSDP-1[default]", "DTENSOR-1[partial-replicated-uneven]", "DTENSOR-3[replicated]"),
    *("MESH-1[partial_partial-rows_columns]", "MESH-2[hsdp]", "GRAD-1[functional-all_gather]", "COMP-1", "COMP-2"),
    *("COMP-3[ddp]", "SERVE-1"),
    *("ARG-6[reduce_scatter_tensor]", "ARG-8"),
)
def last_rank_left_out() -> None:
    """Reductions of floats miss the share of the last rank."""

    def is_left_out(self: Collectives, tensor: torch.Tensor) -> bool:
        return self.rank == self.size - 1 and tensor.is_floating_point()

    @around(Collectives, "all_reduce")
    def all_reduce(good: Any, self: Collectives, tensor: torch.Tensor, op: ReduceOp) -> None:
        good(self, tensor.zero_() if is_left_out(self, tensor) else tensor, op)

    @around(Collectives, "reduce_scatter")
    def reduce_scatter(good: Any, self: Collectives, output: torch.Tensor, input: torch.Tensor, op: ReduceOp) -> None:
        good(self, output, torch.zeros_like(input) if is_left_out(self, input) else input, op)


def _after_average(change: Callable[[torch.Tensor, int], object]) -> None:
    @around(Collectives, "all_reduce")
    def all_reduce(good: Any, self: Collectives, tensor: torch.Tensor, op: ReduceOp) -> None:
        good(self, tensor, op)
        if op is ReduceOp.AVG and tensor.is_floating_point():
            self._then(lambda: change(tensor, self.size))


@fault("VAL-12[all_reduce-1_to_16]")
def avg_divided_twice() -> None:
    """AVG divides the elements beyond the last whole vector of eight a second time."""
    _after_average(lambda tensor, size: tensor[tensor.numel() // 8 * 8 :].div_(size))


@fault("VAL-12[all_reduce-17_to_65]")
def avg_divided_by_element_count() -> None:
    """AVG divides by the number of elements."""
    _after_average(lambda tensor, size: tensor.mul_(size / tensor.numel()))


@fault("VAL-8[all_reduce-bool-sum]")
def bool_summed_as_bytes() -> None:
    """The sum of two true values is the byte 2."""
    del arithmetic.BOOL_AS_BYTES[ReduceOp.SUM]


@fault("VAL-8[all_reduce-bfloat16-premul_sum]", "VAL-21[all_reduce-float16]")
def half_precision_factor_misread() -> None:
    """The factor of PREMUL_SUM reads as zero for two-byte floats."""
    around(Reduction, "scale")(
        lambda good, self, flat: flat * 0 if self.factor and flat.itemsize == 2 else good(self, flat)
    )


@fault("VAL-17[default_output-equal]", "VAL-1[all_to_all_single-int64-sync]")
def empty_splits_send_nothing() -> None:
    """An empty list of split sizes is taken as blocks of no elements."""
    around(Validator, "splits")(
        lambda good, self, role, t, rows: good(self, role, t, rows) if rows else [0] * self._size
    )


@fault("VAL-6[broadcast]")
def empty_tensor_fails() -> None:
    """A broadcast of no elements raises."""
    around(Collectives, "broadcast")(lambda good, self, tensor, root: (tensor[0], good(self, tensor, root)))


@fault("VAL-7[all_reduce]")
def scalar_skipped() -> None:
    """A tensor with no dimensions is taken as empty."""
    around(Requests, "all_reduce")(lambda good, self, t, how: good(self, t if t.dim() else t.new_empty(0), how))


@fault("VAL-1[all_reduce-int64-sum-sync]")
def int64_summed_as_float64() -> None:
    """int64 takes a detour through float64."""

    @around(Collectives, "all_reduce")
    def all_reduce(good: Any, self: Collectives, tensor: torch.Tensor, op: ReduceOp) -> None:
        good(self, tensor.copy_(tensor.double()) if tensor.dtype is torch.int64 else tensor, op)


@fault("VAL-23[all_gather_into_tensor-bfloat16]")
def one_dtype_at_one_size() -> None:
    """all_gather spoils bfloat16, and only from 4 KiB."""
    spoil_last_element("all_gather", lambda self, output: output.dtype is torch.bfloat16 and output.nbytes > 4096)


@fault("VAL-4[reduce_scatter_tensor-17_to_65]")
def one_size() -> None:
    """reduce_scatter is wrong at 33 elements."""
    spoil_last_element("reduce_scatter", lambda self, output: output.numel() == 33)


@fault("VAL-5[broadcast]")
def tail_of_a_large_message() -> None:
    """broadcast is wrong above 2 MiB."""
    spoil_last_element("broadcast", lambda self, output: output.nbytes > 2 << 20)


@fault("VAL-1[all_to_all_single-float32-async]")
def one_rank() -> None:
    """all_to_all is wrong on rank 2."""
    spoil_last_element("all_to_all", lambda self, output: self.rank == 2)


@fault("VAL-2[all_reduce-ranks3]")
def one_group_size() -> None:
    """all_reduce is wrong unless the group's size is a power of two."""
    spoil_last_element("all_reduce", lambda self, output: bool(self.size & (self.size - 1)))


@fault("VAL-25[all_gather_into_tensor]")
def every_256th_call() -> None:
    """A sequence number of one byte wraps."""
    calls = itertools.count(1)
    spoil_last_element("all_gather", lambda self, output: next(calls) % 256 == 0)


@fault("VAL-3[broadcast]")
def one_root() -> None:
    """A broadcast from rank 1 comes from rank 0."""
    around(Requests, "broadcast")(lambda good, self, tensor, root: good(self, tensor, 0 if root == 1 else root))


@fault("VAL-9[broadcast-float32]")
def copied_by_adding_zero() -> None:
    """broadcast is a sum with zeros, which loses the sign of minus zero."""

    @around(Collectives, "broadcast")
    def broadcast(good: Any, self: Collectives, tensor: torch.Tensor, root: int) -> None:
        self.all_reduce(tensor if self.rank == root else tensor.zero_(), ReduceOp.SUM)


def _reduce_starting_from_own_share(combine: Callable[[ReduceOp], Any]) -> None:
    @around(Collectives, "all_reduce")
    def all_reduce(good: Any, self: Collectives, tensor: torch.Tensor, op: ReduceOp) -> None:
        def reduce() -> None:
            for row in rows.roll(-self.rank, 0)[1:]:
                tensor.copy_(combine(op)(tensor, row))

        rows = tensor.new_empty(self.size, tensor.numel())
        self.all_gather(rows.view(-1), tensor)
        self._then(reduce)


@fault("VAL-24[size5000]")
def rounding_differs_by_rank() -> None:
    """Each rank adds in an order of its own."""
    _reduce_starting_from_own_share(arithmetic.COMBINE.__getitem__)


@fault("VAL-14[all_reduce-min]")
def nan_kept_by_position() -> None:
    """MIN is a plain comparison, so a NaN stays only where it comes first."""
    _reduce_starting_from_own_share(lambda op: lambda mine, theirs: torch.where(theirs < mine, theirs, mine))


@fault("VAL-16[sum-size5]")
def reduce_overwrites_inputs() -> None:
    """reduce is an all-reduce."""
    around(Collectives, "reduce")(lambda good, self, tensor, op, root: self.all_reduce(tensor, op))


@fault("VAL-18[all_gather_uneven]")
def uneven_gather_skipped() -> None:
    """An uneven all_gather does nothing."""
    around(Requests, "_uneven_all_gather")(lambda good, self, *args: self.barrier())


@fault("VAL-20[all_gather_into_tensor-size5]")
def output_cleared_first() -> None:
    """all_gather clears its output before it reads an input that lies inside it."""
    around(Collectives, "all_gather")(lambda good, self, output, input: good(self, output.zero_(), input))


@fault("VAL-22[overlapping-sync]")
def sparse_left_unreduced() -> None:
    """A sparse tensor keeps its own values."""
    disable(requests, "sparse_all_reduce")


@fault("VAL-1[reduce_scatter_tensor-float32-sum-sync]")
def call_routed_past_the_backend() -> None:
    """As after a change in torch, one public call no longer reaches the backend."""
    disable(dist, "reduce_scatter_tensor")
