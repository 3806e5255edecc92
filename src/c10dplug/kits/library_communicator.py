"""A communicator of a C library with NCCL's API."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_void_p
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from c10dplug.devices import on_device
from c10dplug.hookspec import GroupContext, ReduceOp, hookimpl
from c10dplug.kits.library_description import LibraryDescription
from c10dplug.kits.library_handle import ABORT, DESTROY, GuardedHandle
from c10dplug.kits.library_memory import LibraryAllocator
from c10dplug.kits.library_placement import connected_devices, current_device, ranks_trust_current_devices

_NO_COLOR = -1

# Those that wait for a first tensor to tell them their device, oldest first.
_unconnected: weakref.WeakKeyDictionary[LibraryCommunicator, bool] = weakref.WeakKeyDictionary()


class LibraryCommunicator:
    """The hooks that a ``LibraryPlugin`` gives its groups, less those whose functions the library lacks.

    Subclass it to mend a hook or to add one, and use ``call`` and ``transfer`` to reach the library. The
    handle is not freed while either is running.
    """

    plugin: ClassVar[LibraryDescription]
    """The ``LibraryPlugin`` that this communicator belongs to."""

    def __init__(self, context: GroupContext, handle: c_void_p | None = None) -> None:
        self.context, self.device = context, context.device
        self._binding, self._dtypes, self._ops = self.plugin._load(), self.plugin.dtypes, self.plugin.reduce_ops
        ends_calls = self.plugin.abort_ends_calls
        self._guarded_handle = GuardedHandle(not self.plugin.streams if ends_calls is None else ends_calls)
        self._open_batches = 0
        self._allocators: dict[torch.device, LibraryAllocator] = {}
        self._barrier_cell: torch.Tensor | None = None
        # A constructor of the plugin's own may need the handle or the device.
        may_wait = self.plugin.connects_lazily and not handle and type(self).__init__ is LibraryCommunicator.__init__
        if may_wait and self._lacks_device() and not ranks_trust_current_devices(context):
            _unconnected[self] = True
        else:
            self._connect_on(self._likely_device(), handle)

    @property
    def handle(self) -> c_void_p | None:
        """The library's communicator. It is ``None`` before a lazy connection, and after the end."""
        return self._guarded_handle.value

    @handle.setter
    def handle(self, handle: c_void_p | None) -> None:
        self._guarded_handle.value = handle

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

    def _lacks_device(self) -> bool:
        return self.device.index is None and self.device.type != "cpu"

    def _likely_device(self) -> torch.device:
        return current_device(self.device.type) if self._lacks_device() else self.device

    def _connect_on(self, device: torch.device, handle: c_void_p | None = None) -> None:
        self.device = device
        with self._using_handle(), on_device(device):
            self.handle = handle or self.connect()
        connected_devices.add(device)

    def _serve_device(self, device: torch.device | None) -> None:
        """Precedes each data hook. ``device`` is that of its tensors, if it has any."""
        if self._lacks_device():
            self._connect_group(device or self._likely_device())
        if device is not None and device != self.device and self.device.index is not None and device.type != "cpu":
            raise ValueError(
                f"the group is connected for {self.device}, so it cannot take a tensor on {device}: "
                "pass device_id to init_process_group, or make that device current before creating the group"
            )

    def _connect_group(self, device: torch.device) -> None:
        """Also connect the group's communicator for derived operations, whose first call need not involve all ranks."""
        name, batches = self.context.name, range(self._open_batches)
        for _ in batches:  # Inside a batch, the library would only begin to connect at its end.
            self.call("GroupEnd")
        try:
            for other in [reference() for reference in _unconnected.keyrefs()]:
                if type(other) is type(self) and other.context.name == name and _unconnected.pop(other, False):
                    other._connect_on(device)
        finally:
            for _ in batches:
                self.call("GroupStart")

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
        self._order_callers_stream()

    def _order_callers_stream(self) -> None:
        """A barrier has no tensor, so the stream that it has to finish on may be another device's."""
        if self.plugin.streams and self.device.index is not None and current_device(self.device.type) != self.device:
            module = torch.get_device_module(self.device.type)
            module.current_stream().wait_stream(module.current_stream(self.device))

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
        self._order_callers_stream()

    @hookimpl
    def mem_allocator(self) -> LibraryAllocator:
        return self._allocator_on(self._likely_device())

    @hookimpl
    def allocate_tensor(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if device.index is None or device.type == "cpu":
            device = self._likely_device()
        elif device != self.device and not self._lacks_device():
            raise ValueError(f"the group is on {self.device}, so it cannot allocate on {device}")
        return self._allocator_on(device).allocate(numel, dtype)

    def _allocator_on(self, device: torch.device) -> LibraryAllocator:
        return self._allocators.setdefault(device, LibraryAllocator(self._binding, device, self.plugin.streams))

    @hookimpl
    def split(self, ranks: Sequence[int], context: GroupContext | None) -> LibraryCommunicator | None:
        if self._lacks_device():  # No rank has connected, so there is nothing to split.
            return None if context is None else type(self)(context)
        color, key = (_NO_COLOR, 0) if context is None else (min(ranks), context.rank)
        handle = c_void_p()
        with on_device(self.device):
            self.call("CommSplit", self.handle, color, key, byref(handle), None)
            return None if context is None else type(self)(context, handle)

    @hookimpl
    def get_error(self) -> str | None:
        status = ctypes.c_int()
        with self._using_handle(brief=True):
            if self.handle is not None:
                self.call("CommGetAsyncError", self.handle, byref(status))
        return None if status.value in (0, self.plugin.in_progress) else self._binding.explain(status.value)

    @hookimpl
    def abort(self) -> None:
        self._end(ABORT)

    @hookimpl
    def shutdown(self) -> None:
        self._end(DESTROY)

    def _end(self, function: str) -> None:
        _unconnected.pop(self, False)
        self._free_handle(self._guarded_handle.end(function))

    @contextlib.contextmanager
    def _using_handle(self, brief: bool = False) -> Iterator[None]:
        self._guarded_handle.enter(brief)
        try:
            yield
        finally:
            self._stop_using_handle(brief)

    def _stop_using_handle(self, brief: bool = False) -> None:
        self._free_handle(self._guarded_handle.leave(brief))

    def _free_handle(self, handle: c_void_p | None) -> None:
        if handle is not None and (function := self._guarded_handle.ending):
            with on_device(self.device):
                self.call(function, handle)


def _address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
