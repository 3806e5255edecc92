"""The members of a coalesced call as operations. Small ones share a call of a library that cannot coalesce."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from c10dplug.derive.wire import Library
from c10dplug.runtime.operation import Operation, Tensors
from c10dplug.runtime.plan.requests import Reduction, Requests, as_issued, operation_on
from c10dplug.runtime.plan.staging import are_apart, deliver, join, read, scratch_for
from c10dplug.signatures import uneven

MEMBER_BYTES = 256 * 1024  # Beyond this, copying a member twice costs more than a call of its own.
SCRATCH_BYTES = 2 * 1024 * 1024


class Fusion:
    """Which members share a call follows from their dtypes and sizes alone, so every rank decides alike."""

    def __init__(self, requests: Requests, collectives: Any, library: Library, size: int, fuses: bool) -> None:
        self._requests, self._check, self._run, self._then = requests, requests.check, collectives, library.then
        self._size, self._fuses = size, fuses

    def all_reduce(self, tensors: Tensors, how: Reduction) -> list[Operation]:
        members = self._all_reduces(tensors, how)
        if len(members) > 1 and not any(tensor.is_sparse for tensor in tensors) and not are_apart(tensors):
            self._reduce_copies(members, as_issued(tensors), how)
        return members

    def _all_reduces(self, tensors: Tensors, how: Reduction) -> list[Operation]:
        return [
            self._all_reduce(tensors[run], how)
            if _is_shared(run)
            else self._requests.all_reduce(tensors[run.start], how)
            for run in self._runs(tensors, 1)
        ]

    def _reduce_copies(self, members: Sequence[Operation], tensors: Tensors, how: Reduction) -> None:
        """Read every tensor before any is written, so that one which is listed twice is not reduced twice."""
        on_copies = functools.cache(lambda: self._all_reduces([join([tensor]) for tensor in tensors], how))

        def run(index: int, originals: Tensors) -> None:
            for collective in (twin := on_copies()[index]).collectives:
                collective()
            for copy, tensor in zip(twin.outputs, originals, strict=True):
                deliver(copy, [tensor], self._then)

        for index, member in enumerate(members):
            member.collectives = (functools.partial(run, index, member.outputs),)

    def all_gather(self, outputs: Sequence[Tensors], inputs: Tensors) -> list[Operation]:
        """Each output is a list, of one tensor per rank or of a single tensor with them all."""
        if any(len(each) > 1 and len({tensor.numel() for tensor in each}) > 1 for each in outputs):  # Ranks differ.
            return [self._requests.all_gather(*pair) for pair in zip(outputs, inputs, strict=True)]
        return [
            self._all_gather(outputs[run], inputs[run])
            if _is_shared(run)
            else self._requests.all_gather(outputs[run.start], inputs[run.start])
            for run in self._runs(inputs, self._size)
        ]

    def reduce_scatter(self, outputs: Tensors, inputs: Tensors, how: Reduction) -> list[Operation]:
        return [
            self._reduce_scatter(outputs[run], inputs[run], how)
            if _is_shared(run)
            else self._requests.reduce_scatter(outputs[run.start], inputs[run], how)
            for run in self._runs(outputs, self._size)
        ]

    def _runs(self, tensors: Tensors, blocks: int) -> Iterator[slice]:
        """Cut the members into runs that fit the scratch memory, at `blocks` times their own size."""
        start, total, kind = 0, 0, None
        for index, tensor in enumerate(tensors):
            size = tensor.nbytes * blocks if self._fuses and tensor.layout is torch.strided else SCRATCH_BYTES
            own_kind = (tensor.dtype, tensor.device) if size <= MEMBER_BYTES else None
            total += size
            if index and (own_kind is None or own_kind != kind or total > SCRATCH_BYTES):
                yield slice(start, index)
                start, total = index, size
            kind = own_kind
        if tensors:
            yield slice(start, len(tensors))

    def _all_reduce(self, tensors: Tensors, how: Reduction) -> Operation:
        self._check.tensors("all_reduce", tensors, tensors)
        self._check.reduction("all_reduce", tensors[0].dtype, how.op, how.factor is not None)

        def run(_: Tensors, tensors: Tensors) -> None:
            self._run.all_reduce(flat := how.scale(join(tensors)), how.op)
            deliver(flat, tensors, self._then)

        call = uneven("all_reduce", [tensor.numel() for tensor in tensors], tensors[0].dtype, how.name)
        return operation_on("all_reduce", tensors, tensors, run, call)

    def _all_gather(self, outputs: Sequence[Tensors], inputs: Tensors) -> Operation:
        for blocks, input in zip(outputs, inputs, strict=True):
            self._check.tensors("all_gather", [input], blocks)
            self._check.blocks("all_gather", "output", blocks, input.numel())
        counts, are_lists = [input.numel() for input in inputs], [len(blocks) > 1 for blocks in outputs]

        def run(inputs: Tensors, outputs: Tensors) -> None:
            self._run.all_gather(flat := scratch_for(outputs), join(inputs))
            self._then(lambda: hand_out(flat.view(self._size, sum(counts)), outputs))

        def hand_out(rows: torch.Tensor, outputs: Tensors) -> None:
            columns = zip(rows.split_with_sizes(counts, 1), are_lists, strict=True)
            parts = [part for column, is_list in columns for part in (column if is_list else [column])]
            for tensor, values in zip(outputs, parts, strict=True):
                tensor.copy_(values.reshape(tensor.shape))

        call = uneven("all_gather", counts, inputs[0].dtype)
        return operation_on("all_gather", inputs, [tensor for blocks in outputs for tensor in blocks], run, call)

    def _reduce_scatter(self, outputs: Tensors, inputs: Tensors, how: Reduction) -> Operation:
        for output, input in zip(outputs, inputs, strict=True):
            self._check.tensors("reduce_scatter", [input], [output])
            self._check.blocks("reduce_scatter", "input", [input], output.numel())
        self._check.reduction("reduce_scatter", outputs[0].dtype, how.op, how.factor is not None)

        def run(inputs: Tensors, outputs: Tensors) -> None:
            blocks, flat = scratch_for(inputs), scratch_for(outputs)
            columns = blocks.view(self._size, flat.numel()).split_with_sizes([each.numel() for each in outputs], 1)
            for column, input in zip(columns, inputs, strict=True):
                column.copy_(read(input).view(column.shape))
            self._run.reduce_scatter(flat, how.scale(blocks), how.op)
            deliver(flat, outputs, self._then)

        call = uneven("reduce_scatter", [output.numel() for output in outputs], outputs[0].dtype, how.name)
        return operation_on("reduce_scatter", inputs, outputs, run, call)


def _is_shared(run: slice) -> bool:
    return run.stop - run.start > 1
