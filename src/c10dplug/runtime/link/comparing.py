"""Signatures as tensors, for derivations that cannot put them in an envelope."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from c10dplug.devices import accelerator_of
from c10dplug.runtime.operation import Operation
from c10dplug.signatures import SIGNATURE_BYTES, Disagreement, signature_of


class Comparison:
    """With streams the host must not wait, so what arrives is read only when the operation has run."""

    def __init__(self, streams: bool, rank: int, global_ranks: Sequence[int]) -> None:
        self._streams, self._rank, self._global_ranks = streams, rank, global_ranks

    def _signature(self, operation: Operation) -> bytes:
        return signature_of(operation.call, 0 if self._streams else operation.sequence)  # A graph repeats its call.

    def own(self, operation: Operation, device: torch.device) -> torch.Tensor:
        signature = self._signature(operation)
        if not self._streams:
            return torch.frombuffer(bytearray(signature), dtype=torch.uint8).to(device)
        words = torch.empty(SIGNATURE_BYTES // 8, dtype=torch.int64, device=device)
        for word, value in zip(words.split(1), memoryview(signature).cast("q"), strict=True):
            word.fill_(value)  # A copy from the host would wait for the stream, and could not be captured.
        return words.view(torch.uint8)

    def compare(self, operation: Operation, rows: torch.Tensor, peers: Sequence[int]) -> None:
        """`rows` has the signature of each of `peers`."""
        mine = self._signature(operation)
        if not self._streams:
            self._check(rows, peers, mine)
        elif not rows.is_cuda:  # Other devices may lack pinned memory, without which a copy waits for the stream.
            kept = rows.new_empty(rows.shape).copy_(rows)
            operation.checks += (functools.partial(self._fetch_and_check, kept, peers, mine),)
        elif not torch.cuda.is_current_stream_capturing():
            pinned = torch.empty(rows.shape, dtype=rows.dtype, device="cpu", pin_memory=True)
            operation.checks += (functools.partial(self._check, pinned.copy_(rows, non_blocking=True), peers, mine),)

    def _fetch_and_check(self, rows: torch.Tensor, peers: Sequence[int], mine: bytes) -> None:
        with accelerator_of(rows.device).on_stream(_idle_stream(rows.device)):
            self._check(rows, peers, mine)

    def _check(self, rows: torch.Tensor, peers: Sequence[int], mine: bytes) -> None:
        theirs = [bytes(row) for row in rows.cpu().tolist()]
        if set(theirs) != {mine}:
            ranks = [self._global_ranks[rank] for rank in (*peers, self._rank)]
            raise Disagreement(dict(zip(ranks, (*theirs, mine), strict=True)))


@functools.cache
def _idle_stream(device: torch.device) -> torch.Stream:
    """The current one may be waiting for a later collective."""
    return torch.Stream(device)
