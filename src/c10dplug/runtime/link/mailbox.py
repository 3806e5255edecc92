"""Messages from a rank to itself, which few libraries can carry."""

from __future__ import annotations

import threading
from collections import deque

import torch

from c10dplug.derive.wire import Staged, as_bytes


class Mailbox:
    """Matches sends and receives of one tag in the order posted, whichever order they are waited for in."""

    def __init__(self, rank: int, *, blocks: bool) -> None:
        self._rank, self._blocks = rank, blocks
        self._changed = threading.Condition()
        self._unmatched: dict[int, deque[Delivery]] = {}  # Of one tag, either all are sends or all are receives.
        self._closed = False

    def post(self, message: Staged) -> Delivery:
        delivery = Delivery(self, message)
        with self._changed:
            waiting = self._unmatched.setdefault(message.tag, deque())
            if not waiting or waiting[0].outgoing == message.outgoing:
                waiting.append(delivery)
                return delivery
            partner = waiting.popleft()
            if not waiting:
                del self._unmatched[message.tag]
            send, receive = (delivery, partner) if message.outgoing else (partner, delivery)
            receive.sent, receive.data = send.signature, send.data
            self._changed.notify_all()
        return delivery

    def is_ready(self, delivery: Delivery, seconds: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: delivery.data is not None or self._closed, seconds)

    def receive(self, delivery: Delivery, target: torch.Tensor) -> None:
        self.is_ready(delivery, None if self._blocks else 0)
        data = delivery.data
        if data is None:
            raise RuntimeError(f"rank {self._rank} receives from itself what it has not sent")
        if data.nbytes != target.nbytes:
            raise ValueError(f"rank {self._rank} sent itself {data.nbytes} bytes, and expects {target.nbytes}")
        if delivery.sent != delivery.signature:
            raise ValueError(f"rank {self._rank} sent itself another dtype than it expects")
        as_bytes(target).copy_(data)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._unmatched.clear()
            self._changed.notify_all()


class Delivery:
    """The handle of one send or receive."""

    def __init__(self, mailbox: Mailbox, message: Staged) -> None:
        self._mailbox, self.outgoing = mailbox, message.outgoing
        self.signature = self.sent = message.signature
        self.data = as_bytes(message.tensor).clone() if message.outgoing else None
        self._target = None if message.outgoing else message.tensor

    def wait(self) -> None:
        if self._target is not None:
            self._mailbox.receive(self, self._target)
