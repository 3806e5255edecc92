"""One plugin over `engine` for each threading model. They check the framework's promises, and fail on request."""

import contextlib
import itertools
import threading
from dataclasses import dataclass

import numpy
import torch

import recording
from c10dplug import ReduceOp, hookimpl
from engine import Buffer, Engine, Request, violations

_CONCURRENT = {"tags": True, "concurrent_p2p": True}
_HANDLES = {"blocking": False}
MODELS = {
    "blocking": {},
    "blocking-interruptible": {"interruptible": True},
    "blocking-concurrent": {**_CONCURRENT, "thread_safe": True},
    "blocking-concurrent-interruptible": {**_CONCURRENT, "thread_safe": True, "interruptible": True},
    "blocking-coalescing": {"coalescing": True, "interruptible": True},
    "handles": _HANDLES,
    "handles-concurrent": {**_HANDLES, **_CONCURRENT},
    "handles-interruptible": {**_HANDLES, **_CONCURRENT, "thread_safe": True, "interruptible": True},
    "interruptible-taking-turns": {**_HANDLES, "interruptible": True, "gathering": True},
    "handles-coalescing-pinning": {**_HANDLES, **_CONCURRENT, "coalescing": True, "pinning": True},
    "in-flight": {**_HANDLES, **_CONCURRENT, "collectives_in_flight": 3, "interruptible": True},
    "in-flight-taking-turns": {**_HANDLES, "collectives_in_flight": 3},
    "polled": {**_HANDLES, **_CONCURRENT, "polling": True, "collectives_in_flight": 3},
    "polled-interruptible": {**_HANDLES, **_CONCURRENT, "polling": True, "interruptible": True, "coalescing": True},
    "patient": {**_HANDLES, **_CONCURRENT, "patient": True, "collectives_in_flight": 3, "interruptible": True},
    "patient-taking-turns": {**_HANDLES, "patient": True, "coalescing": True},
}

communicators = []
"""Those that have not been shut down."""


@dataclass
class Fault:
    """The `countdown`th call from now at `place` raises or sticks. A place is a hook's name, "hook" or "handle"."""

    place: str
    sticks: bool = False
    countdown: int = 1


faults = []


def strike(place, unstick, *aliases):
    for fault in list(faults):
        if fault.place in (place, *aliases):
            fault.countdown -= 1
            if not fault.countdown:
                faults.remove(fault)
                if fault.sticks:
                    unstick.wait()
                raise OSError(f"injected into {place}")


def unstick_all():
    faults.clear()
    for communicator in list(communicators):
        communicator.interrupt()


class Handle:
    def __init__(self, library, requests):
        self.library, self.requests = library, requests
        self.waited = self.polled_ready = False

    def wait(self):
        if self.waited or (hasattr(self.library, "poll") and not self.polled_ready):
            violations.append("a handle was waited for twice, or before it was ready")
        self.waited = True
        self.library.check_thread("wait")
        recording.note("wait")
        for request in self.requests:
            request.done.wait()
        self.library.collectives.discard(self)
        strike("handle", self.library.interrupted)
        for request in self.requests:
            if request.error:
                raise OSError(request.error)

    def is_completed(self):
        violations.append("polling was detected, not declared")


class Library:
    model = None

    def __init__(self, context):
        self.rank, self.engine = context.rank, Engine(context)
        self.interrupted, self.collectives, self.most_in_flight = threading.Event(), set(), 0
        self._numbers, self._inside, self._batch = itertools.count(1), [], None
        self._thread = threading.get_ident()
        communicators.append(self)

    def interrupt(self):
        self.interrupted.set()
        self.engine.fail("aborted")

    def check_thread(self, hook):
        if self.model.get("single_thread") and threading.get_ident() != self._thread:
            violations.append(f"{hook} ran on a second thread")

    def _check_limits(self, hook, tensor, tag=0):
        limits = self.model
        are_kept = {
            "max_count": tensor.numel() <= limits.get("max_count", tensor.numel()),
            "alignment": tensor.data_ptr() % limits.get("alignment", 1) == 0,
            "max_tag": tag <= limits.get("max_tag", tag),
            "dtypes": tensor.dtype in limits.get("dtypes", [tensor.dtype]),
        }
        violations.extend(f"{hook} was called beyond {limit}" for limit, is_kept in are_kept.items() if not is_kept)

    @contextlib.contextmanager
    def _call(self, hook):
        recording.note(hook)
        self.check_thread(hook)
        self._inside.append(hook)
        try:
            if len(self._inside) > 1 and not self.model.get("thread_safe"):
                violations.append(f"{self._inside} ran at once")
            if self not in communicators:
                violations.append(f"{hook} ran after shutdown")
            if hook not in ("poll", "end_coalescing"):
                strike(hook, self.interrupted, "hook")
            yield
        finally:
            self._inside.remove(hook)

    def _start(self, request, post, is_collective=False):
        if self._batch is not None:
            self._batch.append((request, post))
            return None
        self.engine.begin(request)
        post()
        return self._hand_over([request], is_collective)

    def _hand_over(self, requests, is_collective):
        handle = Handle(self, requests)
        if is_collective:
            self.collectives.add(handle)
            self.most_in_flight = max(self.most_in_flight, len(self.collectives))
            if len(self.collectives) > self.model.get("collectives_in_flight", 1):
                violations.append("too many collectives were in flight")
        return handle.wait() if self.model.get("blocking", True) else handle

    @hookimpl
    def all_reduce(self, tensor, op):
        self._check_limits("all_reduce", tensor)
        if tensor.dtype is not torch.int64 or op is not ReduceOp.SUM:
            return NotImplemented
        with self._call("all_reduce"):
            request, tag = Request(buffer := Buffer(tensor), parts=2), -next(self._numbers)

            def post():
                mine = buffer.read()

                def add(theirs):
                    buffer.write((numpy.frombuffer(mine, "int64") + numpy.frombuffer(theirs, "int64")).tobytes())

                self.engine.send(request, tag, lambda: mine)
                self.engine.receive(request, tag, add)

            return self._start(request, post, is_collective=True)

    @hookimpl
    def send(self, tensor, peer, tag):
        self._check_limits("send", tensor, tag)
        with self._call("send"):
            request = Request(buffer := Buffer(tensor))
            return self._start(request, lambda: self.engine.send(request, tag, buffer.read))

    @hookimpl
    def recv(self, tensor, peer, tag):
        self._check_limits("recv", tensor, tag)
        with self._call("recv"):
            request = Request(buffer := Buffer(tensor))
            return self._start(request, lambda: self.engine.receive(request, tag, buffer.write))

    @hookimpl
    def shutdown(self):
        recording.note("shutdown")
        abandons = self.model.get("polling") and self.model.get("interruptible")
        if self._inside or (self.engine.unfinished and not abandons):
            violations.append("shutdown came while the library was in use")
        self.engine.close()
        communicators.remove(self)


class Interruptible:
    @hookimpl
    def abort(self):
        recording.note("abort")
        self.interrupt()


class Coalescing:
    @hookimpl
    def supports_coalescing(self):
        return True

    @hookimpl
    def start_coalescing(self):
        with self._call("start_coalescing"):
            self._batch = []

    @hookimpl
    def end_coalescing(self):
        with self._call("end_coalescing"):
            batch, self._batch = self._batch, None
            strike("end_coalescing", self.interrupted, "hook")
            for request, post in batch:
                self.engine.begin(request)
                post()
            return self._hand_over([request for request, _ in batch], False)


class Gathering:
    @hookimpl
    def all_gather(self, output, input):
        self._check_limits("all_gather", input)
        with self._call("all_gather"):
            source, target = Buffer(input), Buffer(output)
            request, tag = Request(target, parts=2), -next(self._numbers)

            def post():
                mine = source.read()
                self.engine.send(request, tag, lambda: mine)
                self.engine.receive(request, tag, lambda got: target.write(got + mine if self.rank else mine + got))

            return self._start(request, post, is_collective=True)


class Polling:
    @hookimpl
    def poll(self, handle):
        with self._call("poll"):
            handle.polled_ready = all(request.done.is_set() for request in handle.requests)
            return handle.polled_ready


class PatientPolling:
    @hookimpl
    def poll(self, seconds, handle):
        if self not in communicators or not 0 <= seconds < 1:
            violations.append(f"poll ran after shutdown, or was given {seconds} s")
        handle.polled_ready = all(request.done.wait(seconds) for request in handle.requests)
        return handle.polled_ready


class Pinning:
    @hookimpl
    def register_work(self, work):
        strike("register_work", self.interrupted)
        pins.add(work)

    @hookimpl
    def release_work(self, work):
        if work not in pins:
            violations.append("a work was released twice, or without being registered")
        pins.discard(work)
        strike("release_work", self.interrupted)


pins = set()
_MIXINS = {
    "coalescing": Coalescing,
    "gathering": Gathering,
    "polling": Polling,
    "patient": PatientPolling,
    "pinning": Pinning,
}


def register(name, model):
    bases = [mixin for key, mixin in {**_MIXINS, "interruptible": Interruptible}.items() if model.get(key)]
    info = {key: value for key, value in model.items() if key not in _MIXINS}
    recording.register(name, type("Communicator", (*bases, Library), {"model": model}), **info)


def register_plugins():
    for name, model in MODELS.items():
        register(name, model)
