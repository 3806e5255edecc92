"""A native backend that treats streams as ``ProcessGroupNCCL`` does, with Gloo moving the bytes, and its plugin."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from c10dplug import BackendInfo, GroupContext, ReduceOp, hookimpl
from c10dplug.kits import NativeStreamCommunicator
from c10dplug_faults.stream_model import device, streams

_OPERATIONS = "allreduce", "broadcast", "_allgather_base", "alltoall_base", "gather", "scatter", "send", "recv"


class Work:
    def __init__(self) -> None:
        self._event = streams.Event().record()

    def wait(self) -> None:
        streams.current_stream().wait_event(self._event)


class Backend:
    supports_coalescing = True

    def __init__(self, context: GroupContext) -> None:
        self._gloo: Any = dist.ProcessGroupGloo(context.store, context.rank, context.size, context.timeout)
        self._peers = [peer for peer in range(context.size) if peer != context.rank]
        self._stream = streams.Stream()
        self._batch: list[tuple[str, Any]] | None = None
        self._error = torch._C._distributed_c10d.ErrorType.SUCCESS

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _OPERATIONS:
            raise AttributeError(name)
        return functools.partial(self._issue, name)

    def _issue(self, name: str, *args: Any) -> Work | None:
        if self._batch is not None:
            self._batch.append((name, args))
            return None
        return self._enqueue([(name, args)], getattr(args[-1], "asyncOp", True))

    def _enqueue(self, calls: list[tuple[str, Any]], async_op: bool) -> Work | None:
        if not async_op:
            device.launch(self._run, calls)
            return None
        self.follow_current_stream()
        with streams.stream(self._stream):
            device.launch(self._run, calls)
            return Work()

    def follow_current_stream(self) -> None:
        self._stream.wait_stream(streams.current_stream())

    def _run(self, calls: list[tuple[str, Any]]) -> None:
        try:
            messages = []
            for name, args in calls:
                messages.append(getattr(self._gloo, name)(*args))
                if name not in ("send", "recv"):
                    messages.pop().wait()
            for work in messages:
                work.wait()
        except RuntimeError:  # A kernel cannot raise.
            self._error = type(self._error).COMM_ERROR

    def _start_coalescing(self) -> None:
        self._batch = []

    def _end_coalescing(self) -> Work | None:
        calls, self._batch = self._batch or [], None
        return self._enqueue(calls, True)

    def get_error(self) -> Any:
        return self._error

    def abort(self) -> None:
        for peer in self._peers:  # Gloo closes its connections when a receive times out.
            with contextlib.suppress(RuntimeError):
                self._gloo.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))

    def shutdown(self) -> None:
        self._gloo = None


class Communicator(NativeStreamCommunicator):
    reduce = reduce_scatter = None  # type: ignore[assignment]  # Gloo's are wrong, so these are derived.
    backend_class = Backend

    def __init__(self, context: GroupContext) -> None:
        super().__init__(context, self.backend_class(context))


class Plugin:
    def __init__(self, communicator: type) -> None:
        self._communicator = communicator

    @hookimpl
    def describe_backend(self) -> BackendInfo:
        return BackendInfo(
            spec_version=2,
            device="sim",
            communicator=self._communicator,
            blocking=False,
            reduce_ops=(ReduceOp.SUM, ReduceOp.PRODUCT),
            streams=True,
        )
