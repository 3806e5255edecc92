"""Each kind of request as an operation: validated now, and staged when its turn comes.

An argument that holds one block per rank is a list, either of one tensor per rank or of a single tensor with them all.
Each `run` takes the inputs and the outputs as they were at the issue, and must not refer to the program's own objects.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import index
from typing import Any, NamedTuple

import torch

from c10dplug.derive.arithmetic import pieces
from c10dplug.derive.wire import Library, Message
from c10dplug.hookspec import GroupContext, ReduceOp
from c10dplug.runtime.operation import Operation, Tensors
from c10dplug.runtime.plan.sparse import sparse_all_reduce
from c10dplug.runtime.plan.staging import (
    alias,
    aliases,
    are_apart,
    copyable,
    deliver,
    join,
    overlap,
    read,
    room,
    source,
)
from c10dplug.runtime.plan.validation import Validator
from c10dplug.signatures import Call, uneven

Run = Callable[[Tensors, Tensors], None]


class Reduction(NamedTuple):
    op: ReduceOp
    factor: float | torch.Tensor | None = None

    @property
    def name(self) -> str:
        return self.op._name_ if self.factor is None else "PREMUL_SUM"

    def constants(self, *more: object) -> tuple[object, ...] | None:
        return (self.op, *more) if self.factor is None else None

    def scale(self, flat: torch.Tensor) -> torch.Tensor:
        if self.factor is None:
            return flat
        factor = self.factor.to(flat.device).reshape(()) if isinstance(self.factor, torch.Tensor) else self.factor
        return ((flat.float() if flat.element_size() == 1 else flat) * factor).to(flat.dtype)


SUM = Reduction(ReduceOp.SUM)


class Requests:
    def __init__(self, check: Validator, collectives: Any, library: Library, context: GroupContext) -> None:
        self.check = check
        self._run, self._rank, self._size = collectives, context.rank, context.size
        self._global_ranks = context.global_ranks
        self._then, self._then_call = library.then, library.then_call

    def all_reduce(self, tensor: torch.Tensor, how: Reduction) -> Operation:
        tensors = [tensor]
        if tensor.is_sparse:
            return self._sparse_all_reduce(tensor, how)
        self.check.tensors("all_reduce", tensors, tensors)
        self.check.reduction("all_reduce", tensor.dtype, how.op, how.factor is not None)

        def run(_: Tensors, tensors: Tensors) -> None:
            if how.factor is None and (flat := alias(tensors[0])) is not None:
                return self._run.all_reduce(flat, how.op)
            flat = read(tensors[0])
            if how.factor is not None:
                for piece in pieces(flat.numel()):
                    flat[piece].copy_(how.scale(flat[piece]))
            self._run.all_reduce(flat, how.op)
            deliver(flat, tensors, self._then)

        call = "all_reduce", tensor.numel(), tensor.dtype, how.name, None, 0
        return operation_on("all_reduce", tensors, tensors, run, call, how.constants())

    def _sparse_all_reduce(self, tensor: torch.Tensor, how: Reduction) -> Operation:
        self.check.device("all_reduce", tensor, tensor)
        if how.op is not ReduceOp.SUM or how.factor is not None:
            raise self.check.error("all_reduce", "sparse tensors support only SUM")

        def run() -> None:
            self._then_call(lambda: sparse_all_reduce(tensor, self._run.all_gather, self._size))

        call = "sparse all_reduce", tensor.numel(), tensor.dtype, how.name, None, 0
        return Operation("all_reduce", [tensor], [tensor], (run,), call)

    def broadcast(self, tensor: torch.Tensor, root: int) -> Operation:
        tensors, is_root = [tensor], root == self._rank
        self.check.rank("broadcast", "root", root)
        self.check.tensors("broadcast", tensors, tensors)

        def run(_: Tensors, tensors: Tensors) -> None:
            flat = read(tensors[0]) if is_root else room(tensors)
            self._run.broadcast(flat, root)
            if not is_root:
                deliver(flat, tensors, self._then)

        call = "broadcast", tensor.numel(), tensor.dtype, None, self._global_ranks[root], 0
        operation = operation_on("broadcast", tensors, tensors, run, call, (root,))
        if is_root:
            operation.writes = ()
        return operation

    def reduce(self, tensor: torch.Tensor, how: Reduction, root: int) -> Operation:
        tensors = [tensor]
        self.check.rank("reduce", "root", root)
        self.check.tensors("reduce", tensors, tensors)
        self.check.reduction("reduce", tensor.dtype, how.op, how.factor is not None)

        def run(_: Tensors, tensors: Tensors) -> None:
            flat = read(tensors[0])
            if how.factor is None:
                self._run.reduce(flat, how.op, root)
            else:
                self._then_call(lambda: self._scaled_reduce(flat, how, root))
            if root == self._rank:
                deliver(flat, tensors, self._then)

        call = "reduce", tensor.numel(), tensor.dtype, how.name, self._global_ranks[root], 0
        operation = operation_on("reduce", tensors, tensors, run, call, how.constants(root))
        if root != self._rank:
            operation.writes = ()
        return operation

    def _scaled_reduce(self, flat: torch.Tensor, how: Reduction, root: int) -> None:
        for piece in pieces(flat.numel()):
            self._run.reduce(scaled := how.scale(flat[piece]), how.op, root)
            if root == self._rank:
                flat[piece].copy_(scaled)

    def all_gather(self, outputs: Tensors, input: torch.Tensor) -> Operation:
        inputs = [input]
        self.check.tensors("all_gather", inputs, outputs)
        if _uneven(outputs):
            return self._uneven_all_gather(outputs, input)
        self.check.blocks("all_gather", "output", outputs, input.numel())

        def run(inputs: Tensors, outputs: Tensors) -> None:
            if len(outputs) > 1 and self._gathers_into_blocks(outputs, inputs[0]):
                return
            flat = room(outputs)
            self._run.all_gather(flat, source(inputs, flat, self._rank * inputs[0].numel()))
            deliver(flat, outputs, self._then)

        call = "all_gather", input.numel(), input.dtype, None, None, 0
        return operation_on("all_gather", inputs, outputs, run, call, ())

    def _gathers_into_blocks(self, outputs: Tensors, input: torch.Tensor) -> bool:
        if not self._run.takes_blocks("all_gather", input) or (blocks := aliases(outputs)) is None:
            return False
        if not are_apart(blocks):  # Blocks are sent on from where they lie, while others arrive.
            return False
        mine = blocks[self._rank]
        if (values := source([input], mine, 0)).data_ptr() != mine.data_ptr():
            mine.copy_(values)
        self._run.all_gather_blocks(blocks)
        return True

    def _uneven_all_gather(self, outputs: Tensors, input: torch.Tensor) -> Operation:
        self.check.numel("all_gather", "input", input, outputs[self._rank].numel())
        counts = [output.numel() for output in outputs]

        def run(inputs: Tensors, outputs: Tensors) -> None:
            flat = room(outputs)
            blocks = flat.split_with_sizes(counts)
            blocks[self._rank].copy_(source(inputs, flat, sum(counts[: self._rank])))
            if not self._run.try_all_gather_uneven(flat, counts):
                for root, block in enumerate(blocks):
                    self._run.broadcast(block, root)
            deliver(flat, outputs, self._then)

        call = uneven("all_gather", counts, input.dtype)
        return operation_on("all_gather", [input], outputs, partial(self._in_a_step, run), call)

    def _in_a_step(self, run: Run, inputs: Tensors, outputs: Tensors) -> None:
        self._then_call(partial(run, inputs, outputs))

    def reduce_scatter(self, output: torch.Tensor, inputs: Tensors, how: Reduction) -> Operation:
        outputs = [output]
        self.check.tensors("reduce_scatter", inputs, outputs)
        self.check.reduction("reduce_scatter", output.dtype, how.op, how.factor is not None)
        if _uneven(inputs):
            return self._uneven_reduce_scatter(output, inputs, how)
        self.check.blocks("reduce_scatter", "input", inputs, output.numel())

        def run(inputs: Tensors, outputs: Tensors) -> None:
            flat = room(outputs)
            if how.factor is not None:
                blocks = source(inputs, flat)
                self._then_call(lambda: self._scaled_reduce_scatter(flat, blocks, how))
            elif len(inputs) == 1 or not self._scatters_from_blocks(flat, inputs, how.op):
                self._run.reduce_scatter(flat, source(inputs, flat), how.op)
            deliver(flat, outputs, self._then)

        call = "reduce_scatter", output.numel(), output.dtype, how.name, None, 0
        return operation_on("reduce_scatter", inputs, outputs, run, call, how.constants())

    def _scatters_from_blocks(self, output: torch.Tensor, inputs: Tensors, op: ReduceOp) -> bool:
        if not self._run.takes_blocks("reduce_scatter", output, op) or (blocks := aliases(inputs)) is None:
            return False
        self._run.reduce_scatter_blocks(
            output, [each.clone() if overlap(each, output) else each for each in blocks], op
        )
        return True

    def _scaled_reduce_scatter(self, flat: torch.Tensor, blocks: torch.Tensor, how: Reduction) -> None:
        for piece in pieces(flat.numel(), self._size):
            self._run.reduce_scatter(flat[piece], how.scale(blocks.view(self._size, -1)[:, piece].reshape(-1)), how.op)

    def _uneven_reduce_scatter(self, output: torch.Tensor, inputs: Tensors, how: Reduction) -> Operation:
        self.check.numel("reduce_scatter", "output", output, inputs[self._rank].numel())
        counts = [input.numel() for input in inputs]

        def run(inputs: Tensors, outputs: Tensors) -> None:
            joined = how.scale(join(inputs))
            if self._run.try_reduce_scatter_uneven(flat := room(outputs), joined, counts, how.op):
                return deliver(flat, outputs, self._then)
            blocks = joined.split_with_sizes(counts)
            for root, block in enumerate(blocks):
                self._run.reduce(block, how.op, root)
            deliver(blocks[self._rank], outputs, self._then)

        call = uneven("reduce_scatter", counts, output.dtype, how.name)
        return operation_on("reduce_scatter", inputs, [output], partial(self._in_a_step, run), call)

    def all_to_all(
        self, outputs: Tensors, inputs: Tensors, output_splits: Sequence[int], input_splits: Sequence[int]
    ) -> Operation:
        self.check.tensors("all_to_all", inputs, outputs)
        kept, expected = input_splits[self._rank], output_splits[self._rank]
        if kept != expected:
            raise self.check.error("all_to_all", f"this rank sends itself {kept} elements, and has size for {expected}")

        def run(inputs: Tensors, outputs: Tensors) -> None:
            flat = room(outputs)
            self._run.all_to_all(flat, source(inputs, flat), output_splits, input_splits)
            deliver(flat, outputs, self._then)

        call = "all_to_all", 0, inputs[0].dtype, None, None, 0
        return operation_on("all_to_all", inputs, outputs, run, call, (output_splits, input_splits))

    def gather(self, outputs: Tensors, input: torch.Tensor, root: int) -> Operation:
        """`outputs` is empty except on the root."""
        self.check.rank("gather", "root", root)
        self.check.tensors("gather", [input], outputs)
        self.check.blocks("gather", "output", outputs, input.numel())

        def run(inputs: Tensors, outputs: Tensors) -> None:
            flat = room(outputs) if outputs else None
            self._run.gather(flat, source(inputs, flat), root)
            if flat is not None:
                deliver(flat, outputs, self._then)

        call = "gather", input.numel(), input.dtype, None, self._global_ranks[root], 0
        return operation_on("gather", [input], outputs, run, call, (root,))

    def scatter(self, output: torch.Tensor, inputs: Tensors, root: int) -> Operation:
        """`inputs` is empty except on the root."""
        outputs = [output]
        self.check.rank("scatter", "root", root)
        self.check.tensors("scatter", inputs, outputs)
        self.check.blocks("scatter", "input", inputs, output.numel())

        def run(inputs: Tensors, outputs: Tensors) -> None:
            flat = room(outputs)
            self._run.scatter(flat, source(inputs, flat) if inputs else None, root)
            deliver(flat, outputs, self._then)

        call = "scatter", output.numel(), output.dtype, None, self._global_ranks[root], 0
        return operation_on("scatter", inputs, outputs, run, call, (root,))

    def barrier(self, device_ids: Sequence[int] = ()) -> Operation:
        operation = Operation("barrier", (), (), (self._run.barrier,), ("barrier", 0, None, None, None, 0))
        operation.constants, operation.blocks_host = (), True
        if device_ids:
            operation.device = self.check.barrier_device(device_ids[0])
        return operation

    def message(self, outgoing: bool, tensor: torch.Tensor, peer: int | None, tag: int) -> Operation:
        peer, tag = None if peer is None else index(peer), index(tag)
        name, inputs, outputs = ("send", [tensor], []) if outgoing else ("recv", [], [tensor])
        self.check.message(name, tensor, peer, tag)
        self.check.tensors(name, inputs, outputs)
        operation = Operation(name, as_issued(inputs), as_issued(outputs))
        operation.messages = [Message(outgoing, (operation.inputs or operation.outputs)[0], peer, tag)]
        operation.given, operation.constants = (inputs, outputs), (peer, tag)
        return operation


def as_issued(tensors: Tensors) -> Tensors:
    """Hold the memory itself. While a call is pending, the program may point a tensor elsewhere, as Megatron does."""
    return [tensor.data for tensor in tensors]


def operation_on(
    name: str, inputs: Tensors, outputs: Tensors, run: Run, call: Call, constants: tuple[object, ...] | None = None
) -> Operation:
    written = as_issued(outputs)
    read = written if inputs is outputs else as_issued(inputs)
    step = partial(run, [*map(copyable, read)], [*map(copyable, written)])
    operation = Operation(name, read, written, (step,), call)
    operation.given, operation.constants = (inputs, outputs), constants
    return operation


def coalesce(name: str, members: Sequence[Operation]) -> Operation:
    operation = Operation(name, (), ())
    operation.absorb(members)
    operation.constants = members[0].constants if len(members) == 1 else None
    return operation


def _uneven(tensors: Tensors) -> bool:
    return len(tensors) > 1 and len({tensor.numel() for tensor in tensors}) > 1
