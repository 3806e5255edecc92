"""The modes and defaults that a program can have switched on when it calls a backend."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from . import internals


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type if device.type in ("cuda", "xpu") else "cpu")


#: Each takes the rank's device.
MODES: dict[str, Callable[[torch.device], AbstractContextManager[Any]]] = {
    "plain": lambda _: contextlib.nullcontext(),
    "inference": lambda _: torch.inference_mode(),
    "no_grad": lambda _: torch.no_grad(),
    "autocast": _autocast,
    "default_float64": lambda _: _default_dtype(torch.float64),
    "default_bfloat16": lambda _: _default_dtype(torch.bfloat16),
    "default_meta": lambda _: torch.device("meta"),
    "deterministic": lambda _: internals.deterministic_algorithms(),
}


def making_tensors(mode: str) -> AbstractContextManager[Any]:
    """Tensors that are made under inference mode stay special. No other mode may reach the suite's own."""
    return torch.inference_mode() if mode == "inference" else contextlib.nullcontext()
