"""What the kit puts around a communicator's methods, so that it holds for those of a subclass too."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from c10dplug.kits.library_communicator import LibraryCommunicator
from c10dplug.kits.library_handle import ABORT, DESTROY
from c10dplug.operations import OPERATIONS


def guarded(communicator: type[LibraryCommunicator], members: dict[str, object]) -> type:
    """Return a subclass with these members, whose calls keep the handle alive, and whose data hooks mind the device."""
    hooks = {}
    for name, member in inspect.getmembers(communicator, inspect.isfunction):
        options = getattr(inspect.getattr_static(communicator, name), "c10dplug_impl", None)
        if options is not None and (options["specname"] or name) in OPERATIONS:
            hooks[name] = _guard_data_hook(member)
    return type(communicator.__name__, (_KeepsHandle, communicator), hooks | members)


class _KeepsHandle(LibraryCommunicator):
    def transfer(self, name: str, *args: Any) -> None:
        with self._using_handle():
            super().transfer(name, *args)

    def call(self, name: str, *args: Any) -> None:
        if name in (ABORT, DESTROY):
            return super().call(name, *args)
        with self._using_handle():
            ended = self._guarded_handle.ended
            if ended is not None and any(each is ended for each in args):  # It was read just before its end.
                raise dist.DistBackendError("the communicator was aborted")
            # The library keeps the handles of a batch's members until GroupEnd, so an open batch is a use.
            if name == "GroupEnd" and self._open_batches:
                self._open_batches -= 1
                self._stop_using_handle()
            super().call(name, *args)
            if name == "GroupStart":
                self._open_batches += 1
                self._guarded_handle.enter()


def _guard_data_hook(hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def call(self: LibraryCommunicator, *args: Any, **kwargs: Any) -> Any:
        tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
        self._serve_device(next((tensor.device for tensor in tensors), None))
        outer_batches = self._open_batches
        try:
            return hook(self, *args, **kwargs)
        except BaseException:
            for _ in range(self._open_batches - outer_batches):  # Left open, they would put off the abort for good.
                with contextlib.suppress(Exception):
                    LibraryCommunicator.end_coalescing(self)
            raise

    return call
