"""The replays of the graphs that have captured a group's calls. Only those that Python launches are seen."""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial

import torch

from c10dplug.devices import Accelerator
from c10dplug.runtime.engine.fences import Fence
from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.health import Health, Phase
from c10dplug.runtime.process import captures

_FENCES_KEPT = 256  # For each stream. The oldest of them stands for all earlier replays too.


class Replays:
    """Like a call, a replay needs an open group and is followed by a fence."""

    def __init__(self, health: Health, queue: Queue) -> None:
        self._health, self._queue = health, queue
        self._fences: defaultdict[torch.Stream, deque[Fence]] = defaultdict(partial(deque, maxlen=_FENCES_KEPT))

    def follow_capture(self, accelerator: Accelerator) -> None:
        captures.surround_replays(self, partial(self._replaying, accelerator))

    @contextlib.contextmanager
    def _replaying(self, accelerator: Accelerator) -> Iterator[None]:
        if self._health.phase is not Phase.OPEN:  # The kernels of an aborted library end at once, with garbage.
            raise self._health.error_for("the replay of a graph")
        self._queue.may_replay = True
        yield
        with accelerator.selected():
            fence = Fence(accelerator, accelerator.current_stream(), False)
            fence.event.record(fence.stream)
        self._fences[fence.stream].append(fence)

    def fences(self) -> list[Fence]:
        """Return those of the replays that may be running, oldest first."""
        fences = (fence for each in self._fences.copy().values() for fence in each.copy() if not fence.is_reached)
        return sorted(fences, key=lambda fence: fence.created_at)
