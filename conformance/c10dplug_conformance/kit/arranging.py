"""Calls whose tensors share memory: they lie side by side in one buffer, overlap, or are listed twice."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .buffers import Buffer, poison
from .call import Call
from .comparison import difference
from .operations import COALESCED_OPS, OPERATIONS
from .rank import Rank

ALIASINGS = "separate", "adjacent", "backwards", "in_place", "repeated_input", "repeated_output"

_INPUT_LISTS = "reduce_scatter", "all_to_all", "scatter"
_OUTPUT_LISTS = "all_gather", "all_to_all", "gather"


def can_alias(op: str, aliasing: str) -> bool:
    operation = OPERATIONS[op]
    if aliasing in ("adjacent", "backwards"):
        return op in (*COALESCED_OPS, *_INPUT_LISTS, *_OUTPUT_LISTS)
    if aliasing == "in_place":
        return len(operation.takes) == 2 and operation.flow not in ("pairs", "ring") and op != "all_gather_coalesced"
    return aliasing == "separate" or op in (_INPUT_LISTS if aliasing == "repeated_input" else _OUTPUT_LISTS)


@dataclass(frozen=True)
class Memory:
    """How the inputs, or the outputs, of a call lie."""

    layout: str = "contiguous"
    unaligned: bool = False


@dataclass(eq=False)
class _Operand:
    """Some rows of a buffer."""

    is_input: bool
    values: torch.Tensor
    start: int = 0
    whole: Buffer | None = None

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + len(self.values))


class ArrangedCall(Call):
    """The operation is built twice: once to learn its operands, and once on the memory that was then laid out."""

    def __init__(
        self, rank: Rank, op: str, aliasing: str, inputs: Memory, outputs: Memory, repeats: bool, **choices: Any
    ) -> None:
        """With ``repeats`` all the inputs of a rank hold the same values, whether or not they share memory."""
        self._aliasing, self._repeats, self._memories = aliasing, repeats, (inputs, outputs)
        super().__init__(rank, op, **choices)

    def _build(self) -> None:
        self._operands: list[_Operand] = []
        self._placed: list[_Operand] = []
        self._make_data = functools.cache(super().data)
        super()._build()
        for sharing in self._share():
            self._allocate(sharing, *self._memories)
        self._placed, self.expected = list(self._operands), []
        super()._build()

    def data(self, member: int, part: int = 0, shape: Sequence[int] | None = None) -> torch.Tensor:
        return self._make_data(member, 0 if self._repeats else part, shape)

    def input(self, values: torch.Tensor) -> torch.Tensor:
        return self._operand(True, values)

    def in_place(self, values: torch.Tensor, expected: torch.Tensor | None) -> torch.Tensor:
        self.expected.append(expected)
        return self._operand(False, values)

    def _operand(self, is_input: bool, values: torch.Tensor) -> torch.Tensor:
        if not self._placed:
            self._operands.append(_Operand(is_input, values))
            return values
        return self._view(self._placed.pop(0))

    @staticmethod
    def _view(operand: _Operand) -> torch.Tensor:
        assert operand.whole is not None
        whole = operand.whole.tensor
        return whole if len(whole) == len(operand.values) else whole[operand.rows]

    @property
    def results(self) -> list[torch.Tensor]:
        return self.returned or [self._view(operand) for operand in self._operands if not operand.is_input]

    def _share(self) -> list[list[_Operand]]:
        """Give each operand its first row, and return those that share a buffer."""
        inputs, outputs = ([each for each in self._operands if each.is_input == wanted] for wanted in (True, False))
        match self._aliasing:
            case "adjacent" | "backwards":
                step = 1 if self._aliasing == "adjacent" else -1
                return [_line_up(side[::step]) for side in (inputs, outputs) if side]
            case "in_place" if inputs and outputs and self.name.startswith("managed."):
                return [self._overlap([one], [other]) for one, other in zip(inputs, outputs, strict=True)]
            case "in_place" if inputs and outputs:
                return [self._overlap(inputs, outputs)]
            case "repeated_input" if inputs:
                return [inputs, *([each] for each in outputs)]
            case "repeated_output" if outputs:
                return [outputs, *([each] for each in inputs)]
        return [[each] for each in self._operands]

    def _overlap(self, inputs: list[_Operand], outputs: list[_Operand]) -> list[_Operand]:
        """The smaller side is this rank's block of the larger."""
        smaller, larger = sorted((inputs, outputs), key=_height)
        _line_up(smaller, 0 if _height(smaller) == _height(larger) else self.me * _height(smaller))
        _line_up(larger)
        return outputs + inputs

    def _allocate(self, sharing: list[_Operand], inputs: Memory, outputs: Memory) -> None:
        height = max(operand.rows.stop for operand in sharing)
        content = poison((height, *sharing[0].values.shape[1:]), self.dtype)
        for operand in sharing:
            content[operand.rows] = operand.values
        wishes = [inputs if operand.is_input else outputs for operand in sharing]
        layout = next((wish.layout for wish in wishes if wish.layout != "contiguous"), "contiguous")
        whole = Buffer(content, self.rank.device, layout, any(wish.unaligned for wish in wishes))
        (self.inputs if all(operand.is_input for operand in sharing) else self.outputs).append(whole)
        for operand in sharing:
            operand.whole = whole

    def check(self, snapshot: list[torch.Tensor] | None = None) -> None:
        results = self.results if snapshot is None else snapshot
        if self._aliasing == "repeated_output" and results:  # It may hold any one of the blocks, but not a mixture.
            held = results[0].cpu()
            matching = (block for block in self.expected if block is not None and not difference(held, block))
            self.expected = [next(matching, self.expected[-1])] * len(self.expected)
        super().check(results)
        if self._aliasing == "in_place":
            self._check_the_rest_of_the_input()

    def _check_the_rest_of_the_input(self) -> None:
        for source in (each for each in self._operands if each.is_input):
            kept = torch.ones(source.rows.stop, dtype=torch.bool)
            for target in (each for each in self._operands if not each.is_input and each.whole is source.whole):
                kept[target.rows] = False
            observed, expected = (_bits(tensor)[kept[source.rows]] for tensor in (self._view(source), source.values))
            self.rank.expect_tensor(f"the input of {self.name}, where it is no output", observed, expected)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().contiguous().view(torch.uint8)


def _height(operands: list[_Operand]) -> int:
    return sum(len(operand.values) for operand in operands)


def _line_up(operands: list[_Operand], first: int = 0) -> list[_Operand]:
    starts = itertools.accumulate((len(operand.values) for operand in operands), initial=first)
    for operand, start in zip(operands, starts, strict=False):
        operand.start = start
    return operands
