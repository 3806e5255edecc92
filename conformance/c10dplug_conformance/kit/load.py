"""Work that keeps a stream busy while the host goes on. It is plain copies, which every device has."""

from __future__ import annotations

import functools
import math
import time

import torch

_SECONDS = 0.02
#: Few long copies leave the host free, and stay well within a launch queue.
_COPY_SECONDS, _MOST_COPIES = 0.001, 400
_SIZES = [2**power for power in range(20, 28)]


class Load:
    """Sized for its device when it is made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        #: False on a device whose copies hold the host.
        self.leaves_host_free = False
        for size in _SIZES:
            self._source, self._target = torch.zeros(2, size, dtype=torch.uint8, device=device)
            if (seconds := self._time_a_copy(2)) >= _COPY_SECONDS:
                break
        # So few copies were mostly the time to wake the host.
        self._copies = _copies_for(self._time_a_copy(_copies_for(seconds)))

    def _time_a_copy(self, copies: int) -> float:
        """The best of several, since a delay would make the load too short."""
        stream, times = torch.accelerator.current_stream(self._device), []
        for _ in range(3):
            began = time.perf_counter()
            self._queue(copies)
            self.leaves_host_free |= not stream.record_event().query()
            stream.synchronize()
            times.append(time.perf_counter() - began)
        return min(times) / copies

    def _queue(self, copies: int) -> None:
        for _ in range(copies):
            self._target.copy_(self._source)

    def start(self, times: int) -> torch.Event:
        """Queue it on the current stream, that many times over. The event marks its middle."""
        half = math.ceil(min(self._copies * times, _MOST_COPIES) / 2)
        self._queue(half)
        middle = torch.accelerator.current_stream(self._device).record_event()
        self._queue(half)
        return middle


def _copies_for(seconds_each: float) -> int:
    return min(math.ceil(_SECONDS / seconds_each), _MOST_COPIES)


@functools.cache
def load_for(device: torch.device) -> Load:
    with torch.inference_mode(False):  # It outlives the case that first needs it.
        return Load(device)
