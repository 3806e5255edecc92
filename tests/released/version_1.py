"""Three plugins for version 1 of the specification, as c10dplug 0.1.0 runs them. Importing this registers them."""

import collections
import itertools
import threading

import torch
import torch.distributed as dist

from c10dplug import BackendInfo, ReduceOp, hookimpl, register_plugin
from c10dplug.kits import NativeCommunicator

misuses = []
"""What the framework did that version 1 does not allow. Raising alone would not do, since that can be caught."""

calls = collections.defaultdict(list)
"""The arguments of the hooks whose calls no result shows."""


def misuse(what):
    misuses.append(what)
    raise AssertionError(what)


class Helpers:
    """Plain methods, whose names later versions may give to hooks."""

    def poll(self, *args, **kwargs):
        misuse("poll is no hook")

    def put(self, *args, **kwargs):
        misuse("put is no hook")

    def shrink(self, *args, **kwargs):
        misuse("shrink is no hook")


class Handle:
    """Only `wait` finishes the transfer."""

    def __init__(self, finish):
        self.finish = finish

    def wait(self):
        finish, self.finish = self.finish, lambda: misuse("a handle is waited for once")
        return finish()

    def is_completed(self):
        misuses.append("a handle has only wait")
        return True


class Letters:
    """Moves tensors through the group's store."""

    def __init__(self, context):
        self.context, self.closed = context, threading.Event()
        self.sent, self.expected = collections.defaultdict(itertools.count), collections.defaultdict(itertools.count)

    def post(self, tensor, peer, tag):
        content = tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        key = f"{self.context.rank}/{peer}/{tag}/{next(self.sent[peer, tag])}"
        self.context.store.set(key, bytes(content.tolist()))

    def expect(self, tensor, peer, tag):
        """Return the function that fills the tensor."""
        key = f"{peer}/{self.context.rank}/{tag}/{next(self.expected[peer, tag])}"

        def fill():
            while not self.context.store.check([key]):
                if self.closed.wait(0.001):
                    raise ConnectionError("aborted")
            tensor.copy_(torch.frombuffer(bytearray(self.context.store.get(key)), dtype=tensor.dtype))

        return fill


class Memory:
    def __init__(self):
        self.tensors = []

    def allocate(self, numel, dtype):
        self.tensors.append(torch.empty(numel, dtype=dtype))
        return self.tensors[-1]

    def owns(self, tensor):
        return any(tensor.untyped_storage().data_ptr() == own.data_ptr() for own in self.tensors)

    def live_bytes(self):
        return sum(tensor.nbytes for tensor in self.tensors)


class WithHandles(Helpers):
    def __init__(self, context):
        self.context, self.letters, self.memory, self.batch = context, Letters(context), Memory(), None

    def whoami(self):
        return self.context.rank, self.context.size, list(self.context.global_ranks), self.context.device.type

    def later(self, *steps):
        if self.batch is None:
            return Handle(lambda: [step() for step in steps] and None)
        self.batch.extend(steps)
        return None

    def exchange(self, output, input):
        for peer in range(self.context.size):
            self.letters.post(input, peer, "all")
        return [self.letters.expect(block, peer, "all") for peer, block in enumerate(output.chunk(self.context.size))]

    @hookimpl
    def all_gather(self, output, input, async_op):
        return self.later(*self.exchange(output, input))

    @hookimpl
    def all_reduce(self, tensor, op):
        if op is not ReduceOp.SUM:
            return NotImplemented
        shares = tensor.new_empty(self.context.size, len(tensor))
        return self.later(*self.exchange(shares.view(-1), tensor), lambda: tensor.copy_(shares.sum(0)))

    @hookimpl
    def send(self, tensor, peer, tag):
        self.letters.post(tensor, peer, tag)
        return self.later()

    @hookimpl
    def recv(self, tensor, peer, tag):
        return self.later(self.letters.expect(tensor, peer, tag))

    @hookimpl
    def supports_coalescing(self):
        return True

    @hookimpl
    def start_coalescing(self):
        self.batch = []

    @hookimpl
    def end_coalescing(self):
        steps, self.batch = self.batch, None
        calls["end_coalescing"].append(len(steps))
        return self.later(*steps)

    @hookimpl
    def mem_allocator(self):
        return self.memory

    @hookimpl
    def register_work(self, work, inputs, outputs):
        calls["register_work"].append(work)

    @hookimpl
    def release_work(self, work):
        calls["release_work"].append(work)

    @hookimpl
    def get_error(self):
        return None

    @hookimpl
    def split(self, ranks, context):
        return None if context is None else WithHandles(context)

    @hookimpl
    def abort(self):
        self.letters.closed.set()

    @hookimpl
    def shutdown(self):
        calls["shutdown"].append(self.context.name)


class Blocking(Helpers):
    def __init__(self, context):
        self.letters = Letters(context)

    @hookimpl
    def send(self, tensor, peer):
        self.letters.post(tensor, peer, 0)

    @hookimpl
    def recv(self, tensor, peer):
        self.letters.expect(tensor, peer, 0)()


class OverGloo(Helpers, NativeCommunicator):
    reduce = None
    reduce_scatter = None

    def __init__(self, context):
        backend = dist.ProcessGroupGloo(context.store, context.rank, context.size, context.timeout)
        backend.barrier().wait()
        super().__init__(context, backend)

    @hookimpl
    def all_reduce(self, tensor, op, async_op):
        return Handle(super().all_reduce(tensor, op, async_op).wait)

    @hookimpl
    def recv(self, tensor, peer, tag):
        return Handle(super().recv(tensor, peer, tag).wait)


class Plugin(Helpers):
    def __init__(self, **fields):
        self.info = BackendInfo(spec_version=1, device="cpu", **fields)

    @hookimpl
    def describe_backend(self):
        return [self.info]

    @hookimpl
    def unavailable_reason(self, device):
        return None

    @hookimpl
    def create_communicator(self, context):
        return self.info.communicator(context)


register_plugin(
    "v1-handles",
    Plugin(
        communicator=WithHandles,
        blocking=False,
        dtypes=(torch.float32, torch.int64, torch.uint8),
        reduce_ops=(ReduceOp.SUM, ReduceOp.MAX),
        tags=True,
        concurrent_p2p=True,
        interruptible=True,
        exports=("whoami",),
        rank_imports=("collections",),
    ),
)
register_plugin("v1-blocking", Plugin(communicator=Blocking, blocking=True))
register_plugin(
    "v1-native",
    Plugin(communicator=OverGloo, blocking=False, tags=True, any_source=True, concurrent_p2p=True, thread_safe=True),
)
