"""A communicator of a C library with NCCL's API."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from ctypes import byref, c_void_p
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from c10dplug.hookspec import GroupContext, ReduceOp, hookimpl
from c10dplug.kits.library_description import LibraryDescription
from c10dplug.kits.library_memory import LibraryAllocator, on_device

_NO_COLOR = -1


class LibraryCommunicator:
    """The hooks that a ``LibraryPlugin`` gives its groups, less those whose functions the library lacks.

    Subclass it to mend a hook or to add one, and use ``call`` and ``transfer`` to reach the library.
    """

    plugin: ClassVar[LibraryDescription]
    """The ``LibraryPlugin`` that this communicator belongs to."""

    def __init__(self, context: GroupContext, handle: c_void_p | None = None) -> None:
        self.context, self.device = context, context.device
        self._binding, self._dtypes, self._ops = self.plugin._load(), self.plugin.dtypes, self.plugin.reduce_ops
        module: Any = torch.get_device_module(context.device.type)
        if self.device.index is None and self.device.type != "cpu":
            self.device = torch.device(self.device.type, module.current_device())
        self._allocator = LibraryAllocator(self._binding, self.device, self.plugin.streams)
        self._ending = threading.Lock()  # Aborting frees the handle, which the watchdog may be asking for errors.
        self._barrier_cell: torch.Tensor | None = None
        self.handle: c_void_p | None = handle or self._in_time("CommInitRank", self.connect, context.timeout)

    def call(self, name: str, *args: Any) -> None:
        """Call a function, named without the prefix, and raise unless it returns 0.

        For a function that the kit does not know, pass ctypes values for everything that is no C ``int``.
        """
        self._binding.call(name, *args)

    def transfer(self, name: str, *args: Any) -> None:
        """As ``call``, and append the communicator and the current stream."""
        handle = self.handle
        if handle is None:
            raise dist.DistBackendError("the communicator was aborted")
        if self.device.index is None:
            return self.call(name, *args, handle, None)
        with on_device(self.device):
            self.call(name, *args, handle, c_void_p(self.stream()) if self.plugin.streams else None)

    def stream(self) -> int:
        """Return the current stream as the library takes it. Override it if that is not ``Stream.<device>_stream``."""
        current = torch.get_device_module(self.device.type).current_stream(self.device)
        return getattr(current, f"{self.device.type}_stream")

    def connect(self) -> c_void_p:
        """Return a new handle. Override it for a library that is initialised in another way."""
        context, unique_id, handle = self.context, self._binding.unique_id(), c_void_p()
        if context.rank == 0:
            try:
                self.call("GetUniqueId", byref(unique_id))
            except dist.DistBackendError as error:
                context.store.set("unique id", f"-{error}")
                raise
            context.store.set("unique id", b"+" + bytes(unique_id))
        else:
            context.store.wait(["unique id"], context.timeout)
            message = context.store.get("unique id")
            if message[:1] != b"+":
                raise dist.DistBackendError(f"on rank 0, {message[1:].decode(errors='replace')}")
            if len(message) - 1 != ctypes.sizeof(unique_id):
                raise dist.DistBackendError(
                    f"rank 0 sent a unique id of {len(message) - 1} bytes, and this rank's library takes "
                    f"{ctypes.sizeof(unique_id)}: do all ranks have the same version?"
                )
            unique_id = self._binding.unique_id.from_buffer_copy(message, 1)
        self.call("CommInitRank", byref(handle), context.size, unique_id, context.rank)
        return handle

    def _in_time(self, function: str, connect: Callable[[], c_void_p], timeout: timedelta) -> c_void_p:
        """The libraries wait for ever for a rank that has died, so a thread that can be left behind makes the call."""
        connected: Future[c_void_p] = Future()

        def run() -> None:
            try:
                with on_device(self.device):
                    connected.set_result(connect())
            except BaseException as error:
                connected.set_exception(error)

        threading.Thread(target=run, name="c10dplug-connect", daemon=True).start()
        try:
            return connected.result(min(timeout.total_seconds(), threading.TIMEOUT_MAX))
        except FutureTimeout:
            raise dist.DistBackendError(f"{self._binding.symbol(function)} timed out after {timeout}") from None

    def _sized(self, tensor: torch.Tensor) -> tuple[int, int]:
        return tensor.numel(), self._dtypes[tensor.dtype]

    @hookimpl
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp) -> None:
        self.transfer("AllReduce", tensor.data_ptr(), tensor.data_ptr(), *self._sized(tensor), self._ops[op])

    @hookimpl
    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        self.transfer("Broadcast", tensor.data_ptr(), tensor.data_ptr(), *self._sized(tensor), root)

    @hookimpl
    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int) -> None:
        self.transfer("Reduce", tensor.data_ptr(), tensor.data_ptr(), *self._sized(tensor), self._ops[op], root)

    @hookimpl
    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        self.transfer("AllGather", input.data_ptr(), output.data_ptr(), *self._sized(input))

    @hookimpl
    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp) -> None:
        self.transfer("ReduceScatter", input.data_ptr(), output.data_ptr(), *self._sized(output), self._ops[op])

    @hookimpl
    def gather(self, output: torch.Tensor | None, input: torch.Tensor, root: int) -> None:
        self.transfer("Gather", input.data_ptr(), _address(output), *self._sized(input), root)

    @hookimpl
    def scatter(self, output: torch.Tensor, input: torch.Tensor | None, root: int) -> None:
        self.transfer("Scatter", _address(input), output.data_ptr(), *self._sized(output), root)

    @hookimpl
    def barrier(self) -> None:
        if self._barrier_cell is None:  # Kept, because in a batch the library uses it after this hook has returned.
            self._barrier_cell = torch.zeros(1, dtype=torch.uint8, device=self.device)
        self.all_reduce(self._barrier_cell, ReduceOp.SUM)

    @hookimpl
    def send(self, tensor: torch.Tensor, peer: int) -> None:
        self.transfer("Send", tensor.data_ptr(), *self._sized(tensor), peer)

    @hookimpl
    def recv(self, tensor: torch.Tensor, peer: int) -> None:
        self.transfer("Recv", tensor.data_ptr(), *self._sized(tensor), peer)

    @hookimpl
    def supports_coalescing(self) -> bool:
        return True

    @hookimpl
    def start_coalescing(self) -> None:
        self.call("GroupStart")

    @hookimpl
    def end_coalescing(self) -> None:
        with on_device(self.device):
            self.call("GroupEnd")

    @hookimpl
    def mem_allocator(self) -> LibraryAllocator:
        return self._allocator

    @hookimpl
    def allocate_tensor(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if device.index not in (None, self.device.index) and device.type != "cpu":
            raise ValueError(f"the group is on {self.device}, so it cannot allocate on {device}")
        return self._allocator.allocate(numel, dtype)

    @hookimpl
    def split(self, ranks: Sequence[int], context: GroupContext | None) -> LibraryCommunicator | None:
        color, key = (_NO_COLOR, 0) if context is None else (min(ranks), context.rank)

        def connect() -> c_void_p:
            handle = c_void_p()
            self.call("CommSplit", self.handle, color, key, byref(handle), None)
            return handle

        handle = self._in_time("CommSplit", connect, (context or self.context).timeout)
        with on_device(self.device):
            return None if context is None else type(self)(context, handle)

    @hookimpl
    def get_error(self) -> str | None:
        if not self._ending.acquire(blocking=False):
            return None
        try:
            status = ctypes.c_int()
            if self.handle is not None:
                self.call("CommGetAsyncError", self.handle, byref(status))
        finally:
            self._ending.release()
        return None if status.value in (0, self.plugin.in_progress) else self._binding.explain(status.value)

    @hookimpl
    def abort(self) -> None:
        self._end("CommAbort")

    @hookimpl
    def shutdown(self) -> None:
        self._end("CommDestroy")

    def _end(self, function: str) -> None:
        with self._ending, on_device(self.device):
            handle, self.handle = self.handle, None
            if handle is not None:
                self.call(function, handle)


def _address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
