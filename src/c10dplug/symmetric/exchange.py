"""One call of an operator: the signals with which its ranks keep in step."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import torch

from c10dplug.derive.arithmetic import COMBINE_ALIKE, flushes_denormals, keeping_denormals
from c10dplug.hookspec import ReduceOp
from c10dplug.symmetric.meeting import Meeting

_HALVES = torch.float16, torch.bfloat16
_add = COMBINE_ALIKE[ReduceOp.SUM]


class Exchange:
    """A context manager. It ends when all ranks are done with each other's memory.

    Its signals carry a digest of the call, so ranks that disagree get an error in place of each other's garbage.
    """

    def __init__(self, name: str, meeting: Meeting, *facts: object) -> None:
        self._name, self._signals, self._row = name, meeting.signals, meeting.own_row
        self._digest = zlib.crc32(repr((name, facts)).encode()) >> 1 | 1
        self._turn = meeting.turn
        self.peers = meeting.signals.peers

    def __enter__(self) -> Exchange:
        self._signals.check_open(self._name)
        if not self._turn.acquire(blocking=False):  # Other ranks may have let the two threads pass in turn.
            error = RuntimeError(f"{self._name}: another thread is in an operator on the same symmetric memory")
            self._signals.give_up(self._name, error)
            raise error
        return self

    def offer(self, peer: int) -> None:
        """Tell a peer that it may read this rank's memory."""
        self._signals.put(self._name, peer, self._row, 0, self._digest)

    def take(self, peer: int) -> None:
        self._signals.wait(self._name, peer, self._row, 0, self._digest)

    def meet(self) -> None:
        self._signals.barrier(self._name, self._row, 0, self._digest)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self.meet()
            else:
                self._signals.give_up(self._name, error)
        finally:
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
