"""A library for two ranks that behaves as one written in C: it knows its buffers by address, and works on a thread.

A send finishes only when the peer has posted its receive, so no buffering hides a deadlock.
"""

import contextlib
import ctypes
import socket
import struct
import threading
from collections import Counter, defaultdict, deque

import mesh
from torch.multiprocessing.reductions import StorageWeakRef

violations = []
"""What the framework has done in this process that it promises not to."""

_HEADER = struct.Struct("?qq")  # Whether data follows or a receive is announced, the tag, and the length.


class Buffer:
    def __init__(self, tensor):
        self._address, self.length = tensor.data_ptr(), tensor.nbytes
        self._storage = StorageWeakRef(tensor.untyped_storage())

    def is_alive(self):
        if self._storage.expired():
            violations.append("a buffer was freed under the library")
        return not self._storage.expired()

    def read(self):
        return ctypes.string_at(self._address, self.length) if self.is_alive() else bytes(self.length)

    def write(self, data, offset=0):
        if self.is_alive():
            ctypes.memmove(self._address + offset, data, min(len(data), self.length - offset))


class Request:
    def __init__(self, *buffers, parts=1):
        self.buffers, self._parts = buffers, parts
        self.done, self.error = threading.Event(), None


class Engine:
    def __init__(self, context):
        (self._socket,) = mesh.connect(context).values()
        self._lock = threading.RLock()
        self._sends, self._receives, self._credits = defaultdict(deque), defaultdict(deque), Counter()
        self._outbox, self._error = [], None
        self.unfinished = set()
        self._wake = threading.Condition(self._lock)
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._read, self._write)]
        for thread in self._threads:
            thread.start()

    def begin(self, request):
        with self._lock:
            self.unfinished.add(request)
            if self._error:
                self.finish(request, self._error)
        return request

    def send(self, request, tag, read):
        with self._lock:
            self._sends[tag].append((request, read))
            self._match(tag)

    def receive(self, request, tag, write):
        with self._lock:
            self._receives[tag].append((request, write))
            self._post(_HEADER.pack(False, tag, 0), None)

    def finish(self, request, error=None):
        with self._lock:
            request._parts -= 1
            if request in self.unfinished and (error or not request._parts):
                all(buffer.is_alive() for buffer in request.buffers)
                self.unfinished.discard(request)
                request.error = error
                request.done.set()

    def fail(self, error):
        with self._lock:
            self._error = self._error or error
            for request in list(self.unfinished):
                self.finish(request, error)
            self._wake.notify()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.fail("the library is closed")
        for thread in self._threads:
            thread.join()
        self._socket.close()

    def _match(self, tag):
        while self._credits[tag] and self._sends[tag] and not self._error:
            self._credits[tag] -= 1
            request, read = self._sends[tag].popleft()
            data = read()
            self._post(_HEADER.pack(True, tag, len(data)) + data, request)

    def _post(self, data, request):
        self._outbox.append((data, request))
        self._wake.notify()

    def _write(self):
        with contextlib.suppress(OSError):
            while not self._error:
                with self._lock:
                    self._wake.wait_for(lambda: self._outbox or self._error)
                    batch, self._outbox = self._outbox, []
                self._socket.sendall(b"".join(data for data, _ in batch), socket.MSG_NOSIGNAL)
                for _, request in batch:
                    if request is not None:
                        self.finish(request)

    def _read(self):
        with contextlib.suppress(OSError, struct.error), self._socket.makefile("rb") as stream:
            while True:
                has_data, tag, length = _HEADER.unpack(stream.read(_HEADER.size))
                data = stream.read(length)
                with self._lock:
                    if not has_data:
                        self._credits[tag] += 1
                        self._match(tag)
                    elif not self._error:
                        request, write = self._receives[tag].popleft()
                        write(data)
                        self.finish(request)
        self._threads[1].join(0.05)  # For a send that has just gone out.
        self.fail("the peer has gone")
