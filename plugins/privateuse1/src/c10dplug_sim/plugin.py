"""The backend ``simccl``: all that c10dplug needs to know of the device and of its collective library."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from c10dplug import Allocator, BackendInfo, GroupContext, Handle, ReduceOp, hookimpl
from c10dplug_sim import device, library
from c10dplug_sim.device import memory, sharing


@hookimpl
def describe_backend() -> BackendInfo:
    return BackendInfo(
        spec_version=2,
        device="sim",
        communicator=Communicator,
        blocking=False,  # The library works on threads of its own, and its calls return a request to wait for.
        concurrent_p2p=True,
        interruptible=True,
        rank_imports=("c10dplug_sim.register",),
        symmetric_memory=SymmetricMemory() if sharing.IS_AVAILABLE else None,
    )


@hookimpl
def unavailable_reason() -> str | None:
    return device.unavailable_reason()


class SymmetricMemory:
    @hookimpl
    def allocate_symmetric(self, nbytes: int) -> tuple[torch.Tensor, bytes]:
        tensor, handle = sharing.export(nbytes)
        return tensor, handle.encode()

    @hookimpl
    def map_symmetric(self, token: bytes, nbytes: int) -> torch.Tensor:
        return sharing.open_handle(token.decode(), nbytes)


class Communicator:
    """Has the hooks that the library has calls for. c10dplug derives the other operations, dtypes and ops."""

    def __init__(self, context: GroupContext) -> None:
        self._comm = library.Comm(context.store, context.rank, context.size, context.timeout.total_seconds())
        self._pool = memory.Pool()
        self._pins: dict[object, memory.Pin] = {}

    @hookimpl
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp) -> Handle:
        return self._comm.all_reduce(tensor, op.value)

    @hookimpl
    def broadcast(self, tensor: torch.Tensor, root: int) -> Handle:
        return self._comm.broadcast(tensor, root)

    @hookimpl
    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> Handle:
        return self._comm.all_gather(output, input)

    @hookimpl
    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp) -> Handle:
        return self._comm.reduce_scatter(output, input, op.value)

    @hookimpl
    def send(self, tensor: torch.Tensor, peer: int) -> Handle:
        return self._comm.send(tensor, peer)

    @hookimpl
    def recv(self, tensor: torch.Tensor, peer: int) -> Handle:
        return self._comm.recv(tensor, peer)

    @hookimpl
    def supports_coalescing(self) -> bool:
        return True

    @hookimpl
    def start_coalescing(self) -> None:
        self._comm.group_start()

    @hookimpl
    def end_coalescing(self) -> Handle:
        return self._comm.group_end()

    @hookimpl
    def mem_allocator(self) -> Allocator:
        return self._pool

    @hookimpl
    def register_work(self, work: object, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        # c10dplug keeps the tensors alive. Pinning also keeps their memory from being resized under the library.
        self._pins[work] = memory.Pin([*inputs, *outputs])

    @hookimpl
    def release_work(self, work: object) -> None:
        self._pins.pop(work).release()

    @hookimpl
    def abort(self) -> None:
        self._comm.abort()

    @hookimpl
    def shutdown(self) -> None:
        self._comm.destroy()
