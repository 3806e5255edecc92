"""What a call has in common with later ones of the same kind and layout, which then skip validation and staging."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from c10dplug.derive.wire import Library, Message, Staged
from c10dplug.runtime.operation import Operation, Step, Tensors
from c10dplug.runtime.plan.staging import alias
from c10dplug.runtime.recorder.recorder import form_of
from c10dplug.signatures import MESSAGE

Arguments = tuple[Any, ...]

_MOST_JOINED_BYTES = 256 * 1024  # Above that, staging looks for ways to spare the copy.


def can_plan(model: Operation) -> bool:
    """Say whether one hook call could do it all, on the program's own memory or on a small list that is joined."""
    for side in model.inputs, model.outputs:
        if not all(tensor.numel() and alias(tensor) is not None for tensor in side):
            return False
        if len(side) > 1 and not (side[0].is_cpu and sum(tensor.nbytes for tensor in side) <= _MOST_JOINED_BYTES):
            return False
    return model.constants is not None


class Joiner:
    """Gives a hook each list of a call as one tensor, with the kernels that only the CPU is sure to have."""

    def __init__(self, model: Operation) -> None:
        self._constants, self._flatteners = (
            model.constants or (),
            list(map(_flattener, (*model.outputs, *model.inputs))),
        )
        self._counts = [tensor.numel() for tensor in model.outputs]
        self._outputs, self._inputs = len(model.outputs), len(model.inputs)
        self._output_count, self._input_count = sum(self._counts), sum(tensor.numel() for tensor in model.inputs)

    def join(self, tensors: Tensors) -> Arguments:
        """Return the hook's arguments. Call it only in the call's turn, since an earlier one may write the inputs."""
        flatteners, outputs = self._flatteners, self._outputs
        output = tensors[0].new_empty(self._output_count) if outputs > 1 else flatteners[0](tensors[0])
        if self._inputs == 1:
            return output, flatteners[-1](tensors[-1]), *self._constants
        blocks = [flat(tensor) for flat, tensor in zip(flatteners[outputs:], tensors[outputs:], strict=True)]
        return output, torch.cat(blocks, out=output.new_empty(self._input_count)), *self._constants

    def deliver(self, tensors: Tensors, arguments: Arguments) -> None:
        if self._outputs > 1:
            blocks = [flat(tensor) for flat, tensor in zip(self._flatteners, tensors[: self._outputs], strict=False)]
            torch.split_with_sizes_copy(arguments[0], self._counts, out=blocks)


class Plan:
    """Of calls like `model`, to whose tensors it does not refer. Those of a call are listed with the output first."""

    message: Message | None  # With no tensor.
    goes_alone = False  # Whether the hook takes the `arguments` as they are, on the caller's thread.
    accelerator: Any = None  # With streams, once the library has connected for such calls.

    def __init__(self, model: Operation, collectives: Any, library: Library, rank: int) -> None:
        self._is_in_place, self._outputs = model.inputs is model.outputs, len(model.outputs)
        tensors = [*model.outputs, *(() if self._is_in_place else model.inputs)]
        self.form, self.is_collective = form_of(model), model.is_collective
        self.inference = torch.is_inference_mode_enabled() or any(tensor.is_inference() for tensor in tensors)
        self.results = slice(None if model.name == "send" else self._outputs)
        if model.is_collective:
            self.hook, self.call, self.message = model.call[0], model.call, None
            self._run = getattr(collectives, self.hook)
        else:
            self.hook, self.call = model.name, (MESSAGE, tensors[0].numel(), tensors[0].dtype, None, None, 0)
            self.message = model.messages[0]._replace(tensor=None)  # type: ignore[arg-type]
        self.joiner = Joiner(model) if len(tensors) > 2 else None
        #: Takes the tensors, and returns the hook's arguments, or None if they overlap, which staging has to sort out.
        self.arguments = _arguments_of(self.hook, model.constants or (), () if self.joiner else tensors, rank)
        self.tensor_count, self._then = len(tensors), library.then
        self._name, self._coalesced = model.name, model.coalesced
        self._device, self._writes = model.device, bool(model.writes)

    def staged(self, arguments: Arguments) -> Staged | None:
        return self.message and Staged(self.message.outgoing, arguments[0], self.message.peer, self.message.tag, b"")

    def operation(self, tensors: Tensors, arguments: Arguments) -> Operation:
        outputs = tensors[: self._outputs]
        inputs = outputs if self._is_in_place else tensors[self._outputs :]
        if (message := self.message) is not None:
            operation = Operation(self._name, inputs, outputs)
            operation.messages = [Message(message.outgoing, each, message.peer, message.tag) for each in tensors]
            return operation
        run = partial(self._run_joined, self.joiner, tensors) if self.joiner else partial(self._run, *arguments)
        operation = Operation(self._name, inputs, outputs, (run,), self.call)
        operation.form, operation.coalesced = self.form, self._coalesced
        if not self._writes:
            operation.writes, operation.blocks_host, operation.device = (), self.hook == "barrier", self._device
        return operation

    def _run_joined(self, joiner: Joiner, tensors: Tensors) -> None:
        self._run(*(arguments := joiner.join(tensors)))
        self._then(partial(joiner.deliver, tensors, arguments))

    def steps_after(self, tensors: Tensors, arguments: Arguments) -> list[Step]:
        """Return what is left to do when the hook's handle has ended."""
        return [partial(self.joiner.deliver, tensors, arguments)] if self.joiner else []


def _arguments_of(hook: str, constants: Arguments, like: Tensors, rank: int) -> Callable[[Tensors], Arguments | None]:
    if not like:
        return lambda _: constants
    flat = _flattener(like[0])
    if len(like) == 1 and hook == "gather":  # On any rank but the root, and likewise scatter.
        return lambda tensors: (None, flat(tensors[0]), *constants)
    if len(like) == 1 and hook == "scatter":
        return lambda tensors: (flat(tensors[0]), None, *constants)
    if len(like) == 1 and like[0].stride() == (1,):
        return lambda tensors: (tensors[0].data,) + constants  # noqa: RUF005  # Unpacking makes a list first.
    if len(like) == 1:
        return lambda tensors: (flat(tensors[0]), *constants)
    flat_input, output_bytes, input_bytes = _flattener(like[1]), like[0].nbytes, like[1].nbytes
    own_block = rank * input_bytes if hook == "all_gather" else None

    def apart(tensors: Tensors) -> Arguments | None:
        output, input = tensors
        offset = input.data_ptr() - output.data_ptr()
        if -input_bytes < offset < output_bytes and offset != own_block:
            return None
        return flat(output), flat_input(input), *constants

    return apart


def _flattener(like: torch.Tensor) -> Any:
    """Return what `alias` does for tensors of this layout."""
    if like.stride() == (1,):
        return attrgetter("data")
    return alias if like.numel() == 1 else lambda each: each.data.view(-1)  # A single element would keep its stride.
