"""A rank that does what the stateful test tells it, and reports what it saw."""

import contextlib
import faulthandler
import gc
import itertools
import math
import random
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import models
from c10dplug import backend_of
from c10dplug.bridge.version import HOLDER_FORWARDS_ALL, RELEASE
from c10dplug.runtime.engine import callbacks
from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.process.signals import in_backward_pass
from engine import violations
from recording import eventually

WIDTH = 20  # More than the least `max_count`.
COLLECTIVES = "sum", "max", "coalesced", "broadcast", "all_gather", "reduce_scatter"
#: The layouts of a tensor that belongs to one call, each with its offset and stride. The others are in the matrix.
OWN = {"plain": (0, 1), "unaligned": (1, 1), "strided": (0, 2)}
CALL_SECONDS = 30  # A call that takes longer hangs: the group's own timeout is ten minutes.
# These functions of torch's have C++ look up a method of the group, which up to 2.13 is a Python object. pybind11 leaks
# the caller's frames if a handler raises during that.
_ASK_THE_GROUP = "_check_not_self_rank", "_get_group_size", "get_rank"


class Call(NamedTuple):
    number: int
    kind: str
    places: list  # Each is a layout of `OWN` with values, or "row" or "column" with an index.
    tag: int  # Or the root.
    expected: list  # The values that each tensor of its own must end with.
    async_op: bool
    way: str | None  # Of waiting for it at once.
    interrupt: bool
    callback: list  # The calls that its future's callback makes.
    backward: bool  # Whether that callback makes them in a backward pass.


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
        self.admitted, self.armed, self.counts = threading.local(), False, Counter()
        self.names = (f"drawn-{number}" for number in itertools.count())
        self._spy(Queue, "admit", self._note_admission)
        self._spy(Queue, "join_line", self._note_lone_call)
        self._spy(Queue, "leave_line", lambda has_left, *_: self.counts.update({"lone to the end": has_left}))
        callbacks.SLOW_SECONDS = math.inf  # Or the machine's load would decide the order of messages in callbacks.

        def handler(number, frame):
            if self.armed and not (RELEASE < (2, 14) and frame.f_code.co_name in _ASK_THE_GROUP):
                self.armed = False
                self.counts["interrupts"] += 1
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, handler)

    @staticmethod
    def _spy(owner, name, note):
        method = getattr(owner, name)

        def spy(*arguments):
            note(result := method(*arguments), *arguments)
            return result

        setattr(owner, name, spy)

    def _note_admission(self, can_start, queue, operation):
        self.admitted.now = True
        if operation in queue.callbacks.deferred:
            self.counts["deferred collectives" if operation.is_collective else "deferred messages"] += 1

    def _note_lone_call(self, lone, queue, *_):
        if lone is not None:
            self.admitted.now = True
            self.counts["lone calls"] += 1
            self.counts["lone calls behind others"] += len(queue.line) > 1
            self.counts["lone messages"] += not lone.plan.is_collective
            self.counts["lone calls with lists"] += lone.plan.joiner is not None

    def begin(self, backend, limits, slots):
        self.device = f"demo:{self.rank}" if backend == "dccl-wrapped" else "cpu"
        if limits:
            model, backend = models.MODELS[backend], next(self.names)
            models.register(backend, model | limits)
        self.group = dist.new_group(backend=backend, timeout=timedelta(minutes=10))
        # Columns interleave in memory, and rows overlap every column.
        self.matrix = torch.tensor(slots, device=self.device)
        self.calls, self.background, self.storages, self.wrong = {}, [], [], []
        self.failed = self.doomed = False

    def _tensor(self, place):
        layout, which = place
        if layout not in OWN:
            return self.matrix[which] if layout == "row" else self.matrix[:, which]
        offset, stride = OWN[layout]
        values = torch.tensor([0] * offset + [value for value in which for _ in range(stride)])
        memory = values.to(self.device, non_blocking=True)  # So the call has to follow a copy that is still queued.
        self.storages.append(StorageWeakRef(memory.untyped_storage()))
        return memory[offset::stride]

    def _call(self, kind, tensors, tag, async_op):
        group, first = self.group, tensors[0]
        if kind in ("sum", "max"):
            return dist.all_reduce(first, getattr(dist.ReduceOp, kind.upper()), group, async_op)
        if kind == "coalesced":
            options = dist.AllreduceCoalescedOptions()
            options.asyncOp = async_op
            return group.allreduce_coalesced(tensors, options)
        if kind == "broadcast":
            return dist.broadcast(first, tag, group, async_op)
        if kind == "all_gather":
            return dist.all_gather(tensors[1:], first, group, async_op)
        if kind == "reduce_scatter":
            return dist.reduce_scatter(first, tensors[1:], group=group, async_op=async_op)
        if kind == "exchange":
            members = (
                dist.P2POp(dist.irecv, tensors[1], self.peer, group, tag),
                dist.P2POp(dist.isend, first, self.peer, group, tag),
            )
            return dist.batch_isend_irecv(list(members))[0]
        if async_op:
            return (dist.isend if kind == "send" else dist.irecv)(first, self.peer, group, tag)
        (dist.send if kind == "send" else dist.recv)(first, self.peer, group, tag)
        return None

    def _issue(self, call):
        number, tensors = call.number, [self._tensor(place) for place in call.places]
        self.counts["calls in callbacks"] += callbacks.running.turn is not None
        self.counts["calls in backward passes"] += in_backward_pass()

        def attempt():
            work = self._call(call.kind, tensors, call.tag, call.async_op)
            if work is not None:
                self.calls[number] = work, tensors, call.expected
            return True

        self.admitted.now = False
        with self._may_fail():
            while not self.admitted.now:
                returned = self._interrupted(attempt, call.interrupt)
            # An interrupt never tears a blocking collective, but it can take the place of its error.
            has_ended = returned or (call.kind in COLLECTIVES and not self.doomed)
            if not call.async_op and number not in self.calls and has_ended:
                self._check(number, tensors, call.expected)
        if call.way or not call.async_op:
            self.wait(number, call.way or "wait", False, call.interrupt)

    def _attach_callback(self, call):
        """Return the futures to wait for. There are none if the call has raised."""
        if call.number not in self.calls:
            return []
        work, tensors, expected = self.calls[call.number]

        def callback(future):
            with self._may_fail():
                future.value()
                self._check(call.number, tensors, expected)
            job = partial(self._run, call.callback)
            _in_a_backward_pass(job) if call.backward else job()

        return [work.get_future().then(callback)]

    def _run(self, calls):
        for call in calls:
            self._issue(call)
            for future in self._attach_callback(call) if call.callback else ():
                future.wait()

    def _run_plainly(self, calls):
        for call in calls:
            self._issue(call)
            self._run_plainly(call.callback)

    def _run_callbacks(self, calls, is_plain, are_slow):
        """All the calls come first, and then those of their callbacks."""
        for call in calls:
            self._issue(call)
        if is_plain:
            return self._run_plainly([inner for call in calls for inner in call.callback])
        futures = [future for call in calls for future in self._attach_callback(call)]
        # Not sooner: a future that had passed a slow callback would run its own on this thread, outside the order.
        callbacks.SLOW_SECONDS = 0 if are_slow else math.inf
        for future in futures:
            future.wait()
        callbacks.SLOW_SECONDS = math.inf

    def _run_hook(self, calls, is_plain):
        """The calls of each callback come before the hook's next one, although the hook does not wait for them."""
        if is_plain:
            return self._run_plainly(calls)
        futures = []

        def hook():
            for call in calls:
                self._issue(call)
                futures.extend(self._attach_callback(call) if call.callback else ())

        _in_a_backward_pass(hook)
        for future in futures:
            future.wait()

    def issue(self, form, calls, thread, is_late, *choices):
        """A rank that is late keeps its peer's futures open."""
        job = partial({"in turn": self._run, "callbacks": self._run_callbacks, "hook": self._run_hook}[form], calls)
        time.sleep(0.02 * is_late)
        job(*choices) if thread is None else self.issuers[thread].submit(job, *choices).result()

    def _interrupted(self, job, wanted):
        """Raise KeyboardInterrupt at most once, at some instant of the job or not at all, and catch it."""
        wanted = wanted and threading.current_thread() is threading.main_thread()
        if not wanted or HOLDER_FORWARDS_ALL:  # From 2.16 an interrupt can leak frames: docs/reference/torch.md.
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
        interrupt = interrupt and way != "callback"  # torch wraps what a callback raises.

        def wait():
            with self._may_fail():
                while not self._interrupted(lambda: WAYS[way](work), interrupt):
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
        """Return the promises that were broken, and the counts."""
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
        seen, counts, self.counts = list(violations), self.counts, Counter()
        violations.clear()
        return seen, counts


@torch.enable_grad()  # It is off inside another backward pass.
def _in_a_backward_pass(job):
    leaf = torch.ones(1, requires_grad=True)
    hook = leaf.register_hook(lambda _: job())
    leaf.sum().backward()
    hook.remove()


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
