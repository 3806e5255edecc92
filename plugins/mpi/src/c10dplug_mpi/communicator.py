"""Each data hook starts one non-blocking call of MPI. all_to_all is derived, as MPICH's is very slow when polled."""

import zlib
from typing import Any, NamedTuple

from torch import Tensor, float32, float64, int8, int32, int64, uint8

from c10dplug import GroupContext, ReduceOp, hookimpl
from c10dplug_mpi import world

DTYPES = {float32: "f", float64: "d", int8: "b", uint8: "B", int32: "i", int64: "q"}
OPS: dict[ReduceOp, str] = {op: op.name.replace("PRODUCT", "PROD") for op in ReduceOp if op.name != "AVG"}
# Some ranks lose a NaN in MIN and MAX. Open MPI's 8-bit sums saturate, where torch's wrap round.
WRONG = {float32: ("MIN", "MAX"), float64: ("MIN", "MAX"), int8: ("SUM",), uint8: ("SUM",)}
Counts = list[int] | tuple[int, ...]


class Transfer(NamedTuple):
    request: Any
    status: Any

    def wait(self) -> int:
        return self.status.source


class MpiCommunicator:
    def __init__(self, context: GroupContext) -> None:
        world.unsettled.add(id(self))
        self.mpi, self.rank, self.has_failed = world.started(), context.rank, False
        context.store.set(str(context.rank), str((everyone := self.mpi.COMM_WORLD).rank))
        members = everyone.group.Incl([int(context.store.get(str(rank))) for rank in range(context.size)])
        self.comm = everyone.Create_group(members, zlib.crc32(context.name.encode()) % 2**15)

    def _start(self, call: Any, *arguments: Any) -> Transfer:
        return Transfer(call(*map(self._translate, arguments)), self.mpi.Status())

    def _translate(self, argument: Any) -> Any:
        tensor, *counts = argument if isinstance(argument, tuple) else (argument,)
        if not isinstance(tensor, Tensor):
            return argument
        return [self.mpi.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes), *counts, DTYPES[tensor.dtype]]

    def _reduce(self, call: Any, tensor: Tensor, op: ReduceOp, *arguments: Any, root: Counts = ()) -> Any:
        if op.name in WRONG.get(tensor.dtype, ()):
            return NotImplemented
        return self._start(call, *arguments, getattr(self.mpi, OPS[op]), *root)

    @hookimpl
    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> Any:
        return self._reduce(self.comm.Iallreduce, tensor, op, self.mpi.IN_PLACE, tensor)

    @hookimpl
    def reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> Any:
        buffers = (self.mpi.IN_PLACE, tensor) if self.rank == root else (tensor, None)
        return self._reduce(self.comm.Ireduce, tensor, op, *buffers, root=[root])

    @hookimpl
    def reduce_scatter(self, output: Tensor, input: Tensor, op: ReduceOp) -> Any:
        return self._reduce(self.comm.Ireduce_scatter_block, input, op, input, output)

    @hookimpl
    def reduce_scatter_uneven(self, output: Tensor, input: Tensor, counts: Counts, op: ReduceOp) -> Any:
        return self._reduce(self.comm.Ireduce_scatter, input, op, input, output, list(counts))

    @hookimpl
    def broadcast(self, tensor: Tensor, root: int) -> Transfer:
        return self._start(self.comm.Ibcast, tensor, root)

    @hookimpl
    def all_gather(self, output: Tensor, input: Tensor) -> Transfer:
        is_inside = input.data_ptr() == output.data_ptr() + self.rank * input.nbytes
        return self._start(self.comm.Iallgather, self.mpi.IN_PLACE if is_inside else input, output)

    @hookimpl
    def all_gather_uneven(self, tensor: Tensor, counts: Counts) -> Transfer:
        return self._start(self.comm.Iallgatherv, self.mpi.IN_PLACE, (tensor, list(counts)))

    @hookimpl
    def gather(self, output: Tensor | None, input: Tensor, root: int) -> Transfer:
        return self._start(self.comm.Igather, input, output, root)

    @hookimpl
    def scatter(self, output: Tensor, input: Tensor | None, root: int) -> Transfer:
        return self._start(self.comm.Iscatter, input, output, root)

    @hookimpl
    def barrier(self) -> Transfer:
        return self._start(self.comm.Ibarrier)

    @hookimpl
    def send(self, tensor: Tensor, peer: int, tag: int) -> Transfer:
        return self._start(self.comm.Isend, tensor, peer, tag)

    @hookimpl
    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> Transfer:
        return self._start(self.comm.Irecv, tensor, self.mpi.ANY_SOURCE if peer is None else peer, tag)

    @hookimpl
    def poll(self, handle: Transfer) -> bool:
        return handle.request.Test(handle.status)

    @hookimpl
    def abort(self) -> None:
        self.has_failed = True  # MPI cannot take a collective back, so c10dplug keeps its buffers.

    @hookimpl
    def shutdown(self) -> None:
        if not self.has_failed:
            self.comm.Free()
            world.unsettled.discard(id(self))
