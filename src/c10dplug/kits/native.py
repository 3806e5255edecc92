"""A communicator over an existing c10d backend, such as one written in C++."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from c10dplug.devices import likely_device, on_device
from c10dplug.hookspec import FINISHED, GroupContext, Handle, ReduceOp, hookimpl
from c10dplug.kits.registered import create_backend

_OPS = {op: dist.ReduceOp(getattr(dist.ReduceOp, op.name)) for op in ReduceOp}


class NativeCommunicator:
    """Implements every data hook with a native ``Backend``. Describe it with ``blocking=False``.

    Subclass it, and pass the backend to ``__init__``. Override a hook to mend it, or set it to ``None`` to get the
    derived one.
    """

    operation_timeout = timedelta(days=20)
    """What the native backend is told, so that only the framework's timeout, which can be changed, ever fires."""

    blocking = False
    """Set it, and describe the plugin with ``blocking=True``, if the backend's methods wait for their peers."""

    gathers_into_lists = False
    """Set it to have ``all_gather`` call ``allgather``, in a backend that lacks ``_allgather_base``."""

    def __init__(self, context: GroupContext, backend: Any) -> None:
        self.context = context
        self.backend = backend
        # C++ only reads its options, so they can be made once. A method in Python might change them.
        self._usual_options = _new_options if _has_python_methods(type(backend)) else functools.cache(_new_options)
        self._make_options: Callable[..., Any] = self._usual_options

    @staticmethod
    def device_for(context: GroupContext) -> torch.device:
        """Return the device for a backend that has to connect before it has seen a tensor. All ranks have to ask."""
        return likely_device(context) if context.device.index is None else context.device

    @classmethod
    def backend_for(cls, context: GroupContext, name: str) -> Any:
        """Construct the backend that is registered with torch under this name."""
        if context.device.type != "cpu":  # Its watchdog must not fire before the framework's timeout.
            with on_device(cls.device_for(context)):
                return create_backend(name, context, cls.operation_timeout)
        backend = create_backend(name, context, context.timeout)
        with contextlib.suppress(AttributeError, RuntimeError):  # Not every backend can change it.
            backend._set_default_timeout(cls.operation_timeout)
        return backend

    @hookimpl
    def configure(self, config: Mapping[str, Any] | None) -> None:
        self._make_options = self._usual_options if config is None else functools.partial(_configured_options, config)

    def _options(self, kind: Any, async_op: bool, op: ReduceOp | None = None, root: int | None = None) -> Any:
        return self._make_options(kind, self.operation_timeout, async_op, op, root)

    def _handle(self, work: Any) -> Any:
        if not self.blocking:
            return work or FINISHED  # A native backend returns no work for what it has put on the current stream.
        if work is not None:
            work.wait()
        return None

    @hookimpl
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp, async_op: bool) -> Handle:
        return self._handle(self.backend.allreduce([tensor], self._options(c10d.AllreduceOptions, async_op, op)))

    @hookimpl
    def broadcast(self, tensor: torch.Tensor, root: int, async_op: bool) -> Handle:
        options = self._options(c10d.BroadcastOptions, async_op, root=root)
        return self._handle(self.backend.broadcast([tensor], options))

    @hookimpl
    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int, async_op: bool) -> Handle:
        return self._handle(self.backend.reduce([tensor], self._options(c10d.ReduceOptions, async_op, op, root)))

    @hookimpl
    def all_gather(self, output: torch.Tensor, input: torch.Tensor, async_op: bool) -> Handle:
        options = self._options(c10d.AllgatherOptions, async_op)
        if self.gathers_into_lists:
            return self._handle(self.backend.allgather([list(output.chunk(self.context.size))], [input], options))
        return self._handle(self.backend._allgather_base(output, input, options))

    @hookimpl
    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp, async_op: bool) -> Handle:
        options = self._options(c10d.ReduceScatterOptions, async_op, op)
        return self._handle(self.backend._reduce_scatter_base(output, input, options))

    @hookimpl
    def all_to_all(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        async_op: bool,
    ) -> Handle:
        options = self._options(c10d.AllToAllOptions, async_op)
        return self._handle(self.backend.alltoall_base(output, input, output_splits, input_splits, options))

    @hookimpl
    def gather(self, output: torch.Tensor | None, input: torch.Tensor, root: int, async_op: bool) -> Handle:
        blocks = [] if output is None else [list(output.chunk(self.context.size))]
        options = self._options(c10d.GatherOptions, async_op, root=root)
        return self._handle(self.backend.gather(blocks, [input], options))

    @hookimpl
    def scatter(self, output: torch.Tensor, input: torch.Tensor | None, root: int, async_op: bool) -> Handle:
        blocks = [] if input is None else [list(input.chunk(self.context.size))]
        options = self._options(c10d.ScatterOptions, async_op, root=root)
        return self._handle(self.backend.scatter([output], blocks, options))

    @hookimpl
    def barrier(self, async_op: bool) -> Handle:
        options = self._options(c10d.BarrierOptions, async_op)
        options.device = self.context.device
        return self._handle(self.backend.barrier(options))

    @hookimpl
    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Handle:
        return self._handle(self.backend.send([tensor], peer, tag))

    @hookimpl
    def recv(self, tensor: torch.Tensor, peer: int | None, tag: int) -> Handle | int:
        if peer is None:
            handle = _FromAnySource(self.backend.recv_anysource([tensor], tag))
            return handle.wait() if self.blocking else handle
        return self._handle(self.backend.recv([tensor], peer, tag))

    @hookimpl
    def abort(self) -> None:
        self.backend.abort()

    @hookimpl
    def shutdown(self) -> None:
        self.backend.shutdown()
        self.backend = None


def _new_options(kind: Any, timeout: timedelta, async_op: bool, op: ReduceOp | None, root: int | None) -> Any:
    options = kind()
    options.timeout, options.asyncOp = timeout, async_op
    if op is not None:
        options.reduceOp = _OPS[op]
    if root is not None:
        options.rootRank = root
    return options


def _configured_options(config: Mapping[str, Any], kind: Any, *settings: Any) -> Any:
    options = _new_options(kind, *settings)
    if hasattr(kind, "config") and kind is not c10d.GatherOptions:  # NCCL refuses one for the gather into a list.
        options.config = config
    return options


def _has_python_methods(kind: type) -> bool:
    return any(inspect.isfunction(member) for base in kind.__mro__ for member in vars(base).values())


class _FromAnySource:
    def __init__(self, work: Any) -> None:
        self._work = work

    def wait(self) -> int:
        self._work.wait()
        return self._work._source_rank()
