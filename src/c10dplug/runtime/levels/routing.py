"""The way of a message through two levels, and the host memory that a device's tensors pass on that way."""

from __future__ import annotations

import functools

import torch

from c10dplug.derive.layout import Layout
from c10dplug.derive.two_level import MOST_LANE_BYTES, Staging
from c10dplug.derive.wire import Staged, Transfers
from c10dplug.runtime.levels.level import Level, Transfer

_LEAST_PIECE_BYTES = 64 * 1024


class ThroughHost(Staging):
    def room(self, like: torch.Tensor, numel: int) -> torch.Tensor:
        return torch.empty(numel, dtype=like.dtype, device="cpu", pin_memory=_has_pinned_memory(like.device.type))

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.room(tensor, tensor.numel())


@functools.cache
def _has_pinned_memory(device_type: str) -> bool:
    try:
        return torch.empty(1, device="cpu", pin_memory=True).is_pinned()
    except RuntimeError:
        return False


class Router:
    """A wire among all of a group's ranks, and the user's messages."""

    def __init__(self, layout: Layout, within: Level | None, between: Level, staging: ThroughHost | None) -> None:
        """Without `within`, the level between hosts carries everything."""
        self.rank, self.size = between.rank, between.size
        self._within, self._between, self._staging = within, between, staging
        self._positions = {rank: position for position, rank in enumerate(layout.neighbours) if within}

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        """Every rank does its host's part first, so the two parts cannot wait for each other."""
        positions, both = self._positions, (sends, receives)
        near = [[(tensor, positions[peer]) for tensor, peer in each if peer in positions] for each in both]
        far = [[(tensor, peer) for tensor, peer in each if peer not in positions] for each in both]
        if self._within and any(near):
            self._within.exchange(*near)
        if self._staging:
            self._exchange_in_pieces(self._staging, *far)
        else:
            self._between.exchange(*far)

    def _exchange_in_pieces(self, staging: ThroughHost, sends: Transfers, receives: Transfers) -> None:
        """A transfer ends with a short piece, which may be empty. So ranks that disagree on its length find out."""
        piece_bytes = max(_LEAST_PIECE_BYTES, MOST_LANE_BYTES // self.size)

        def cut(transfers: Transfers) -> tuple[Transfers, Transfers]:
            lengths = [(tensor, peer, piece_bytes // tensor.itemsize) for tensor, peer in transfers]
            rest = [(tensor[length:], peer) for tensor, peer, length in lengths if len(tensor) >= length]
            return [(tensor[:length], peer) for tensor, peer, length in lengths], rest

        while sends or receives:
            (leaving, sends), (arriving, receives) = cut(sends), cut(receives)
            rooms = [(staging.stand_in(piece), peer) for piece, peer in arriving]
            self._between.compare_again()
            self._between.exchange([(staging.of(piece), peer) for piece, peer in leaving], rooms)
            for (piece, _), (room, _) in zip(arriving, rooms, strict=True):
                piece.copy_(room)

    def post(self, message: Staged) -> Transfer:
        level, message = self._route(message)
        return level.post(message)

    def transfer(self, message: Staged) -> None:
        level, message = self._route(message)
        if level is self._within or self._staging is None:
            return level.transfer(message)
        level.compare(message)  # Or a piece could be left half filled, or go to the next receive.
        for piece in message.tensor.split(MOST_LANE_BYTES // message.tensor.itemsize):
            on_host = self._staging.of(piece) if message.outgoing else self._staging.stand_in(piece)
            level.transfer(message._replace(tensor=on_host))
            if not message.outgoing:
                piece.copy_(on_host)

    def _route(self, message: Staged) -> tuple[Level, Staged]:
        if self._within and message.peer in self._positions:
            return self._within, message._replace(peer=self._positions[message.peer])
        return self._between, message
