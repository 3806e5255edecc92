"""Backends that are right for a new call, and wrong in what they keep for its repeats."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist

from c10dplug_faults.model import around, fault


def _description(tensor: torch.Tensor, *arguments: Any) -> Hashable:
    """All that two equal calls have in common."""
    return tensor.dtype, tensor.shape, tensor.stride(), *map(str, arguments)


def _on_repeats(name: str, faulty: Callable[..., Any]) -> None:
    seen: collections.Counter[Hashable] = collections.Counter()

    @around(dist, name)
    def call(good: Any, tensor: torch.Tensor, *arguments: Any) -> Any:
        seen[key := _description(tensor, *arguments[:2])] += 1
        return good(tensor, *arguments) if seen[key] == 1 else faulty(good, tensor, *arguments)


@fault(
    "VAL-1[broadcast-int64-async]", "VAL-3[broadcast]", "LAY-1[broadcast-output-stepped-all_ranks]", keeps_plans=True
)
def repeat_uses_the_first_tensor() -> None:
    """A broadcast's plan keeps its tensor, so the second equal call moves the first one's data."""
    kept: dict[Hashable, torch.Tensor] = {}
    around(dist, "broadcast")(
        lambda good, tensor, *arguments: good(kept.setdefault(_description(tensor, *arguments), tensor), *arguments)
    )


@fault("WORK-1[all_reduce-blocking]", keeps_plans=True)
def repeat_returns_early() -> None:
    """From the second equal call on, a blocking all_reduce only starts the transfer."""
    _on_repeats("all_reduce", lambda good, tensor, op, group, async_op: good(tensor, op, group, True))


@fault("ERR-2[broadcast-blocking]", "ABORT-1[broadcast-blocking]", keeps_plans=True)
def repeat_never_fails() -> None:
    """From the second equal call on, a blocking broadcast is not woken by a failure."""

    def broadcast(good: Any, *arguments: Any) -> Any:
        try:
            return good(*arguments)
        except RuntimeError:
            return threading.Event().wait()

    _on_repeats("broadcast", broadcast)


@fault("VAL-25[all_gather]", keeps_plans=True)
def staged_input_is_kept() -> None:
    """The copy of an all-gather's input is made once for each tensor."""
    kept: dict[torch.Tensor, torch.Tensor] = {}
    around(dist, "all_gather")(
        lambda good, outputs, input, *arguments: good(outputs, kept.setdefault(input, input.clone()), *arguments)
    )


@fault(
    *(f"VAL-27[all_reduce-{change}]" for change in ("dtype", "reduction", "output_transposed", "output_conjugate")),
    keeps_plans=True,
)
def plan_is_kept_by_shape() -> None:
    """An all_reduce gets the dtype, op, strides and conjugate bit of the first one that had its shape."""
    plans: dict[torch.Size, tuple[torch.Tensor, Any]] = {}

    @around(dist, "all_reduce")
    def all_reduce(good: Any, tensor: torch.Tensor, op: Any, *arguments: Any) -> Any:
        first, op = plans.setdefault(tensor.shape, (tensor, op))
        memory = tensor.untyped_storage(), tensor.storage_offset()
        planned = first.new_empty(0).set_(*memory, first.shape, first.stride())
        return good(planned.conj() if first.is_conj() else planned, op, *arguments)
