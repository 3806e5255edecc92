"""torch's work registry, from which ``wait_tensor`` finds the works of a tensor.

torch binds no call that removes one work. ``wait_tensor`` removes all those of a storage and waits for each, so while
it runs on our behalf, our other works answer at once and are put back afterwards. Another thread's
``wait_tensor`` may have missed them meanwhile, so it then looks again.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

from c10dplug.runtime.process.signals import held

in_flight_context = c10d._allow_inflight_collective_as_graph_input
set_in_flight_context = c10d._set_allow_inflight_collective_as_graph_input


class _Removal(threading.local):
    displaced: list[Any] | None = None


removal = _Removal()
_changed = threading.Condition()
_emptied: set[int] = set()  # The storages whose works may be out of the registry.
_put_back = 0  # How often works have been put back.


@contextlib.contextmanager
def in_flight(on: bool) -> Iterator[None]:
    outer = in_flight_context()
    try:
        set_in_flight_context(on)
        yield
    finally:
        set_in_flight_context(outer)


def add(work: Any, tensors: Iterable[torch.Tensor]) -> None:
    # A storage gets one entry, as torch would give a native work.
    for tensor in {tensor.untyped_storage()._cdata: tensor for tensor in tensors}.values():
        c10d._register_work(tensor, work)


def remove(work: Any, tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        storage = tensor.untyped_storage()._cdata
        with _changed:
            _changed.wait_for(lambda: storage not in _emptied)  # noqa: B023
            _emptied.add(storage)
        try:
            _remove_from(tensor, work)
        finally:
            with _changed:
                _emptied.remove(storage)
                _changed.notify_all()


def _remove_from(tensor: torch.Tensor, work: Any) -> None:
    global _put_back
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
                with _changed:
                    _put_back += 1


def wait_tensor(stock: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
    while True:
        seen = _put_back
        result = stock(*args, **kwargs)
        if _emptied and removal.displaced is None:
            _await_removals(tree_leaves((args, kwargs)))
        if seen == _put_back or removal.displaced is not None:
            return result


@held  # A handler could remove a work of its own while this has the lock.
def _await_removals(tensors: list[Any]) -> None:
    stored = (tensor for tensor in tensors if isinstance(tensor, torch.Tensor) and torch._C._has_storage(tensor))
    storages = {tensor.untyped_storage()._cdata for tensor in stored}
    with _changed:
        _changed.wait_for(lambda: _emptied.isdisjoint(storages))
