"""The rendezvous of one allocation in one group, and what it leaves on each rank."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from c10dplug.liveness import Process, own_place
from c10dplug.runtime.group import Group
from c10dplug.runtime.health import summary
from c10dplug.runtime.process.signals import held
from c10dplug.symmetric import blocks
from c10dplug.symmetric.signalling import SIGNATURE_WORDS, HostSignals, Signals, StreamSignals

WORD_BYTES = 4


class Meeting:
    """Owns the mappings of the peers' blocks, and every rank's pad.

    It does not refer to this rank's block, whose last tensor thus frees them all. Each meeting has new pads, so groups
    that share an allocation cannot take each other's signals, and a failed group leaves none for its successor.
    """

    @held
    def __init__(self, group: Group, own: blocks.Storage, token: bytes, nbytes: int, pad_bytes: int) -> None:
        self.rank, self.size, self.health = group.context.rank, group.context.size, group.health
        self.nbytes, self.pad_bytes, self.device = nbytes, pad_bytes, own.device
        #: The row of the operators. It lies behind the program's channels, and the signature of a call behind it.
        self.own_row = -(-pad_bytes // WORD_BYTES)
        #: Held by the operator that is using that row.
        self.turn = threading.Lock()
        self.pads: list[blocks.Storage] = []
        self._blocks: dict[int, blocks.Storage] = {}
        self._flat: dict[torch.dtype, dict[int, torch.Tensor]] = {}
        with torch.inference_mode(False):  # What is kept will be written to outside it too.
            cards = _on_every_rank(group, self.device, lambda: self._introduce(group, token))
            self._check_sizes(group, cards)
            # Nobody lets go of its block, or signals, before all have mapped it.
            _on_every_rank(group, self.device, lambda: self._attach(group, cards))

    @property
    def _pad_words(self) -> int:
        return self.own_row + self.size + SIGNATURE_WORDS

    def _introduce(self, group: Group, token: bytes) -> dict[str, Any]:
        pad, pad_token = blocks.allocate(group.variant, self._pad_words * WORD_BYTES, self.device)
        blocks.over(pad, torch.int32, 0, (self._pad_words,)).zero_()
        self.pads = [pad] * self.size
        sizes = {"allocation": self.nbytes, "signal pad": self.pad_bytes}
        return {"sizes": sizes, "block": token.hex(), "pad": pad_token.hex(), "process": (own_place(), os.getpid())}

    def _check_sizes(self, group: Group, cards: Sequence[dict[str, Any]]) -> None:
        for what in cards[0]["sizes"]:
            sizes = {rank: card["sizes"][what] for rank, card in zip(group.context.global_ranks, cards, strict=True)}
            if len({*sizes.values()}) > 1:
                found = ", ".join(f"{size} on rank {rank}" for rank, size in sizes.items())
                raise RuntimeError(f"{group.name}: rendezvous: the {what} differs in size. Its bytes are {found}")

    def _attach(self, group: Group, cards: Sequence[dict[str, Any]]) -> None:
        def attach(token: str, nbytes: int) -> blocks.Storage:
            return blocks.attach(group.variant, bytes.fromhex(token), nbytes, self.device)

        for peer, card in enumerate(cards):
            if peer != self.rank:
                self._blocks[peer] = attach(card["block"], self.nbytes)
                self.pads[peer] = attach(card["pad"], self._pad_words * WORD_BYTES)
        self.signals: Signals = (
            StreamSignals(group, self.pads, self._pad_words)
            if group.info.streams
            else HostSignals(group, self.pads, self._pad_words, [Process(*card["process"]) for card in cards])
        )

    def block(self, rank: int, own: blocks.Storage) -> blocks.Storage:
        return self._blocks.get(rank, own)

    def beside(self, mine: torch.Tensor) -> list[torch.Tensor]:
        """Return, by rank, the same part of each block as a flat tensor is of this rank's."""
        if (whole := self._flat.get(mine.dtype)) is None:
            sizes = (self.nbytes // mine.itemsize,)
            with torch.inference_mode(False):
                whole = {peer: blocks.over(block, mine.dtype, 0, sizes) for peer, block in self._blocks.items()}
            self._flat[mine.dtype] = whole
        part = slice(start := int(mine.storage_offset()), start + mine.numel())
        return [mine if rank == self.rank else whole[rank][part] for rank in range(self.size)]


def _on_every_rank(group: Group, device: torch.device, step: Callable[[], object]) -> list[Any]:
    """Return each rank's result of the step. If it raises on one, all raise, and the group stays usable."""
    try:
        outcome = {"result": step()}
    except Exception as error:
        _gather_json(group, device, {"error": summary(error)})
        raise
    outcomes = _gather_json(group, device, outcome)
    for rank, theirs in zip(group.context.global_ranks, outcomes, strict=True):
        if "error" in theirs:
            raise RuntimeError(f"{group.name}: rendezvous failed on rank {rank}: {theirs['error']}")
    return [theirs["result"] for theirs in outcomes]


def _gather_json(group: Group, device: torch.device, value: object) -> list[Any]:
    def gather(values: Sequence[int], dtype: torch.dtype) -> list[list[int]]:
        mine = torch.tensor(values, dtype=dtype, device="cpu").to(device)
        everyone = mine.new_empty(group.context.size * len(values))
        group.all_gather(everyone, mine)
        rows = everyone.cpu().view(group.context.size, -1).tolist()
        if group.health.failure is not None:  # With streams, only now is it known.
            raise group.error_for("rendezvous")
        return rows

    text = json.dumps(value).encode()
    (longest,) = max(gather([len(text)], torch.int64))
    return [json.loads(bytes(row)) for row in gather(list(text.ljust(longest)), torch.uint8)]
