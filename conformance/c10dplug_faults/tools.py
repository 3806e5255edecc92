"""A backend that torch's compiler and tracers cannot work with."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from c10dplug.bridge.common.backend import Common
from c10dplug_faults.model import around, fault


@fault("COMP-3[size]", since=(2, 13), before=(2, 14))
def group_answers_for_every_name() -> None:
    """A Python group has a __getattr__, which dynamo refuses."""

    def missing(self: Common, name: str) -> Any:
        raise AttributeError(name)

    Common.__getattr__ = missing  # type: ignore[attr-defined]


@fault("MODE-5[all_reduce]")
def modes_are_bypassed() -> None:
    """An all_reduce runs past every dispatch mode."""

    @around(dist, "all_reduce")
    def all_reduce(good: Any, *args: Any, **more: Any) -> Any:
        with torch.utils._python_dispatch._disable_current_modes():
            return good(*args, **more)
