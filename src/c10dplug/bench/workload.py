"""One of the calls that training makes: its tensors, how it is made, and the right answer."""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from c10dplug.bench.case import Allocate, Call, Case
from c10dplug.bench.plan import CALLS

#: How long a work is polled. Some never say that they are completed before they are waited for.
POLLING_SECONDS = 30.0


class Workload:
    """Round trips are between ranks 0 and 1, 2 and 3, and so on. An exchange goes round the ring of all ranks."""

    def __init__(self, name: str, allocate: Allocate, rank: int, ranks: int) -> None:
        self.name, self.rank, self.ranks = name, rank, ranks
        self.partner = rank ^ 1 if rank ^ 1 < ranks else None
        self.polled_in_vain = False
        shape = CALLS[name]
        self._pattern = shape.pattern
        self._case = Case(
            collective="all_reduce" if shape.pattern == "all_reduce" else "broadcast",
            nominal_size=shape.size * shape.tensors,
            dtype=torch.float32,
            op="sum" if shape.pattern == "all_reduce" else None,
            root=(rank - 1) % ranks if shape.pattern == "exchange" else rank & ~1,  # Whose message must arrive.
            rank=rank,
            ranks=ranks,
        )
        count = self._case.count // shape.tensors
        self.inputs = [allocate(count, torch.float32) for _ in range(shape.tensors)]
        self.outputs = list(self.inputs) if shape.pattern == "all_reduce" else [allocate(count, torch.float32)]

    def fill(self) -> None:
        output, input = (torch.empty(self._case.count, dtype=torch.float32, device="cpu") for _ in range(2))
        self._case.fill(output, input)
        for tensors, values in (self.outputs, output), (self.inputs, input):
            for tensor, part in zip(tensors, values.chunk(len(tensors)), strict=True):
                tensor.copy_(part)

    def count_wrong(self) -> int:
        if self._pattern == "round_trip" and self.partner is None:
            return 0
        return self._case.count_wrong(torch.cat([output.cpu() for output in self.outputs]))

    def bind(self, group: Any) -> Call:
        """Return a function that makes the call once. Raise ``NotImplementedError`` if it must not be tried."""
        if self._pattern != "all_reduce":
            return self._messages(group)
        tensors, tensor = self.inputs, self.inputs[0]
        match self.name:
            case "async":
                return lambda: dist.all_reduce(tensor, group=group, async_op=True).wait()
            case "future":
                return lambda: dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
            case "functional":
                return self._functional(group)
            case "in_flight_100":
                return lambda: _wait_for([dist.all_reduce(each, group=group, async_op=True) for each in tensors])
            case "coalesced_100":
                warnings.filterwarnings("ignore", ".*all_reduce_coalesced` will be deprecated", FutureWarning)
                return lambda: dist.all_reduce_coalesced(tensors, group=group)
            case "beside_kernels":
                small = torch.zeros(256, device=tensor.device)
                return functools.partial(self._beside, group, lambda: small.add_(0))
            case "beside_python":
                return functools.partial(self._beside, group, lambda: sum(range(2000)))
        raise ValueError(f"unknown call {self.name!r}")

    def round_trip(self, send: Callable[..., object], receive: Callable[..., object], out: Any, back: Any) -> Call:
        """The even rank gets its message back in another buffer, where a check can see that it arrived."""
        if (partner := self.partner) is None:
            return lambda: None
        if self.rank < partner:
            return lambda: (send(out, partner), receive(back, partner))
        return lambda: (receive(back, partner), send(back, partner))

    def _messages(self, group: Any) -> Call:
        (input,), (output,) = self.inputs, self.outputs
        if self.ranks == 1:
            raise NotImplementedError("a message needs two ranks")
        if input.device.type != "cpu" and group._get_backend(input.device).name() == "gloo":
            raise NotImplementedError("Gloo sends only host memory")  # It would take the address for the host's.
        if self._pattern == "round_trip":
            send, receive = (functools.partial(function, group=group) for function in (dist.send, dist.recv))
            return self.round_trip(send, receive, input, output)
        following, previous = (self.rank + 1) % self.ranks, (self.rank - 1) % self.ranks

        def exchange() -> None:
            batch = [dist.P2POp(dist.isend, input, following, group), dist.P2POp(dist.irecv, output, previous, group)]
            _wait_for(dist.batch_isend_irecv(batch))

        return exchange

    def _functional(self, group: Any) -> Call:
        from torch.distributed import _functional_collectives as functional  # On some releases this takes seconds.

        def call() -> None:
            self.outputs[0] = functional.wait_tensor(functional.all_reduce(self.inputs[0], "sum", group))

        return call

    def _beside(self, group: Any, compute: Call) -> None:
        work = dist.all_reduce(self.inputs[0], group=group, async_op=True)
        deadline = time.monotonic() + POLLING_SECONDS
        while not work.is_completed():
            if time.monotonic() > deadline:
                self.polled_in_vain = True
                break
            compute()
        work.wait()


def _wait_for(works: list[Any]) -> None:
    for work in works:
        work.wait()
