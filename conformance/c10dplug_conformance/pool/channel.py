"""Messages between the suite's processes, as JSON over ``multiprocessing.connection``. Nothing is pickled."""

from __future__ import annotations

import contextlib
import json
import secrets
import socket
import struct
import threading
import time
from collections.abc import Iterator, Mapping
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from typing import Any

from ..errors import CannotRunError

Message = dict[str, Any]

_CONNECT_SECONDS = 60
_GREETING_SECONDS = 10
#: A sender that stops for this long in the middle of a message counts as gone.
_STALL_SECONDS = 30
_LONGEST_POLL_SECONDS = 2**31 // 1000
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}
#: Before Python 3.12, a malformed challenge fails an assertion.
_HANDSHAKE_ERRORS = AuthenticationError, AssertionError, EOFError, OSError


class Channel:
    """Any thread may send. One thread at a time may receive."""

    def __init__(self, connected: socket.socket) -> None:
        """It takes over the socket."""
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _STALL_SECONDS, 0))
        self.connection: Connection[Any, Any] = Connection(connected.detach())
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, kind: str, /, **fields: Any) -> None:
        encoded = json.dumps({"type": kind, **fields}).encode()
        with self._sending:
            self.connection.send_bytes(encoded)

    def answer(self, request: Message, /, **fields: Any) -> None:
        """Reply to what a ``Requester`` sent."""
        self.send("reply", number=request["number"], **fields)

    def receive(self, timeout: float | None = None) -> Message | None:
        """The next message, or None if none came in time. Raises EOFError once the other end is gone."""
        if not readable([self], timeout):
            return None
        try:
            encoded = self.connection.recv_bytes()
        except OSError as error:
            raise EOFError from error
        return json.loads(encoded)

    def close(self) -> None:
        self.connection.close()


def channel_pair() -> tuple[Channel, Channel]:
    one, other = socket.socketpair()
    return Channel(one), Channel(other)


def readable(channels: list[Channel], timeout: float | None) -> list[Channel]:
    """The channels on which a message, or the end of the stream, arrives in time."""
    is_finite = timeout is not None and timeout < _LONGEST_POLL_SECONDS
    ready = wait([channel.connection for channel in channels], timeout if is_finite else None)
    return [channel for channel in channels if channel.connection in ready]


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
                connected, (address, _) = self._listener.accept()
            except TimeoutError:
                break
            # A stray client is dropped.
            with contextlib.suppress(*_HANDSHAKE_ERRORS), _handshake(connected, _GREETING_SECONDS) as channel:
                deliver_challenge(channel.connection, self._secret.encode())
                answer_challenge(channel.connection, self._secret.encode())
                return channel, address, json.loads(channel.connection.recv_bytes())
        return None

    def close(self) -> None:
        self._listener.close()


def connect(address: str, port: int, secret: str, greeting: Mapping[str, Any]) -> Channel:
    """Returns once the driver has admitted it. Raises OSError."""
    connected = socket.create_connection((address, port), _CONNECT_SECONDS)
    connected.settimeout(None)
    # A case may take long, so only a host that has vanished ends the wait for the next request.
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    try:
        with _handshake(connected, _CONNECT_SECONDS) as channel:
            channel.connection.poll(None)  # The driver may be admitting others.
            answer_challenge(channel.connection, secret.encode())
            deliver_challenge(channel.connection, secret.encode())
            channel.send("greeting", **greeting)
    except _HANDSHAKE_ERRORS as error:
        raise ConnectionError(f"the handshake failed with {error!r}") from None
    return channel


@contextlib.contextmanager
def _handshake(connected: socket.socket, seconds: float) -> Iterator[Channel]:
    """The challenges have no deadline of their own, and nor have ``Listener`` and ``Client``."""

    def hang_up() -> None:
        with contextlib.suppress(OSError):
            connected.shutdown(socket.SHUT_RDWR)

    with connected:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        channel, timer = Channel(connected.dup()), threading.Timer(seconds, hang_up)
        timer.start()
        try:
            yield channel
        except BaseException:
            channel.close()
            raise
        finally:
            timer.cancel()
            timer.join()
