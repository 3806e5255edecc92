"""The batch that the calling thread has open."""

from __future__ import annotations

from typing import Any

from c10dplug.runtime.operation import Operation
from c10dplug.runtime.process.signals import flow


class Batch:
    """Operations that are only gathered. Nothing of them reaches the plugin before the batch is closed."""

    def __init__(self) -> None:
        self.operation = Operation("batch", (), ())
        self.members: list[Operation] = []
        self.work: Any = None  # The bridge's, which every member returns.


class Batches:
    """A batch belongs to the thread that opened it. A signal's handler counts as a thread of its own."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self.open: dict[object, Batch] = {}

    def current(self) -> Batch | None:
        return self.open.get(flow())

    def begin(self) -> Batch:
        if self.current() is not None:
            raise RuntimeError(f"{self._backend}: a coalescing block is open already, and they do not nest")
        batch = self.open[flow()] = Batch()
        return batch

    def take(self) -> Batch | None:
        return self.open.pop(flow(), None)
