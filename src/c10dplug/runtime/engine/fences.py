"""Where an operation runs on a device with streams, and where it ends."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import cache
from itertools import count
from time import monotonic
from typing import Any

import torch

from c10dplug.devices import Accelerator, on_device
from c10dplug.runtime.process.signals import held

_places = count(1)


class Fence:
    """An event after an operation, on its stream."""

    is_reached = False
    followed_at = math.inf  # When the program first put a stream of its own after it.
    place = 0  # Among the framework's operations on its stream. The last of them has none yet.

    def __init__(self, accelerator: Accelerator, stream: torch.Stream, origin: torch.Stream, captured: bool) -> None:
        self.accelerator, self.stream, self.origin, self.captured = accelerator, stream, origin, captured
        self.created_at = monotonic()
        self.followers = [stream]  # The streams that are known to come after it.
        try:
            self.event = accelerator.spare_events.pop() if accelerator.reuses_events else torch.Event(accelerator.kind)
        except IndexError:
            self.event = torch.Event(accelerator.kind)

    def __del__(self) -> None:
        if self.accelerator.reuses_events:
            self.accelerator.spare_events.append(self.event)

    def precede(self, stream: torch.Stream) -> None:
        """Order `stream` after this operation. Both are in a capture, or neither is."""
        if not self.captured:
            stream.wait_event(self.event)
            return
        with self.accelerator.on_stream(self.stream):
            is_in_this_graph = self.accelerator.is_capturing(self.stream)
        if is_in_this_graph:  # Its event may still be of an earlier graph that used the same stream.
            stream.wait_stream(self.stream)

    def order_current_stream(self) -> bool:
        """Say whether that is the stream of the call. Only then may its tensors go, as freed memory returns there."""
        current = self.accelerator.current_stream()
        self.followed_at = min(self.followed_at, monotonic())
        if current != self.stream:
            with self.accelerator.selected():  # Older releases open the current device.
                current.wait_event(self.event)
            if current not in self.followers:
                self.followers.append(current)
        return current == self.origin

    def reached(self) -> bool:
        if not self.is_reached and not self.captured:
            with self.accelerator.selected():
                self.is_reached = self.event.query()
        return self.is_reached

    @held
    def future(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Return a completed future whose consumers are ordered after the operation."""
        accelerator = self.accelerator
        if accelerator.current_index() != accelerator.index:
            with on_device(accelerator.device):
                return self.future(tensors)
        self.followed_at = min(self.followed_at, monotonic())
        future, current = _future_on(accelerator)([accelerator.device]), accelerator.current_stream()
        accelerator.set_stream(self._stream_that_ends_here() if self.place and not self.captured else self.stream)
        try:
            future.set_result(list(tensors) or _NoOutputs(accelerator.device))
        finally:
            accelerator.set_stream(current)
        return future

    def _stream_that_ends_here(self) -> torch.Stream:
        """Its own has later operations. New streams come from a pool, so each one more may be somebody else's."""
        ends = _ends_of_spare_streams(self.accelerator)
        for stream, end in ends.copy().items():  # noqa: B007
            if (end.stream == self.stream and end.place <= self.place) or end.reached():
                break
        else:
            stream = torch.Stream(self.accelerator.device)
        ends[stream] = self
        stream.wait_event(self.event)
        return stream


@cache
def _ends_of_spare_streams(accelerator: Accelerator) -> dict[torch.Stream, Fence]:
    return {}


class Lanes:
    """Gives each operation its stream. Those of one lane run in the order issued, whichever streams they come from.

    All of a group's operations share the lane None, unless the library lets its messages pass them.
    """

    def __init__(self) -> None:
        self._side_streams: dict[Accelerator, torch.Stream] = {}
        self._last: list[Fence | None] = [None, None]  # Outside a capture and inside: no event crosses that edge.
        self._others: dict[tuple[Hashable, Accelerator], Fence] = {}  # The last of each other lane.

    def enter(
        self, accelerator: Accelerator, current: torch.Stream, forks: bool, capturing: bool, lane: Hashable
    ) -> Fence:
        """Make current the stream of a new operation, which with `forks` is a side stream. `leave` has to follow."""
        if not forks:
            stream = current
        elif lane is not None:
            stream = self._stream_of(lane, accelerator)
        elif accelerator in self._side_streams:
            stream = self._side_streams[accelerator]
        else:
            stream = self._side_streams[accelerator] = torch.Stream(accelerator.device)
        fence = Fence(accelerator, stream, current, capturing)
        if not forks:
            fence.followed_at = fence.created_at
        elif accelerator.reuses_events:
            fence.event.record(current)
            stream.wait_event(fence.event)
        else:
            stream.wait_stream(current)
        if lane is None and (last := self._last[capturing]) is not None:
            last.place = next(_places)
            if current not in last.followers and stream != last.stream:
                last.precede(stream)
        if forks:
            accelerator.set_stream(stream)
        return fence

    def leave(self, fence: Fence, current: torch.Stream, lane: Hashable) -> None:
        if fence.stream is not current:
            fence.accelerator.set_stream(current)
        fence.event.record(fence.stream)
        if lane is None:
            self._last[fence.captured] = fence
        elif fence.stream is not current:
            self._others[lane, fence.accelerator] = fence

    def _stream_of(self, lane: Hashable, accelerator: Accelerator) -> torch.Stream:
        """A new lane takes over an idle one's stream, since tags are many and a device has few streams."""
        others = self._others
        if (last := others.get((lane, accelerator))) is not None:
            last.place = next(_places)
            return last.stream
        for key, last in others.items():
            if last.accelerator is accelerator and last.is_reached:
                last.place = next(_places)
                return others.pop(key).stream
        return torch.Stream(accelerator.device)


@cache
def _future_on(accelerator: Accelerator) -> Any:
    class DeviceFuture(torch._C.Future):  # type: ignore[type-arg]
        def wait(self) -> Any:
            if accelerator.current_index() == accelerator.index:
                return super().wait()
            with on_device(accelerator.device):  # Or it opens the current one, which may be another rank's.
                return super().wait()

    return DeviceFuture


class _NoOutputs(list[torch.Tensor]):
    """A future orders streams only through the tensors that it finds in its value, and it looks at attributes too."""

    def __init__(self, device: torch.device) -> None:
        self.anchor = torch.empty(1, device=device)
