"""What derivations need from a communicator, and an order of messages that cannot deadlock."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch


class Message(NamedTuple):
    outgoing: bool
    tensor: torch.Tensor
    peer: int | None
    tag: int = 0


class Staged(NamedTuple):
    """A message as the library gets it."""

    outgoing: bool
    tensor: torch.Tensor
    peer: int | None
    tag: int
    signature: bytes


Transfers = Sequence[tuple[torch.Tensor, int]]


class Wire(Protocol):
    rank: int
    size: int

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        """Finish all the (tensor, peer) transfers. Raise if a peer is in another call."""


class Library(Protocol):
    """The native hooks of a communicator."""

    def has(self, hook: str) -> bool:
        """Say whether the plugin implements a hook."""

    def takes_signature(self, hook: str) -> bool:
        """Say whether a hook compares the ranks' calls itself."""

    def try_hook(self, name: str, *args: Any) -> bool:
        """Call a collective hook. Return False if it is missing or declines."""

    def signature_to_send(self, device: torch.device) -> torch.Tensor | None:
        """Return the signature of the user's call as bytes, but only once."""

    def compare(self, signatures: torch.Tensor) -> None:
        """Fail unless the rows, one from each rank, are all this rank's signature."""

    def then(self, step: Callable[[], object]) -> None:
        """Run a local step when the hooks called so far have finished, which may be at once."""

    def then_call(self, step: Callable[[], object]) -> None:
        """As `then`, for a step that calls the library. Inside it, `try_hook` returns when the hook has finished."""


def deadlock_free_key(message: Message | Staged, rank: int, size: int) -> tuple[int, ...]:
    """Give a message the same sort key at both its ends.

    If every rank works through its messages in one global order, the first unfinished message is at the front on both
    sides, so blocking sends cannot deadlock. Alternating along each shift lets half of a ring send at a time.
    """
    if message.peer is None:
        return (size, 0, 0, message.tag)
    source, target = (rank, message.peer) if message.outgoing else (message.peer, rank)
    shift = (target - source) % size
    if shift == 0:
        return (0, not message.outgoing, 0, message.tag)
    return (shift, source // shift % 2, source, message.tag)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    # A tensor of one element or none counts as contiguous whatever its stride, and view() would refuse it.
    return (tensor if tensor.stride(0) == 1 else tensor.as_strided((tensor.numel(),), (1,))).view(torch.uint8)
