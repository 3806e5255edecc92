"""A communicator of a C library with NCCL's API."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist

from c10dplug.devices import accelerator_of, current_device, on_device
from c10dplug.hookspec import GroupContext, ReduceOp, hookimpl
from c10dplug.kits.binding import Binding
from c10dplug.kits.library_handle import ABORT, BATCH, DESTROY, GuardedHandle
from c10dplug.kits.library_placement import (
    connected_devices,
    native_stream,
    ranks_trust_current_devices,
)

if TYPE_CHECKING:
    from c10dplug.kits.library_memory import LibraryAllocator

_NO_COLOR = -1
STEPS = "transfer", "stream", "call"
_Blocks = Iterable[tuple[int, tuple[int, int]]]  # Each with its peer: the first element, and the count.

# Those that wait for a first tensor to tell them their device, oldest first.
_unconnected: weakref.WeakKeyDictionary[LibraryCommunicator, bool] = weakref.WeakKeyDictionary()


class LibraryCommunicator:
    """The hooks that a ``LibraryPlugin`` gives its groups, less those whose functions the library lacks.

    Subclass it to mend a hook or to add one, and use ``call`` and ``transfer`` to reach the library. The
    handle is not freed while either is running.
    """

    plugin: ClassVar[Any]
    """The ``LibraryPlugin`` that this communicator belongs to."""

    def __init__(self, context: GroupContext, handle: c_void_p | None = None) -> None:
        self.context, self.device = context, context.device
        self._binding: Binding = self.plugin._binding
        self._dtypes, self._ops, self._streams = self.plugin.dtypes, self.plugin.reduce_ops, self.plugin.streams
        self._exported = {name for name in ("AllToAllv", "Gather", "Scatter") if self._binding.has(name)}
        ends_calls = self.plugin.abort_ends_calls
        self._guard = GuardedHandle(True if ends_calls is None and not self._streams else ends_calls, _freeing(self))
        self._open_batches = 0
        self._accelerator: Any = None  # With streams, once it is connected.
        self._direct_device: torch.device | None = None  # Set if `_move` may call the library itself.
        self._allocators: dict[torch.device, LibraryAllocator] = {}
        self._pools: dict[torch.device, Any] = {}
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
        return self._guard.value

    @handle.setter
    def handle(self, handle: c_void_p | None) -> None:
        self._guard.value = handle

    def call(self, name: str, *args: Any) -> None:
        """Call a function, named without the prefix, and raise unless it returns 0.

        For a function that the kit does not know, pass ctypes values for everything that is no C ``int``.
        """
        if name in (ABORT, DESTROY):
            return self._binding.call(name, *args)
        guard = self._guard
        with guard:
            # The library keeps the handles of a batch's members until GroupEnd, so an open batch is a use.
            if name == "GroupEnd" and self._open_batches:
                self._open_batches -= 1
                guard.leave(BATCH)
            elif guard.ended is not None and any(each is guard.ended for each in args):  # Read just before its end.
                raise dist.DistBackendError("the communicator was aborted")
            if status := self._binding.function(name)(*args):
                raise self._binding.error(name, status)
            if name == "GroupStart":
                self._open_batches += 1
                guard.enter(BATCH)

    def transfer(self, name: str, *args: Any) -> None:
        """As ``call``, and append the communicator and the current stream."""
        if (handle := self._guard.value) is None:
            raise dist.DistBackendError("the communicator was aborted")
        with self._accelerator.selected() if self._accelerator else on_device(self.device):
            self.call(name, *args, handle, self._accelerator and c_void_p(self.stream()))

    def stream(self) -> int:
        """Return the current stream as the library takes it. Override it if that is not ``Stream.native_handle``."""
        return native_stream(self.device)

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
        if self._streams and device.index is not None:
            self._accelerator = accelerator_of(device)
        with self._guard, on_device(device):
            self.handle = handle or self.connect()
        connected_devices.add(device)
        overrides = any(getattr(type(self), name) is not getattr(LibraryCommunicator, name) for name in STEPS)
        if self._accelerator and not overrides:
            with on_device(device), contextlib.suppress(AttributeError, RuntimeError):
                self._accelerator.current_stream().native_handle  # noqa: B018
                self._direct_device = device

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

    def _move(self, tensor: torch.Tensor, name: str, args: tuple[Any, ...]) -> None:
        """`transfer`, for the hooks that programs call most. Unless a step is overridden, it makes them all at once."""
        accelerator = self._accelerator
        if tensor.device == self._direct_device and accelerator.current_index() == accelerator.index:
            status = self._guard.pass_to(self._binding.function(name), args, accelerator.current_stream().native_handle)
            if status == 0:
                return
            if status is not None:
                raise self._binding.error(name, status)
        self._serve_device(tensor.device)
        self.transfer(name, *args)

    @hookimpl
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp) -> None:
        at = tensor.data_ptr()
        self._move(tensor, "AllReduce", (at, at, tensor.numel(), self._dtypes[tensor.dtype], self._ops[op]))

    @hookimpl
    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        at = tensor.data_ptr()
        self._move(tensor, "Broadcast", (at, at, tensor.numel(), self._dtypes[tensor.dtype], root))

    @hookimpl
    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int) -> None:
        at = tensor.data_ptr()
        self._move(tensor, "Reduce", (at, at, tensor.numel(), self._dtypes[tensor.dtype], self._ops[op], root))

    @hookimpl
    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        self._move(input, "AllGather", (input.data_ptr(), output.data_ptr(), input.numel(), self._dtypes[input.dtype]))

    @hookimpl
    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp) -> None:
        dtype = self._dtypes[input.dtype]
        self._move(input, "ReduceScatter", (input.data_ptr(), output.data_ptr(), output.numel(), dtype, self._ops[op]))

    @hookimpl
    def all_to_all(
        self, output: torch.Tensor, input: torch.Tensor, output_splits: Sequence[int], input_splits: Sequence[int]
    ) -> None:
        """No rank knows whether the others' blocks are equal, so a function for equal blocks is of no use."""
        sent, received = _blocks(input_splits), _blocks(output_splits)
        if "AllToAllv" not in self._exported:
            return self._exchange(output, input, enumerate(received), enumerate(sent))
        sizes = c_size_t * self.context.size
        sending = input.data_ptr(), sizes(*input_splits), sizes(*(start for start, _ in sent))
        receiving = output.data_ptr(), sizes(*output_splits), sizes(*(start for start, _ in received))
        self.transfer("AllToAllv", *sending, *receiving, self._dtypes[input.dtype])

    @hookimpl
    def gather(self, output: torch.Tensor | None, input: torch.Tensor, root: int) -> None:
        count = input.numel()
        if "Gather" in self._exported:
            self.transfer("Gather", input.data_ptr(), _address(output), count, self._dtypes[input.dtype], root)
        elif output is None:
            self.transfer("Send", input.data_ptr(), count, self._dtypes[input.dtype], root)
        else:
            self._exchange(output, input, enumerate(_blocks([count] * self.context.size)), [(root, (0, count))])

    @hookimpl
    def scatter(self, output: torch.Tensor, input: torch.Tensor | None, root: int) -> None:
        count = output.numel()
        if "Scatter" in self._exported:
            self.transfer("Scatter", _address(input), output.data_ptr(), count, self._dtypes[output.dtype], root)
        elif input is None:
            self.transfer("Recv", output.data_ptr(), count, self._dtypes[output.dtype], root)
        else:
            self._exchange(output, input, [(root, (0, count))], enumerate(_blocks([count] * self.context.size)))

    def _exchange(self, output: torch.Tensor, input: torch.Tensor, received: _Blocks, sent: _Blocks) -> None:
        """One batch of messages, as in torch's own NCCL backend. The library gets none that is empty or for itself."""
        dtype, width, own = self._dtypes[input.dtype], input.element_size(), {}
        self.call("GroupStart")
        for name, tensor, blocks in ("Send", input, sent), ("Recv", output, received):
            for peer, (start, count) in blocks:
                if peer == self.context.rank:
                    own[name] = tensor[start : start + count]
                elif count:
                    self.transfer(name, tensor.data_ptr() + start * width, count, dtype, peer)
        own["Recv"].copy_(own["Send"])
        with on_device(self.device):
            self.call("GroupEnd")

    @hookimpl
    def barrier(self) -> None:
        if self._barrier_cell is None:  # Kept, because in a batch the library uses it after this hook has returned.
            self._barrier_cell = torch.zeros(1, dtype=torch.uint8, device=self.device)
        self.all_reduce(self._barrier_cell, ReduceOp.SUM)
        self._order_callers_stream()

    def _order_callers_stream(self) -> None:
        """A barrier has no tensor, so the stream that it has to finish on may be another device's."""
        if (ours := self._accelerator) is not None and ours.current_index() != ours.index:
            accelerator_of(current_device(self.device.type)).current_stream().wait_stream(ours.current_stream())

    @hookimpl
    def send(self, tensor: torch.Tensor, peer: int) -> None:
        self._move(tensor, "Send", (tensor.data_ptr(), tensor.numel(), self._dtypes[tensor.dtype], peer))

    @hookimpl
    def recv(self, tensor: torch.Tensor, peer: int) -> None:
        self._move(tensor, "Recv", (tensor.data_ptr(), tensor.numel(), self._dtypes[tensor.dtype], peer))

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
    def mem_allocator(self) -> object:
        if self.plugin.pool_allocator is not None:
            return _pool_allocator_of(self.plugin)
        return self._allocator_on(self._likely_device())

    @hookimpl
    def allocate_tensor(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if device.index is None or device.type == "cpu":
            device = self._likely_device()
        elif device != self.device and not self._lacks_device():
            raise ValueError(f"the group is on {self.device}, so it cannot allocate on {device}")
        if self.plugin.pool_allocator is None:
            return self._allocator_on(device).allocate(numel, dtype)
        module = torch.get_device_module(device.type)
        with on_device(device):
            if device not in self._pools:
                self._pools[device] = module.MemPool(_pool_allocator_of(self.plugin))
            with module.use_mem_pool(self._pools[device]):
                return torch.empty(numel, dtype=dtype, device=device)

    def _allocator_on(self, device: torch.device) -> LibraryAllocator:
        from c10dplug.kits.library_memory import LibraryAllocator  # Describing a plugin does not load the runtime.

        if device not in self._allocators:
            self._allocators[device] = LibraryAllocator(self._binding, device, self._streams)
        return self._allocators[device]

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
        with self._guard.queried():
            if self.handle is not None:
                self.call("CommGetAsyncError", self.handle, byref(status))
        return None if status.value in (0, self.plugin.in_progress) else self._binding.explain(status.value)

    @hookimpl
    def abort(self) -> None:
        self._end(ABORT)

    @hookimpl
    def shutdown(self) -> None:
        self._end(DESTROY)
        self._pools.clear()
        for allocator in self._allocators.values():
            allocator.empty_cache()

    def _end(self, function: str) -> None:
        _unconnected.pop(self, False)
        self._guard.end(function)


def _freeing(communicator: LibraryCommunicator) -> Callable[[str, c_void_p], None]:
    self = weakref.proxy(communicator)  # Or it would live until the next garbage collection.

    def free(function: str, handle: c_void_p) -> None:
        with on_device(self.device):
            self.call(function, handle)

    return free


@functools.cache
def _pool_allocator_of(plugin: Any) -> object:
    """Kept for good, since a pool's memory outlives its group."""
    return plugin.pool_allocator()


def _blocks(counts: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(itertools.accumulate(counts, initial=0), counts, strict=False))


def _address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
