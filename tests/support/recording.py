"""A plugin over real sockets that writes down each hook call, and that a test can make block or raise."""

import contextlib
import socket
import threading
import time

import mesh

from c10dplug import BackendInfo, hookimpl, register_plugin

calls = []
"""(hook, name of the thread) of each call in this process."""


def names():
    return [name for name, _ in calls]


def note(name):
    calls.append((name, threading.current_thread().name))


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Sockets:
    def __init__(self, context):
        self.context, self.peers = context, mesh.connect(context)

    @hookimpl
    def send(self, tensor, peer):
        note("send")
        mesh.write(self.peers[peer], tensor)

    @hookimpl
    def recv(self, tensor, peer):
        note("recv")
        mesh.read(self.peers[peer], tensor)

    @hookimpl
    def shutdown(self):
        note("shutdown")
        for connection in self.peers.values():
            connection.close()


class Interruptible(Sockets):
    @hookimpl
    def abort(self):
        note("abort")
        for connection in self.peers.values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def plugin_of(communicator, **info):
    class Plugin:
        @hookimpl
        def describe_backend(self):
            defaults = {"spec_version": 2, "device": "cpu", "blocking": True}
            return BackendInfo(communicator=communicator, **defaults | info)

    return Plugin()


def register(name, communicator, **info):
    register_plugin(name, plugin_of(communicator, **info))
