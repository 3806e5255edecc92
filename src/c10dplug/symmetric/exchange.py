"""One call of an operator: the signals with which its ranks keep in step."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import torch

from c10dplug.derive.arithmetic import COMBINE_ALIKE, flushes_denormals, keeping_denormals
from c10dplug.hookspec import ReduceOp
from c10dplug.signatures import Call
from c10dplug.symmetric.meeting import Meeting

_HALVES = torch.float16, torch.bfloat16
_add = COMBINE_ALIKE[ReduceOp.SUM]


def operator_call(name: str, input: torch.Tensor, count: int, *layout: object) -> Call:
    return name, count, input.dtype, None, None, zlib.crc32(repr(layout).encode()) if any(layout) else 0


class Exchange:
    """A context manager. It ends when all ranks are done with each other's memory.

    Its body has to take a signal from every peer. Each has then announced its call, and cannot announce another before
    the closing barrier. So that is when the calls are compared.
    """

    def __init__(self, call: Call, meeting: Meeting) -> None:
        self._call, self._name, self._signals, self._row = call, call[0], meeting.signals, meeting.own_row
        self._turn = meeting.turn
        self.peers = meeting.signals.peers

    def __enter__(self) -> Exchange:
        self._signals.check_open(self._name)
        if not self._turn.acquire(blocking=False):  # Other ranks may have let the two threads pass in turn.
            error = RuntimeError(f"{self._name}: another thread is in an operator on the same symmetric memory")
            self._signals.give_up(self._name, error)
            raise error
        try:
            self._signals.announce(self._call)
        except BaseException:
            self._turn.release()
            raise
        return self

    def offer(self, peer: int) -> None:
        """Tell a peer that it may read this rank's memory."""
        self._signals.put(self._name, peer, self._row)

    def take(self, peer: int) -> None:
        self._signals.wait(self._name, peer, self._row)

    def meet(self) -> None:
        self._signals.barrier(self._name, self._row)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._signals.compare(self._call)
                self.meet()
        except BaseException as raised:
            error = raised
            raise
        finally:
            if error is not None:
                self._signals.give_up(self._name, error)
            self._turn.release()


def add_up(parts: Sequence[torch.Tensor], out: torch.Tensor) -> torch.Tensor:
    """In rank order, so that every rank gets the same bits, and with one rounding to a 16-bit float.

    `out` may be one of the parts.
    """
    if len(parts) == 1:
        return out.copy_(parts[0])
    if flushes_denormals():
        with keeping_denormals():
            return add_up(parts, out)
    if len(parts) == 2:
        return _add(parts[0], parts[1], out=out)
    if out.dtype in _HALVES:
        total = parts[0].float()
        _add(total, parts[1], out=total)
    else:
        total = _add(parts[0], parts[1], out=torch.empty_like(out) if any(part is out for part in parts[2:]) else out)
    for part in parts[2:-1]:
        _add(total, part, out=total)
    return _add(total, parts[-1], out=out)
