"""torch's work registry, from which ``wait_tensor`` finds the works of a tensor.

torch binds no call that removes one work. ``wait_tensor`` removes all those of a storage and waits for each, so while
it runs on our behalf, our other works answer at once and are put back afterwards.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

in_flight_context = c10d._allow_inflight_collective_as_graph_input


class _Removal(threading.local):
    displaced: list[Any] | None = None


removal = _Removal()


@contextlib.contextmanager
def in_flight(on: bool) -> Iterator[None]:
    outer = in_flight_context()
    try:
        c10d._set_allow_inflight_collective_as_graph_input(on)
        yield
    finally:
        c10d._set_allow_inflight_collective_as_graph_input(outer)


def add(work: Any, tensors: Iterable[torch.Tensor]) -> None:
    # A storage gets one entry, as torch would give a native work.
    for tensor in {tensor.untyped_storage()._cdata: tensor for tensor in tensors}.values():
        c10d._register_work(tensor, work)


def remove(work: Any, tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        displaced: list[Any] = []
        removal.displaced = displaced
        try:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                torch.ops._c10d_functional.wait_tensor.default(tensor.data)
        finally:
            removal.displaced = None
            for other in displaced:
                if other is not work:
                    c10d._register_work(tensor, other)
