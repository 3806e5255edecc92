"""The channel between the suite's processes: its deadlines, and whom it lets in."""

import contextlib
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from c10dplug_conformance.pool import channel


@pytest.fixture
def door():
    with contextlib.closing(channel.Door("127.0.0.1")) as opened:
        yield opened


def expect_admission(door, admitting):
    with contextlib.closing(channel.connect(*door.invitation, {"rank": 3})) as visitor:
        admitted, address, greeting = admitting.result()
        with contextlib.closing(admitted):
            assert (address, greeting["rank"]) == ("127.0.0.1", 3)
            assert visitor.receive(0) is None
            admitted.send("post", value="ü")
            assert visitor.receive(30) == {"type": "post", "value": "ü"}
        with pytest.raises(EOFError):
            visitor.receive(30)


def test_a_wrong_secret_is_turned_away(door):
    address, port, _ = door.invitation
    with ThreadPoolExecutor(1) as thread:
        admitting = thread.submit(door.admit, 60)
        with pytest.raises(ConnectionError, match="AuthenticationError"):
            channel.connect(address, port, "another secret", {"rank": 0})
        expect_admission(door, admitting)


@pytest.mark.parametrize("sent", [b"", b"\0\0", b"GET / HTTP/1.1\r\n\r\n"])
def test_a_stray_client_does_not_keep_the_next_one_out(sent, door, monkeypatch):
    monkeypatch.setattr(channel, "_GREETING_SECONDS", 2)
    with socket.create_connection(door.invitation[:2]) as stray, ThreadPoolExecutor(1) as thread:
        stray.sendall(sent)
        expect_admission(door, thread.submit(door.admit, 60))


def test_connecting_gives_up_if_nobody_admits(door, monkeypatch):
    monkeypatch.setattr(channel, "_CONNECT_SECONDS", 1)
    with pytest.raises(ConnectionError, match="the handshake failed"):
        channel.connect(*door.invitation, {})


def test_a_sender_that_stops_inside_a_message_counts_as_gone(monkeypatch):
    monkeypatch.setattr(channel, "_STALL_SECONDS", 1)
    sender, receiver = channel.channel_pair()
    with contextlib.closing(sender), contextlib.closing(receiver):
        os.write(sender.fileno(), struct.pack("!i", 100) + b"{")
        with pytest.raises(EOFError):
            receiver.receive(0)
