"""A communicator over an existing c10d backend for a device with streams, such as NCCL's."""

from __future__ import annotations

import copy
from typing import Any

import torch

from c10dplug.devices import current_device
from c10dplug.hookspec import FINISHED, GroupContext, Handle, ReduceOp, hookimpl
from c10dplug.kits.native import NativeCommunicator


class NativeStreamCommunicator(NativeCommunicator):
    """Describe it with ``blocking=False, streams=True``. It adds batches, eager connection and background errors."""

    waits_for_members = False
    """Set it if each member of a batch has a work of its own, which holds its tensors until it is waited for."""

    keeps_own_stream = False
    """Set it if the backend's stream is special, as one of high priority is. Otherwise an asynchronous collective is
    already on a side stream, and the backend gets ``asyncOp=False``, which spares it a second one."""

    def __init__(self, context: GroupContext, backend: Any) -> None:
        super().__init__(context, backend)
        self._batching = False
        self._barrier_cells: dict[int, torch.Tensor] = {}
        if context.device.index is not None and hasattr(backend, "bound_device_id"):
            backend.bound_device_id = context.device
            if not getattr(backend, "_is_initialized", bool)():  # One that was split off may have connected already.
                backend.eager_connect_single_device(context.device)

    @classmethod
    def options_for(cls, context: GroupContext, kind: Any) -> Any:
        """Return the user's ``pg_options``, or new ones of the class ``kind``, filled in for this group."""
        if context.options is not None and not isinstance(context.options, kind):
            raise TypeError(f"this backend takes {kind.__qualname__} as pg_options, not {context.options!r}")
        options = kind() if context.options is None else context.options
        if hasattr(options, "__copy__"):  # Subgroups are given the same object.
            options = copy.copy(options)
        options._timeout = cls.operation_timeout
        options.global_ranks_in_group, options.group_name = list(context.global_ranks), context.name
        return options

    def _options(self, kind: Any, async_op: bool, op: ReduceOp | None = None, root: int | None = None) -> Any:
        # The members of a batch have to share a stream, and its sends and receives always take the backend's own.
        on_own_stream = self._batching or (async_op and self.keeps_own_stream)
        return self._make_options(kind, self.operation_timeout, on_own_stream, op, root)

    def _handle(self, work: Any) -> Handle:
        return FINISHED if work is None or (self._batching and not self.waits_for_members) else work

    @hookimpl
    def barrier(self, async_op: bool) -> Handle:
        # The wait of a native barrier blocks the host. c10dplug does that itself, when the user waits.
        device = self.context.device
        index = current_device(device.type).index if device.index is None else device.index
        if index not in self._barrier_cells:
            self._barrier_cells[index] = torch.zeros(1, device=torch.device(device.type, index))
        return self.all_reduce(self._barrier_cells[index], ReduceOp.SUM, async_op)

    @hookimpl
    def supports_coalescing(self) -> bool:
        return bool(self.backend.supports_coalescing)

    @hookimpl
    def start_coalescing(self) -> None:
        self.backend._start_coalescing()
        self._batching = True

    @hookimpl
    def end_coalescing(self) -> Handle:
        self._batching = False
        return self._handle(self.backend._end_coalescing())

    @hookimpl
    def get_error(self) -> str | None:
        try:
            state = self.backend.get_error().name
        except (AttributeError, RuntimeError):  # Not every backend keeps an error state.
            return None
        return None if state == "SUCCESS" else f"the native backend reports {state}"
