"""Messages over a stream socket, as one JSON object per line."""

from __future__ import annotations

import contextlib
import json
import select
import socket
import threading
import time
from typing import Any

Message = dict[str, Any]


class Channel:
    """Any thread may send. One thread at a time may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._unread = bytearray()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, kind: str, /, **fields: Any) -> None:
        line = json.dumps({"type": kind, **fields}).encode() + b"\n"
        with self._sending:
            self._socket.sendall(line)

    def answer(self, request: Message, /, **fields: Any) -> None:
        """Reply to what a ``Requester`` sent."""
        self.send("reply", number=request["number"], **fields)

    def receive(self, timeout: float | None = None) -> Message | None:
        """The next message, or None if none came in time. Raises EOFError once the other end is gone."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while (end := self._unread.find(b"\n")) < 0:
            if deadline is not None and not readable([self], deadline - time.monotonic()):
                return None
            try:
                chunk = self._socket.recv(1 << 16)
            except ConnectionError:
                chunk = b""
            if not chunk:
                raise EOFError
            self._unread += chunk
        message = json.loads(self._unread[:end])
        del self._unread[: end + 1]
        return message

    def close(self) -> None:
        self._socket.close()


class Requester:
    """Asks over a channel. Requests are numbered, because an interrupt leaves the previous reply unread."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._number = 0

    def send(self, kind: str, /, **fields: Any) -> None:
        self._number += 1
        with contextlib.suppress(OSError):  # No reply will come.
            self._channel.send(kind, number=self._number, **fields)

    def reply(self, timeout: float) -> Message | None:
        """The reply to the last request, or None if the other end is gone or silent."""
        with contextlib.suppress(EOFError, OSError):
            while reply := self._channel.receive(timeout):
                if reply["number"] == self._number:
                    return reply
        return None

    def close(self) -> None:
        self._channel.close()


def readable(channels: list[Channel], timeout: float) -> list[Channel]:
    """The channels on which new bytes, or the end of the stream, arrive in time."""
    poller = select.poll()
    for channel in channels:
        poller.register(channel, select.POLLIN)
    ready = dict(poller.poll(max(timeout, 0) * 1000))
    return [channel for channel in channels if channel.fileno() in ready]
