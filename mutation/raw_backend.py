"""The backend ``raw``: a ProcessGroup written by hand over Gloo's messages, with nothing of c10dplug."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mutation.switches import scoped, serving

_TAG = 2**31 - 1
_PIECE_BYTES = 1 << 20
_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.uint8, torch.int32, torch.int64
_OPS = dist.ReduceOp
_COMBINE = {_OPS.SUM: torch.add, _OPS.PRODUCT: torch.mul, _OPS.MIN: torch.minimum, _OPS.MAX: torch.maximum}
Tensors = Sequence[Tensor]
Transfers = Sequence[tuple[Tensor, int]]


class RawWork(dist.Work):
    def __init__(self, outputs: Tensors, job: Callable[[], object]) -> None:
        super().__init__()
        self._outputs, self._job, self._scopes = list(outputs), job, serving.scopes
        self._done, self._future = threading.Event(), torch.futures.Future[Any]()
        self._error: Exception | None = None

    def run(self) -> None:
        serving.scopes = self._scopes
        try:
            with torch.inference_mode():
                self._job()
        except Exception as error:
            self._error = error
        del self._job
        self._done.set()
        self._future.set_exception(self._error) if self._error else self._future.set_result(self._outputs)

    def wait(self, timeout: object = None) -> bool:
        serving.scopes = self._scopes
        self._done.wait()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._done.is_set()

    def get_future(self) -> Any:
        return self._future


class RawGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: Any) -> None:
        super().__init__(rank, size)
        self._me, self._size, self._name = rank, size, ""
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._gloo.barrier().wait()
        self._queue = queue.SimpleQueue[RawWork | None]()
        threading.Thread(target=self._serve, daemon=True).start()

    def getBackendName(self) -> str:
        return "raw"

    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> str:
        return self._name

    def shutdown(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        while work := self._queue.get():
            work.run()
            del work

    def _submit(self, outputs: Tensors, job: Callable[[], object]) -> RawWork:
        self._queue.put(work := RawWork(outputs, job))
        return work

    def _combiner(self, tensors: Tensors, opts: Any) -> Any:
        if opts.reduceOp.op not in _COMBINE or any(tensor.dtype not in _DTYPES for tensor in tensors):
            raise RuntimeError("raw has no such reduction")
        return _COMBINE[opts.reduceOp.op]

    def _post(self, call: Any, staged: Tensor, peer: int, tag: int) -> list[Any]:
        data = staged.view(-1).view(torch.uint8)
        pieces = (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
        return [call([piece], peer, tag) for piece in pieces]

    def _exchange(self, sends: Transfers, receives: Transfers) -> None:
        outgoing = [(_dense(tensor), peer) for tensor, peer in sends]
        incoming = [(torch.empty(tensor.shape, dtype=tensor.dtype), peer) for tensor, peer in receives]
        transfers = []
        for staged, peer in incoming:
            if peer != self._me:
                transfers += self._post(self._gloo.recv, staged, peer, _TAG)
            else:
                staged.view(-1).copy_(next(tensor for tensor, to in outgoing if to == peer).view(-1))
        for staged, peer in outgoing:
            if peer != self._me:
                transfers += self._post(self._gloo.send, staged, peer, _TAG)
        for transfer in transfers:
            transfer.wait()
        for (tensor, _), (staged, _) in zip(receives, incoming, strict=True):
            tensor.data.copy_(staged)

    def _each(self, tensors: Tensors) -> Transfers:
        return [(tensor, peer) for peer, tensor in enumerate(tensors)]

    def _blocks(self, tensor: Tensor, rows: Sequence[int] = ()) -> Tensors:
        if sum(rows) not in (0, len(tensor)) or (not rows and len(tensor) % self._size != 0):
            raise RuntimeError("the tensor does not divide among the ranks")
        return tensor.data.split(list(rows) or [len(tensor) // self._size] * self._size)

    def _reduce(self, output: Tensor | None, sends: Transfers, combine: Any) -> None:
        shares = [] if output is None else [torch.empty(output.shape, dtype=output.dtype) for _ in range(self._size)]
        self._exchange(sends, self._each(shares))
        for peer in range(1, len(shares)):
            combine(shares[0], shares[peer], out=shares[0])
        if output is not None:
            output.data.copy_(shares[0])

    def _all_reduce(self, tensor: Tensor, combine: Any) -> None:
        blocks = (flat := _dense(tensor)).view(-1).tensor_split(self._size)
        self._reduce(blocks[self._me], self._each(blocks), combine)
        self._exchange(self._each([blocks[self._me]] * self._size), self._each(blocks))
        tensor.data.copy_(flat)

    @scoped
    def allreduce(self, tensors: Tensors, opts: Any) -> RawWork:
        combine = self._combiner(tensors, opts)
        return self._submit(tensors, lambda: self._all_reduce(tensors[0], combine))

    @scoped
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> RawWork:
        combine = self._combiner(tensors, opts)
        return self._submit(tensors, lambda: [self._all_reduce(tensor, combine) for tensor in tensors])

    @scoped
    def reduce(self, tensors: Tensors, opts: Any) -> RawWork:
        combine, output = self._combiner(tensors, opts), tensors[0] if opts.rootRank == self._me else None
        return self._submit(tensors, lambda: self._reduce(output, [(tensors[0], opts.rootRank)], combine))

    @scoped
    def broadcast(self, tensors: Tensors, opts: Any) -> RawWork:
        sends = self._each([tensors[0]] * self._size) if opts.rootRank == self._me else []
        return self._submit(tensors, lambda: self._exchange(sends, [(tensors[0], opts.rootRank)]))

    @scoped
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> RawWork:
        sends = self._each([inputs[0]] * self._size)
        return self._submit(outputs[0], lambda: self._exchange(sends, self._each(outputs[0])))

    @scoped
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> RawWork:
        sends, receives = self._each([input] * self._size), self._each(self._blocks(output))
        return self._submit([output], lambda: self._exchange(sends, receives))

    @scoped
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> RawWork:
        combine = self._combiner(outputs, opts)
        return self._submit(outputs, lambda: self._reduce(outputs[0], self._each(inputs[0]), combine))

    @scoped
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> RawWork:
        combine, sends = self._combiner([output], opts), self._each(self._blocks(input))
        return self._submit([output], lambda: self._reduce(output, sends, combine))

    @scoped
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> RawWork:
        return self._submit(outputs, lambda: self._exchange(self._each(inputs), self._each(outputs)))

    @scoped
    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: Sequence[int], sent: Sequence[int], opts: Any = None
    ) -> RawWork:
        sends, receives = self._each(self._blocks(input, sent)), self._each(self._blocks(output, received))
        return self._submit([output], lambda: self._exchange(sends, receives))

    @scoped
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> RawWork:
        blocks = outputs[0] if opts.rootRank == self._me else []
        return self._submit(blocks, lambda: self._exchange([(inputs[0], opts.rootRank)], self._each(blocks)))

    @scoped
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> RawWork:
        sends = self._each(inputs[0]) if opts.rootRank == self._me else []
        return self._submit(outputs, lambda: self._exchange(sends, [(outputs[0], opts.rootRank)]))

    @scoped
    def barrier(self, opts: Any = None) -> RawWork:
        tokens = self._each([torch.zeros(1)] * self._size)
        return self._submit([], lambda: self._exchange(tokens, tokens))

    @scoped
    def send(self, tensors: Tensors, peer: int, tag: int) -> RawWork:
        return self._follow(self._post(self._gloo.send, _dense(tensors[0]), peer, tag), tensors, None)

    @scoped
    def recv(self, tensors: Tensors, peer: int, tag: int) -> RawWork:
        staged = torch.empty(tensors[0].shape, dtype=tensors[0].dtype)
        return self._follow(self._post(self._gloo.recv, staged, peer, tag), tensors, staged)

    def _follow(self, transfers: Sequence[Any], tensors: Tensors, received: Tensor | None) -> RawWork:
        def finish() -> None:
            for transfer in transfers:
                transfer.wait()
            if received is not None:
                tensors[0].data.copy_(received)

        work = RawWork(tensors, finish)
        threading.Thread(target=work.run, daemon=True).start()
        return work

    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single


def _dense(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.data)


dist.Backend.register_backend("raw", RawGroup, devices=["cpu"])
