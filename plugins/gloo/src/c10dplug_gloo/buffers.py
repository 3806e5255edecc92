"""The memory in which an all-reduce's signature, and a small payload, travel. It is reused from call to call."""

from __future__ import annotations

import mmap
from collections import deque

import torch

from c10dplug import SIGNATURE_BYTES

SMALL_BYTES = 256 * 1024
EAGER_BYTES = SMALL_BYTES + 64  # With room for a signature.
IN_FLIGHT = 128
_MOST_SPARES_ABOVE_A_PAGE = 16


class Buffers:
    """A row for each rank: the message from each peer, and this rank's own to them.

    A row has room for the first message of any collective, since Gloo ends the process if a message is longer than its
    receive. Only the pages that a message touches take memory.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.memory = mmap.mmap(-1, size * EAGER_BYTES)
        self._start = rank * EAGER_BYTES
        self._shape: tuple[torch.dtype, int] | None = None
        self.signature = slice(self._start, self._start + SIGNATURE_BYTES)
        #: Each peer, the argument of its receive, and where its signature is in `memory`.
        self.incoming = [
            (peer, [self._view(start, EAGER_BYTES)], slice(start, start + SIGNATURE_BYTES))
            for peer, start in enumerate(range(0, size * EAGER_BYTES, EAGER_BYTES))
            if peer != rank
        ]

    def fit(self, dtype: torch.dtype, count: int) -> None:
        """Make the views for a payload of `count` elements. Only two ranks have one."""
        if self._shape == (dtype, count):
            return
        self._shape = dtype, count
        self.outgoing = [self._view(self._start, SIGNATURE_BYTES + count * dtype.itemsize)]
        if count:
            self.own_payload_address = self.outgoing[0].data_ptr() + SIGNATURE_BYTES
            self.peers_payload = self._view(EAGER_BYTES - self._start + SIGNATURE_BYTES, count, dtype)

    def _view(self, start: int, count: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return torch.frombuffer(self.memory, dtype=dtype, count=count, offset=start)


class Spares:
    """Buffers come back only from a call that has succeeded. After a failure Gloo may still write to them."""

    def __init__(self) -> None:
        self._within_a_page: deque[Buffers] = deque(maxlen=IN_FLIGHT)
        self._larger: deque[Buffers] = deque(maxlen=_MOST_SPARES_ABOVE_A_PAGE)

    def for_payload(self, nbytes: int) -> deque[Buffers]:
        return self._within_a_page if nbytes <= mmap.PAGESIZE else self._larger
