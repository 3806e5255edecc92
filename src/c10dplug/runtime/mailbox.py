"""Messages from a rank to itself, which few libraries can carry."""

from __future__ import annotations

import threading
from collections import defaultdict, deque

import torch

from c10dplug.derive.collectives import as_bytes
from c10dplug.derive.wire import Message


class Mailbox:
    def __init__(self, rank: int, *, blocks: bool) -> None:
        self._rank, self._blocks = rank, blocks
        self._changed = threading.Condition()
        self._sent: defaultdict[int, deque[torch.Tensor]] = defaultdict(deque)
        self._closed = False

    def post(self, message: Message) -> _Delivery:
        if message.outgoing:
            with self._changed:
                self._sent[message.tag].append(as_bytes(message.tensor).clone())
                self._changed.notify_all()
        return _Delivery(self, message)

    def receive(self, message: Message) -> None:
        with self._changed:
            while not self._sent[message.tag]:
                if self._closed or not self._blocks:
                    raise RuntimeError(f"rank {self._rank} receives from itself what it has not sent")
                self._changed.wait()
            data = self._sent[message.tag].popleft()
        if data.nbytes != message.tensor.nbytes:
            raise ValueError(f"rank {self._rank} sent itself {data.nbytes} bytes, and expects {message.tensor.nbytes}")
        as_bytes(message.tensor).copy_(data)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


class _Delivery:
    def __init__(self, mailbox: Mailbox, message: Message) -> None:
        self._mailbox, self._message = mailbox, message

    def wait(self) -> None:
        if not self._message.outgoing:
            self._mailbox.receive(self._message)
