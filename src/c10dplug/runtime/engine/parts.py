"""Cut an operation into parts that go to the library apart. The whole then only waits for them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from c10dplug.derive.wire import Message
from c10dplug.runtime.operation import Operation, Step
from c10dplug.runtime.plan.staging import copyable


def cut(whole: Operation, *, each_message: bool, into_scratch: bool) -> list[Operation]:
    """Move the library calls of `whole` into parts.

    With `each_message`, every message is a part: blocking hooks make progress only on threads of their own. With
    `into_scratch`, the parts receive into memory of their own, and the whole copies from there.
    """
    messages = [_into_scratch(message) if into_scratch else message for message in whole.messages]
    copies = [(user.tensor, own.tensor) for user, own in zip(whole.messages, messages, strict=True) if user is not own]
    parts = [_part(whole, [message]) for message in messages] if each_message else [_part(whole, messages)]
    receivers = [part for part in parts if part.outputs]
    if whole.collectives:
        parts.append(_part(whole, (), whole.collectives))

    def deliver() -> None:
        for target, scratch in copies:
            copyable(target).copy_(copyable(scratch))
        whole.source = receivers[-1].source if receivers else None

    whole.collectives, whole.messages, whole.coalesced = (), (), False
    whole.steps.append(deliver)
    return parts


def _into_scratch(message: Message) -> Message:
    if message.outgoing:
        return message
    # A copy, since the message may be shorter than the tensor.
    scratch = copyable(message.tensor).clone(memory_format=torch.contiguous_format)
    return message._replace(tensor=scratch.view(message.tensor.dtype))


def _part(whole: Operation, messages: Sequence[Message], collectives: Sequence[Step] = ()) -> Operation:
    inputs = whole.inputs if collectives else [message.tensor for message in messages if message.outgoing]
    outputs = whole.outputs if collectives else [message.tensor for message in messages if not message.outgoing]
    part = Operation(whole.name, inputs, outputs, collectives, whole.call)
    part.messages, part.coalesced, part.timeout = messages, whole.coalesced, whole.timeout
    part.sequence, part.ticket = whole.sequence, whole.ticket
    part.is_async = True
    return part
