"""Signals, with CUDA's layout: a rank's pad has a row of 32-bit words for each channel, with a word for each sender.

The sender waits for 0 and writes, and the receiver waits for that and writes 0. So a word has one writer at a time.
A pad's last words hold the signature of the operator that its rank is in.

A signal vouches for its sender's memory, which an error gives back to the program. So a rank that fails withdraws its
signals first, and a late peer waits in vain. Those of a barrier that it has passed stay: a slower peer needs them.
"""

from __future__ import annotations

import ctypes
import os
import struct
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from c10dplug.liveness import Process
from c10dplug.runtime.group import Group
from c10dplug.runtime.health import Health, Phase, summary
from c10dplug.runtime.process.threads import naps
from c10dplug.signatures import SIGNATURE_BYTES, Call, Disagreement, made_on_stream, signature_of
from c10dplug.symmetric import blocks, ordering

SIGNATURE_WORDS = SIGNATURE_BYTES // 4
_SIGNATURE = struct.Struct(f"{SIGNATURE_WORDS}i")
_SPIN_SECONDS = 0.0002  # The shortest sleep takes a third of this.
_LONGEST_NAP_SECONDS = 0.001
_LOOK_SECONDS = 0.05


class Signals:
    """`row` is the index of a channel's first word. `seconds` of 0 stands for the group's timeout."""

    def __init__(self, group: Group) -> None:
        # A meeting outlives its group and must not keep it, but still raises its errors.
        self._group, self._health = weakref.proxy(group), group.health
        self._rank, size = group.context.rank, group.context.size
        #: Each rank starts with another, so that they do not all read the same one's memory at once.
        self.peers = [(self._rank + step) % size for step in range(1, size)]
        self._open_rows: set[int] = set()  # Those with a signal of this rank's since their last barrier.

    def put(self, what: str, peer: int, row: int, seconds: float = 0) -> None:
        raise NotImplementedError

    def wait(self, what: str, peer: int, row: int, seconds: float = 0) -> None:
        raise NotImplementedError

    def announce(self, call: Call) -> None:
        raise NotImplementedError

    def compare(self, call: Call) -> None:
        """Fail the group unless every peer has announced this call."""
        raise NotImplementedError

    def barrier(self, what: str, row: int, seconds: float = 0) -> None:
        self.check_open(what)
        try:
            for peer in self.peers:
                self.put(what, peer, row, seconds)
            for peer in self.peers:
                self.wait(what, peer, row, seconds)
        except BaseException as error:
            self.give_up(what, error)
            raise
        self._open_rows.discard(row)

    def give_up(self, what: str, error: BaseException) -> None:
        """An exchange was cut short, as by Ctrl-C. A later one would take its signals, and end too early."""
        self.withdraw()
        self._health.give_up(f"{what} raised {summary(error)}")

    def withdraw(self) -> None:
        """Take down the signals that peers have not yet seen, where the host can."""

    def check_open(self, what: str) -> None:
        if self._health.phase is not Phase.OPEN:
            self.withdraw()  # The thread that saw the failure may not have got that far.
            raise self._health.error_for(what)


class HostSignals(Signals):
    """The calling thread reads and writes the words, which is right if a kernel has finished when its call returns."""

    def __init__(self, group: Group, pads: Sequence[blocks.Storage], words: int, members: Sequence[Process]) -> None:
        super().__init__(group)
        self._pads, self._members, self._fence = pads, members, ordering.fence_for()
        self._words = [_words_of(pad, words) for pad in pads]
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._spin_seconds = _SPIN_SECONDS if len(pads) <= cores else 0.0
        _withdraw_on_failure(self, group.health)

    def put(self, what: str, peer: int, row: int, seconds: float = 0) -> None:
        self.check_open(what)
        words, index = self._words[peer], row + self._rank
        if words[index]:
            self._await(what, peer, words, index, False, seconds)
        self._fence()  # What this rank has read and written comes before the signal.
        self._open_rows.add(row)
        words[index] = 1

    def wait(self, what: str, peer: int, row: int, seconds: float = 0) -> None:
        self.check_open(what)
        words, index = self._words[self._rank], row + peer
        while not words[index]:
            self._await(what, peer, words, index, True, seconds)
        self._fence()  # What it reads and writes next comes after.
        words[index] = 0

    def announce(self, call: Call) -> None:
        self._words[self._rank][-SIGNATURE_WORDS:] = _SIGNATURE.unpack(signature_of(call))

    def compare(self, call: Call) -> None:
        announced = [words[-SIGNATURE_WORDS:] for words in self._words]
        if announced.count(announced[0]) < len(announced):
            signatures = (_SIGNATURE.pack(*each) for each in announced)
            error = Disagreement(dict(zip(self._group.context.global_ranks, signatures, strict=True)))
            self._health.report(str(error), error)
            raise self._health.error_for(call[0])

    def withdraw(self) -> None:
        for row in self._open_rows.copy():
            for peer in self.peers:
                self._words[peer][row + self._rank] = 0
        self._fence()

    def _await(self, what: str, peer: int, words: Any, index: int, until_set: bool, seconds: float) -> None:
        start = time.monotonic()
        while time.monotonic() - start < self._spin_seconds:
            if bool(words[index]) is until_set:
                return
        pauses, next_look = naps(_LONGEST_NAP_SECONDS), start + min(seconds or _LOOK_SECONDS, _LOOK_SECONDS)
        while bool(words[index]) is not until_set:
            self.check_open(what)
            if (now := time.monotonic()) < next_look:
                time.sleep(next(pauses))
                continue
            next_look, group = now + _LOOK_SECONDS, self._group
            group.failure()
            limit, name = seconds or group.timeout, f"rank {group.context.global_ranks[peer]}"
            has_died = self._members[peer].has_died()
            if bool(words[index]) is until_set:  # It may have signalled, and then left.
                return
            if has_died:
                self._health.report(f"{name} has died or left")
            elif now - start > limit:
                awaited = "a signal from" if until_set else "the last signal to be taken by"
                self._health.time_out(f"{what} timed out after {limit:g} s, waiting for {awaited} {name}")


_watched = weakref.WeakKeyDictionary[Health, weakref.WeakValueDictionary[int, Signals]]()


def _withdraw_on_failure(signals: Signals, health: Health) -> None:
    """One listener serves a group, which may outlive any number of meetings."""
    if (everyone := _watched.get(health)) is None:
        everyone = _watched[health] = weakref.WeakValueDictionary()
        health.listen(lambda failure: _withdraw_all(everyone))
    everyone[id(signals)] = signals


def _withdraw_all(everyone: weakref.WeakValueDictionary[int, Signals]) -> None:
    for reference in everyone.valuerefs():  # A copy, since another thread may be adding one.
        if (signals := reference()) is not None:
            signals.withdraw()


class _DeviceWords:
    def __init__(self, words: torch.Tensor) -> None:
        self._words = words

    def __getitem__(self, index: int | slice) -> Any:
        return self._words[index].tolist()

    def __setitem__(self, index: int | slice, value: Any) -> None:
        self._words[index].copy_(torch.tensor(value, dtype=torch.int32, device="cpu"))


def _words_of(pad: blocks.Storage, count: int) -> Any:
    if pad.device.type == "cpu":
        return (ctypes.c_int32 * count).from_address(pad.data_ptr())
    return _DeviceWords(blocks.over(pad, torch.int32, 0, (count,)))


class StreamSignals(Signals):
    """The plugin enqueues each, as an operation that the group times like any other."""

    def __init__(self, group: Group, pads: Sequence[blocks.Storage], words: int) -> None:
        super().__init__(group)
        self._pads = pads
        self._announced = [blocks.over(pad, torch.uint8, 0, (4 * words,))[-SIGNATURE_BYTES:] for pad in pads]

    def put(self, what: str, peer: int, row: int, seconds: float = 0) -> None:
        self._enqueue("put_signal", self._pads[peer], row + self._rank, seconds)

    def wait(self, what: str, peer: int, row: int, seconds: float = 0) -> None:
        self._enqueue("wait_signal", self._pads[self._rank], row + peer, seconds)

    def announce(self, call: Call) -> None:
        own = self._announced[self._rank]
        own.copy_(made_on_stream(signature_of(call), own.device))

    def compare(self, call: Call) -> None:
        rows = self._announced[0].new_empty(len(self._pads), SIGNATURE_BYTES)
        for row, signature in zip(rows, self._announced, strict=True):
            row.copy_(signature)
        self._group.compare(call, rows)

    def _enqueue(self, hook: str, pad: blocks.Storage, index: int, seconds: float) -> None:
        self.check_open(hook)
        self._group.signal(hook, blocks.over(pad, torch.int32, index, (1,)), seconds or None)
