"""Writes, before an operation and after it, that show a missing dependency between streams."""

from __future__ import annotations

import torch

from .call import Call
from .load import load_for


def produce_late(*calls: Call) -> bool:
    """Blank the calls' memory, and queue its real contents behind a load. False if the host could not get ahead."""
    device = calls[0].rank.device
    load, stream = load_for(device), torch.accelerator.current_stream(device)
    if not load.leaves_host_free:
        return False
    memories = _memories(*calls)
    contents = [memory.clone() for memory in memories]
    for times in 1, 2, 4, 8:  # On a busy machine the host may be held up for as long as the load lasts.
        for memory in memories:
            memory.zero_()
        stream.synchronize()
        middle = load.start(times)
        for memory, content in zip(memories, contents, strict=True):
            memory.copy_(content)
        if not middle.query():
            return True
    return False


def overwrite_early(call: Call) -> None:
    """Blank the memory of a call that has been waited for, until every member's stream has got that far."""
    memories = _memories(call)
    contents = [memory.clone() for memory in memories]
    for memory in memories:
        memory.zero_()
    torch.accelerator.current_stream(call.rank.device).synchronize()
    call.rank.meet(call.members)
    for memory, content in zip(memories, contents, strict=True):
        memory.copy_(content)


def load_fill_kernel(device: torch.device) -> None:
    """CUDA loads a kernel at its first launch, and then waits for the device, which may be waiting for a peer."""
    torch.full((256,), 1, dtype=torch.uint8, device=device)


def _memories(*calls: Call) -> list[torch.Tensor]:
    return [buffer.memory for call in calls for buffer in call.inputs + call.outputs]
