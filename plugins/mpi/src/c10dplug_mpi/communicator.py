"""Each data hook starts one non-blocking call of MPI. all_to_all is derived, as MPICH's is very slow when polled."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, float32, float64, int8, int32, int64, uint8

from c10dplug import GroupContext, ReduceOp, hookimpl
from c10dplug_mpi import world
from c10dplug_mpi.ending import Ledger

DTYPES = {float32: "f", float64: "d", int8: "b", uint8: "B", int32: "i", int64: "q"}
OPS: dict[ReduceOp, str] = {op: op.name.replace("PRODUCT", "PROD") for op in ReduceOp if op.name != "AVG"}
# Some ranks lose a NaN in MIN and MAX. Open MPI's 8-bit sums saturate, where torch's wrap round.
WRONG = {float32: ("MIN", "MAX"), float64: ("MIN", "MAX"), int8: ("SUM",), uint8: ("SUM",)}
MEETINGS = "Ibarrier", "Iallreduce", "Iallgather"
Counts = list[int] | tuple[int, ...]


@dataclass(slots=True)
class Transfer:
    name: str
    request: Any
    source: int = -1
    is_cancelled: bool = False

    def wait(self) -> int:
        return self.source


class MpiCommunicator:
    def __init__(self, context: GroupContext) -> None:
        self.context, self.rank = context, context.rank
        with ExitStack() as undo:
            undo.callback(world.note_end, context, has_failed=True)  # The peers may be waiting for this rank.
            world.doubts[id(self)] = world.patience(context)
            undo.callback(world.doubts.pop, id(self))
            self.mpi, self.comm = world.started(), world.communicator_for(context)
            self.ledger = Ledger(self.mpi, self.comm)
            undo.callback(self.shutdown)
            undo.callback(self.abort)  # The peers may have begun to use it.
            world.go_on_freeing()
            undo.pop_all()
        del world.doubts[id(self)]
        self.meetings = MEETINGS if context.size == self.mpi.COMM_WORLD.size else ()

    def _start(self, name: str, *arguments: Any) -> Transfer:
        try:
            with world.lock:
                world.check_running()
                return Transfer(name, getattr(self.comm, name)(*map(self._translate, arguments)))
        except BaseException:
            self.ledger.is_spoilt = True
            raise

    def _translate(self, argument: Any) -> Any:
        tensor, *counts = argument if isinstance(argument, tuple) else (argument,)
        if not isinstance(tensor, Tensor):
            return argument
        return [self.mpi.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes), *counts, DTYPES[tensor.dtype]]

    def _collective(self, name: str, count: Any, like: Tensor, *buffers: Any, op: Any = None, root: Any = None) -> Any:
        if op and op.name in WRONG.get(like.dtype, ()):
            return NotImplemented
        self.ledger.note(name, count, DTYPES[like.dtype], op and OPS[op], root)
        rest = [each for each in (op and getattr(self.mpi, OPS[op]), root) if each is not None]
        return self._start(name, *buffers, *rest)

    @hookimpl
    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> Any:
        return self._collective("Iallreduce", tensor.numel(), tensor, self.mpi.IN_PLACE, tensor, op=op)

    @hookimpl
    def reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> Any:
        buffers = (self.mpi.IN_PLACE, tensor) if self.rank == root else (tensor, None)
        return self._collective("Ireduce", tensor.numel(), tensor, *buffers, op=op, root=root)

    @hookimpl
    def reduce_scatter(self, output: Tensor, input: Tensor, op: ReduceOp) -> Any:
        return self._collective("Ireduce_scatter_block", output.numel(), input, input, output, op=op)

    @hookimpl
    def reduce_scatter_uneven(self, output: Tensor, input: Tensor, counts: Counts, op: ReduceOp) -> Any:
        return self._collective("Ireduce_scatter", list(counts), input, input, output, list(counts), op=op)

    @hookimpl
    def broadcast(self, tensor: Tensor, root: int) -> Any:
        return self._collective("Ibcast", tensor.numel(), tensor, tensor, root=root)

    @hookimpl
    def all_gather(self, output: Tensor, input: Tensor) -> Any:
        is_inside = input.data_ptr() == output.data_ptr() + self.rank * input.nbytes
        return self._collective("Iallgather", input.numel(), input, self.mpi.IN_PLACE if is_inside else input, output)

    @hookimpl
    def all_gather_uneven(self, tensor: Tensor, counts: Counts) -> Any:
        return self._collective("Iallgatherv", list(counts), tensor, self.mpi.IN_PLACE, (tensor, list(counts)))

    @hookimpl
    def gather(self, output: Tensor | None, input: Tensor, root: int) -> Any:
        return self._collective("Igather", input.numel(), input, input, output, root=root)

    @hookimpl
    def scatter(self, output: Tensor, input: Tensor | None, root: int) -> Any:
        return self._collective("Iscatter", output.numel(), output, input, output, root=root)

    @hookimpl
    def barrier(self) -> Transfer:
        self.ledger.note("Ibarrier", 0, "B", None, None)
        return self._start("Ibarrier")

    @hookimpl
    def send(self, tensor: Tensor, peer: int, tag: int) -> Transfer:
        self.ledger.note_send(peer)
        return self._start("Isend", tensor, peer, tag)

    @hookimpl
    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> Transfer:
        return self._start("Irecv", tensor, self.mpi.ANY_SOURCE if peer is None else peer, tag)

    @hookimpl
    def poll(self, handle: Transfer) -> bool:
        with world.lock:
            if world.is_finalizing and not self.mpi.Is_finalized():  # Until then MPI may use the buffers.
                return False
            world.check_running()
            if handle.name == "Irecv":
                return self.ledger.has_received(handle)
            if (has_ended := handle.request.Test()) and handle.name in self.meetings and not self.ledger.has_ended:
                world.doubts.pop("a failure", None)  # No rank of the job is hung.
            return has_ended

    @hookimpl
    def abort(self) -> None:
        world.note_end(self.context, has_failed=True)
        self.ledger.end(has_failed=True)  # MPI cannot take a collective back, so c10dplug keeps its buffers.

    @hookimpl
    def shutdown(self) -> None:
        world.note_end(self.context, has_failed=False)
        self.ledger.is_idle = True
        self.ledger.end(has_failed=False)
