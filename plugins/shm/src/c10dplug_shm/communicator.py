"""The hooks over the native core. Each is one call, which queues the operation and does what it can at once."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import torch

from c10dplug import FINISHED, Allocator, GroupContext, Handle, ReduceOp, hookimpl
from c10dplug_shm import calls, library
from c10dplug_shm.calls import DONE, DTYPES, FAILED, FINISH, HOLD, NOT_LENT, OPS, STAGED_BYTES, START
from c10dplug_shm.core import Core, Transfer

_pack = calls.REQUEST.pack


class ShmCommunicator:
    def __init__(self, context: GroupContext) -> None:
        self._core = Core(context)
        self._group = self._core.group
        self._waiting, self._quick = library.load()
        self._mode = START  # Of an asynchronous call. In a batch it is HOLD.
        self._last_held = DONE  # Collectives end in order, so this ticket stands for its batch.

    @hookimpl
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp, async_op: bool, signature: bytes) -> Handle | None:
        data, lent = tensor.data_ptr(), self._lend(tensor)
        request = _pack(tensor.numel(), 0, calls.ALL_REDUCE, DTYPES[tensor.dtype], OPS[op], signature, data, data, lent)
        return self._collective(request, async_op)

    @hookimpl
    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int, async_op: bool, signature: bytes) -> Handle | None:
        data = tensor.data_ptr()
        request = _pack(
            tensor.numel(), root, calls.REDUCE, DTYPES[tensor.dtype], OPS[op], signature, data, data, NOT_LENT
        )
        return self._collective(request, async_op)

    @hookimpl
    def reduce_scatter(
        self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp, async_op: bool, signature: bytes
    ) -> Handle | None:
        target, source, lent = output.data_ptr(), input.data_ptr(), self._lend(input)
        request = _pack(
            output.numel(), 0, calls.REDUCE_SCATTER, DTYPES[input.dtype], OPS[op], signature, target, source, lent
        )
        return self._collective(request, async_op)

    @hookimpl
    def broadcast(self, tensor: torch.Tensor, root: int, async_op: bool, signature: bytes) -> Handle | None:
        data, lent = tensor.data_ptr(), self._lend(tensor)
        request = _pack(tensor.numel(), root, calls.BROADCAST, DTYPES[tensor.dtype], 0, signature, data, data, lent)
        return self._collective(request, async_op)

    @hookimpl
    def all_gather(self, output: torch.Tensor, input: torch.Tensor, async_op: bool, signature: bytes) -> Handle | None:
        target, source, lent = output.data_ptr(), input.data_ptr(), self._lend(input)
        request = _pack(input.numel(), 0, calls.ALL_GATHER, DTYPES[input.dtype], 0, signature, target, source, lent)
        return self._collective(request, async_op)

    @hookimpl
    def gather(
        self, output: torch.Tensor | None, input: torch.Tensor, root: int, async_op: bool, signature: bytes
    ) -> Handle | None:
        target, source = 0 if output is None else output.data_ptr(), input.data_ptr()
        request = _pack(input.numel(), root, calls.GATHER, DTYPES[input.dtype], 0, signature, target, source, NOT_LENT)
        return self._collective(request, async_op)

    @hookimpl
    def scatter(
        self, output: torch.Tensor, input: torch.Tensor | None, root: int, async_op: bool, signature: bytes
    ) -> Handle | None:
        target, source = output.data_ptr(), 0 if input is None else input.data_ptr()
        request = _pack(
            output.numel(), root, calls.SCATTER, DTYPES[output.dtype], 0, signature, target, source, NOT_LENT
        )
        return self._collective(request, async_op)

    @hookimpl
    def all_to_all(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        async_op: bool,
        signature: bytes,
    ) -> Handle | None:
        request = _pack(
            0, 0, calls.ALL_TO_ALL, DTYPES[input.dtype], 0, signature, output.data_ptr(), input.data_ptr(), NOT_LENT
        )
        width = input.itemsize
        lengths = array("Q", [count * width for count in (*input_splits, *output_splits)])
        return self._collective(request + lengths.tobytes(), async_op)

    @hookimpl
    def barrier(self, async_op: bool, signature: bytes) -> Handle | None:
        return self._collective(_pack(0, 0, calls.BARRIER, 0, 0, signature, 0, 0, NOT_LENT), async_op)

    def _lend(self, tensor: torch.Tensor) -> int:
        return NOT_LENT if tensor.nbytes <= STAGED_BYTES else self._core.arena.offset_of(tensor)

    def _collective(self, request: bytes, async_op: bool) -> Handle | None:
        if async_op or self._mode == HOLD:
            ticket = self._quick.plugshm_collective(self._group, request, self._mode)
        else:
            ticket = self._waiting.plugshm_collective(self._group, request, FINISH)
        if ticket == DONE:
            return FINISHED
        if ticket == FAILED:
            raise self._core.error()
        if self._mode != HOLD:
            return Transfer(self._core, self._waiting.plugshm_wait_collective, ticket)
        self._last_held = ticket
        return None

    @hookimpl
    def send(self, tensor: torch.Tensor, peer: int, tag: int, signature: bytes) -> Handle:
        data, nbytes = tensor.data_ptr(), tensor.nbytes
        return self._message(self._quick.plugshm_send(self._group, data, nbytes, peer, tag, signature, self._mode))

    @hookimpl
    def recv(self, tensor: torch.Tensor, peer: int | None, tag: int, signature: bytes) -> Handle:
        data, nbytes, peer = tensor.data_ptr(), tensor.nbytes, calls.ANY_RANK if peer is None else peer
        return self._message(self._quick.plugshm_recv(self._group, data, nbytes, peer, tag, signature, self._mode))

    def _message(self, ticket: int) -> Handle:
        if ticket == DONE:
            return FINISHED
        if ticket == FAILED:
            raise self._core.error()
        return Transfer(self._core, self._waiting.plugshm_wait_message, ticket)

    @hookimpl
    def poll(self, handle: Transfer, seconds: float) -> bool:
        return handle.poll(seconds)

    @hookimpl
    def supports_coalescing(self) -> bool:
        return True

    @hookimpl
    def start_coalescing(self) -> None:
        self._mode = HOLD

    @hookimpl
    def end_coalescing(self) -> Handle | None:
        ticket, self._last_held, self._mode = self._last_held, DONE, START
        self._quick.plugshm_flush(self._group)
        return FINISHED if ticket == DONE else Transfer(self._core, self._waiting.plugshm_wait_collective, ticket)

    @hookimpl
    def mem_allocator(self) -> Allocator:
        return self._core.arena

    @hookimpl
    def abort(self) -> None:
        self._core.abort()

    @hookimpl
    def shutdown(self) -> None:
        self._core.close()
