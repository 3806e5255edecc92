"""Messages over a stream socket, as one JSON object per line."""

from __future__ import annotations

import contextlib
import hmac
import json
import secrets
import select
import socket
import threading
import time
from collections.abc import Mapping
from typing import Any

from ..errors import CannotRunError

Message = dict[str, Any]

_CONNECT_SECONDS = 60
_GREETING_SECONDS = 10
_LONGEST_POLL_SECONDS = 2**31 // 1000
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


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


class Door:
    """Where the driver lets in those who know its secret."""

    def __init__(self, address: str) -> None:
        try:
            self._listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        except OSError as error:
            raise CannotRunError(
                f"cannot listen on {address}, which has to be an address of this host: {error}"
            ) from None
        self._secret = secrets.token_hex(16)
        #: The first arguments of ``connect``.
        self.invitation = *self._listener.getsockname(), self._secret

    def admit(self, seconds: float) -> tuple[Channel, str, Message] | None:
        """The next visitor's channel, address and greeting, or None if none comes in time."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._listener.settimeout(left)
            try:
                connection, (address, _) = self._listener.accept()
            except TimeoutError:
                break
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            channel = Channel(connection)
            with contextlib.suppress(EOFError, ValueError, TypeError, KeyError):  # A stray client is dropped.
                greeting = channel.receive(_GREETING_SECONDS)
                if greeting and hmac.compare_digest(greeting["secret"], self._secret):
                    return channel, address, greeting
            channel.close()
        return None

    def close(self) -> None:
        self._listener.close()


def connect(address: str, port: int, secret: str, greeting: Mapping[str, Any]) -> socket.socket:
    connection = socket.create_connection((address, port), _CONNECT_SECONDS)
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    # A case may take long, so only a host that has vanished ends the wait for the next request.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    Channel(connection).send("greeting", secret=secret, **greeting)
    return connection


def readable(channels: list[Channel], timeout: float) -> list[Channel]:
    """The channels on which new bytes, or the end of the stream, arrive in time."""
    poller = select.poll()
    for channel in channels:
        poller.register(channel, select.POLLIN)
    ready = dict(poller.poll(max(timeout, 0) * 1000 if timeout < _LONGEST_POLL_SECONDS else None))
    return [channel for channel in channels if channel.fileno() in ready]
