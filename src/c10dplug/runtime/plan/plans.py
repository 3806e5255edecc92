"""What a call has in common with later ones of the same kind and layout, which then skip validation and staging."""

from __future__ import annotations

from collections.abc import Callable, Collection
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


def can_plan(model: Operation, dtypes: Collection[torch.dtype]) -> bool:
    """Say whether one hook call could do it all, on the program's own memory or on a small list that is joined."""
    for side in model.inputs, model.outputs:
        if not all(tensor.numel() and alias(tensor) is not None for tensor in side):
            return False
        if len(side) > 1 and not _can_join(side, dtypes):
            return False
    return model.constants is not None


def _can_join(tensors: Tensors, dtypes: Collection[torch.dtype]) -> bool:
    """Only the CPU is sure to have the kernels for whole lists, and not for every dtype that no plugin knows."""
    is_small = sum(tensor.nbytes for tensor in tensors) <= _MOST_JOINED_BYTES
    return is_small and tensors[0].is_cpu and tensors[0].dtype in dtypes


class Joiner:
    """Gives a hook each list of a call as one tensor."""

    def __init__(self, model: Operation) -> None:
        self._constants = model.constants or ()
        self._flatteners = [_flattener(tensor) for tensor in (*model.outputs, *model.inputs)]
        self._output_numels = [tensor.numel() for tensor in model.outputs]
        self._output_numel = sum(self._output_numels)
        self._input_numel = sum(tensor.numel() for tensor in model.inputs)

    def aliases(self, tensors: Tensors) -> Arguments:
        return tuple([flat(tensor) for flat, tensor in zip(self._flatteners, tensors, strict=True)])

    def join(self, aliases: Arguments) -> tuple[Arguments, Step]:
        """Call it in the call's turn. Return the hook's arguments, and the last step, which also keeps them alive."""
        outputs, inputs = aliases[: len(self._output_numels)], aliases[len(self._output_numels) :]
        input = inputs[0] if len(inputs) == 1 else torch.cat(inputs, out=inputs[0].new_empty(self._input_numel))
        arguments = outputs[0] if len(outputs) == 1 else input.new_empty(self._output_numel), input, *self._constants

        def deliver() -> None:
            if len(outputs) > 1:
                torch.split_with_sizes_copy(arguments[0], self._output_numels, out=outputs)

        return arguments, deliver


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
            self._shape = tensors[0].shape
        self.joiner = Joiner(model) if len(tensors) > 2 else None
        #: Takes the tensors, and returns the hook's arguments, or None if they overlap, which staging has to sort out.
        #: With a joiner it returns the arguments of `join`.
        self.arguments = (
            self.joiner.aliases if self.joiner else _arguments_of(self.hook, model.constants or (), tensors, rank)
        )
        self.tensor_count, self._then = len(tensors), library.then
        first = int(self.hook == "gather" and not model.outputs)
        self.aliases = slice(first, first + len(tensors))  # Where the arguments have those of the tensors.
        self._name, self._coalesced = model.name, model.coalesced
        self._device, self._writes = model.device, bool(model.writes)

    def staged(self, arguments: Arguments) -> Staged | None:
        return self.message and Staged(self.message.outgoing, arguments[0], self.message.peer, self.message.tag, b"")

    def operation(self, tensors: Tensors, arguments: Arguments) -> Operation:
        inputs, outputs = self._sides(aliases := arguments[self.aliases])
        if (message := self.message) is not None:
            operation = Operation(self._name, inputs, outputs)
            operation.messages = [message._replace(tensor=flat.view(self._shape)) for flat in aliases]
            operation.given = self._sides(tensors)
            return operation
        run = partial(self._run_joined, self.joiner, arguments) if self.joiner else partial(self._run, *arguments)
        operation = Operation(self._name, inputs, outputs, (run,), self.call)
        operation.given, operation.form, operation.coalesced = self._sides(tensors), self.form, self._coalesced
        if not self._writes:
            operation.writes, operation.blocks_host, operation.device = (), self.hook == "barrier", self._device
        return operation

    def _sides(self, tensors: Tensors) -> tuple[Tensors, Tensors]:
        outputs = tensors[: self._outputs]
        return outputs if self._is_in_place else tensors[self._outputs :], outputs

    def _run_joined(self, joiner: Joiner, aliases: Arguments) -> None:
        arguments, deliver = joiner.join(aliases)
        self._run(*arguments)
        self._then(deliver)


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
