"""The replays of the graphs that have captured a group's calls. Only those that Python launches are seen."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

from c10dplug.devices import Accelerator
from c10dplug.runtime.engine.fences import Fence
from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.health import Health, Phase
from c10dplug.runtime.process import captures

_WHAT = "the replay of a graph"


class Replays:
    """Like a call, a replay needs an open group and is followed by a fence."""

    def __init__(self, health: Health, queue: Queue) -> None:
        self._health, self._queue = health, queue
        self._launches: set[object] = set()  # Those that have no fence yet.
        self._fences: defaultdict[torch.Stream, deque[Fence]] = defaultdict(deque)

    def follow_capture(self, accelerator: Accelerator) -> None:
        replaying, text = weakref.WeakMethod(self._replaying), f"{self._health.backend}: {_WHAT} {self._health.where}"

        def guard() -> contextlib.AbstractContextManager[None]:
            if (method := replaying()) is None:
                raise dist.DistBackendError(f"{text} failed: the group has been shut down")
            return method(accelerator)

        captures.guard_replays(weakref.ref(self), guard)

    @contextlib.contextmanager
    def _replaying(self, accelerator: Accelerator) -> Iterator[None]:
        with self._queue.lock:
            if is_open := self._health.phase is Phase.OPEN:
                self._launches.add(launch := object())
        if not is_open:  # The kernels of an aborted library end at once, with garbage.
            raise self._health.error_for(_WHAT)
        try:
            yield
            with accelerator.selected():
                fence = Fence(accelerator, stream := accelerator.current_stream(), stream, False)
                fence.event.record(fence.stream)
            self._fences[fence.stream].append(fence)
        finally:
            self._launches.remove(launch)

    def unfinished(self) -> list[Callable[[], bool]]:
        """For each replay that may be running, return a query of whether it has got further. The oldest is first."""
        launches = [partial(self._is_launched, launch) for launch in self._launches.copy()]
        fences = [fence for each in self._fences.copy().values() for fence in each.copy() if not fence.is_reached]
        return [*(fence.reached for fence in sorted(fences, key=lambda fence: fence.created_at)), *launches]

    def _is_launched(self, launch: object) -> bool:
        return launch not in self._launches

    def has_fences(self) -> bool:
        return any(self._fences.copy().values())

    def retire_reached(self) -> float:
        """Return when the earliest of those that have now ended was launched."""
        earliest = math.inf
        for fences in self._fences.copy().values():
            while fences and fences[0].reached():
                earliest = min(earliest, fences.popleft().created_at)
        return earliest

    def give_up(self) -> None:
        self._fences.clear()

    def reset_graphs(self) -> None:
        captures.reset_graphs(weakref.ref(self))
