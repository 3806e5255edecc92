"""A rank that does what the stateful test tells it, and reports what it saw."""

import contextlib
import faulthandler
import gc
import random
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import models
from c10dplug import backend_of
from c10dplug.bridge.version import HOLDER_FORWARDS_ALL
from c10dplug.runtime.engine.queue import Queue
from engine import violations
from recording import eventually

WIDTH = 4
COLLECTIVES = "sum", "max", "coalesced", "broadcast"
CALL_SECONDS = 30  # A call that takes longer hangs: the group's own timeout is ten minutes.


def serve(rank, pipe):
    puppet = Puppet(rank)
    with pipe:
        for method, arguments in iter(pipe.recv, None):
            faulthandler.dump_traceback_later(CALL_SECONDS, exit=True, file=sys.__stderr__)
            try:
                pipe.send((getattr(puppet, method)(*arguments), None))
            except Exception:
                pipe.send((None, traceback.format_exc()))
            faulthandler.cancel_dump_traceback_later()


class Puppet:
    def __init__(self, rank):
        self.rank, self.peer, self.random = rank, 1 - rank, random.Random(rank)
        self.issuers = [ThreadPoolExecutor(1) for _ in range(2)]
        self.admitted, self.armed, self.interrupts = threading.local(), False, 0
        number = Queue._number

        def counting(queue, is_collective):
            self.admitted.now = True
            return number(queue, is_collective)

        def handler(number, frame):
            if self.armed:
                self.armed, self.interrupts = False, self.interrupts + 1
                raise KeyboardInterrupt

        Queue._number = counting
        signal.signal(signal.SIGALRM, handler)

    def begin(self, model, slots):
        self.device = "sim" if model == "stream-model" else "cpu"
        self.group = dist.new_group(backend=model, timeout=timedelta(minutes=10))
        # Columns interleave in memory, and rows overlap every column.
        self.matrix = torch.tensor(slots, device=self.device)
        self.calls, self.background, self.storages, self.wrong = {}, [], [], []
        self.failed = self.doomed = False

    def _tensor(self, place):
        kind, which = place
        if kind == "own":
            tensor = torch.tensor(which, device=self.device)
            self.storages.append(StorageWeakRef(tensor.untyped_storage()))
            return tensor
        return self.matrix[which] if kind == "row" else self.matrix[:, which]

    def _call(self, kind, tensors, tag, async_op):
        group, first = self.group, tensors[0]
        if kind in ("sum", "max"):
            return dist.all_reduce(first, getattr(dist.ReduceOp, kind.upper()), group, async_op)
        if kind == "coalesced":
            options = dist.AllreduceCoalescedOptions()
            options.asyncOp = async_op
            return group.allreduce_coalesced(tensors, options)
        if kind == "broadcast":
            return dist.broadcast(first, tag % 2, group, async_op)
        if kind == "exchange":
            members = (
                dist.P2POp(dist.irecv, tensors[1], self.peer, group, tag),
                dist.P2POp(dist.isend, first, self.peer, group, tag),
            )
            return dist.batch_isend_irecv(list(members))[0]
        return (dist.isend if kind == "send" else dist.irecv)(first, self.peer, group, tag)

    def issue(self, number, kind, places, tag, expected, async_op, thread, interrupt):
        """`expected` has the values that each tensor of its own must end with."""
        tensors = [self._tensor(place) for place in places]

        def attempt():
            work = self._call(kind, tensors, tag, async_op)
            if work is not None:
                self.calls[number] = work, tensors, expected
            return True

        def call():
            self.admitted.now = False
            with self._may_fail():
                while not self.admitted.now:
                    returned = self._interrupted(attempt, interrupt and thread is None)
                # An interrupt never tears a blocking call, but it can take the place of its error.
                if not async_op and kind in COLLECTIVES and number not in self.calls and (returned or not self.doomed):
                    self._check(number, tensors, expected)

        call() if thread is None else self.issuers[thread].submit(call).result()
        if not async_op:
            self.wait(number, "wait", False, interrupt)

    def _interrupted(self, job, wanted):
        """Raise KeyboardInterrupt at most once, at some instant of the job or not at all, and catch it."""
        if not wanted or HOLDER_FORWARDS_ALL:  # From 2.16 an interrupt can leak frames, as docs/torch.md says.
            return job()
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, self.random.choice([2e-4, 2e-3]) * self.random.random() + 2e-5)
                self.armed = True
                return job()
            finally:
                self.armed = False
        except KeyboardInterrupt:
            return None

    @contextlib.contextmanager
    def _may_fail(self):
        try:
            yield
        except RuntimeError as error:
            self.failed = self.failed or str(error).partition("\n")[0]

    def _check(self, number, tensors, expected):
        for tensor, values in zip(tensors, expected, strict=True):
            if values is not None and (seen := tensor.tolist()) != values and self._is_judged():
                self.wrong.append(f"call {number} gave {seen}, not {values}")

    def _is_judged(self):
        """With streams, a wait returns before a failure shows."""
        return self.device == "cpu" or not self.doomed

    def wait(self, number, way, elsewhere, interrupt):
        if number not in self.calls:
            return
        work, tensors, expected = self.calls.pop(number)
        # The stream model's events are Python and could be torn, and torch wraps what a callback raises.
        interrupt = interrupt and self.device == "cpu" and way != "callback"

        def wait():
            with self._may_fail():
                while not self._interrupted(lambda: WAYS[way](work), interrupt and not elsewhere):
                    pass
                self._check(number, tensors, expected)

        if way != "drop":
            self._in_background(wait) if elsewhere else wait()

    def _in_background(self, job):
        self.background.append(thread := threading.Thread(target=job, daemon=True))
        thread.start()

    def chatter(self, rounds, tag):
        def exchange():
            with self._may_fail():
                for number in range(rounds):
                    tensors = [torch.full((WIDTH,), number + self.rank), torch.zeros(WIDTH, dtype=torch.int64)]
                    self._call("exchange", tensors, tag, True).wait()
                    self._check("of the chatter", tensors, [None, [number + self.peer] * WIDTH])

        self._in_background(exchange)

    def doom(self, fault, seconds):
        self.doomed = True
        if seconds:
            backend_of(self.group).set_timeout(timedelta(seconds=seconds))
        if fault == "abort":
            backend_of(self.group).abort()
        elif fault:
            models.faults.append(models.Fault(*fault))

    def settle(self):
        """Let everything end. Return the first error, the wrong results, and the shared memory."""
        for number in list(self.calls):
            self.wait(number, "wait", False, False)
        while self.background:
            self.background.pop().join()
        with self._may_fail():
            backend_of(self.group)._wait_for_pending_works()  # For the works that were dropped.
            dist.barrier(self.group)
        return self.failed, self.wrong, None if self.failed else self.matrix.tolist()

    def end(self):
        """Return the promises that were broken, and the number of interrupts."""
        models.faults.clear()
        if self.failed:
            models.unstick_all()  # Every call has ended although the library may be stuck. Now it lets go.
        with self._may_fail():
            dist.destroy_process_group(self.group)
        models.unstick_all()
        self.group = None

        def all_is_freed():
            if not all(storage.expired() for storage in self.storages):
                gc.collect()
                return False
            return not models.communicators and not models.pins

        eventually(all_is_freed)
        seen, interrupts, self.interrupts = list(violations), self.interrupts, 0
        violations.clear()
        return seen, interrupts


def _timed_wait(work):
    try:
        return work.wait(timedelta(milliseconds=1))
    except dist.DistBackendError as error:
        if "still running" not in str(error):
            raise
    return work.wait()


def _poll(work):
    if any(work.is_completed() for _ in range(200)) and work.is_success():
        return True
    return work.wait()  # Polling puts no clock on a message.


def _callback(work):
    work.get_future().then(lambda future: future.value()).wait()
    return True


WAYS = {
    "wait": lambda work: work.wait(),
    "timed": _timed_wait,
    "poll": _poll,
    "future": lambda work: work.get_future().wait() is not None,
    "callback": _callback,
    "drop": None,
}
