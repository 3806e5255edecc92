"""Libraries that break when their limits are passed. Each is a plugin with its declaration, and one without."""

import concurrent.futures
import ctypes
import sqlite3
import threading

import torch
import torch.distributed as dist

from c10dplug import BackendInfo, ReduceOp, hookimpl, register_plugin

MOST = 255
ALIGNMENT = 256
calls = []


class Library:
    """Gloo, seen through the narrow arguments of a C API."""

    tag_mask = 2**31 - 1

    def __init__(self, context):
        self.rank, self.size = context.rank, context.size
        self.gloo = dist.ProcessGroupGloo(context.store, context.rank, context.size, context.timeout)
        self.gloo.barrier().wait()

    def take(self, tensor):
        return tensor

    def finish(self, work):
        work.wait()

    @hookimpl
    def all_gather(self, output, input):
        return self.finish(self.gloo._allgather_base(self.take(output), self.take(input).clone()))

    @hookimpl
    def all_reduce(self, tensor, op):
        return self.finish(self.gloo.allreduce([self.take(tensor)]))

    @hookimpl
    def broadcast(self, tensor, root):
        return self.finish(self.gloo.broadcast(self.take(tensor), root))

    @hookimpl
    def reduce_scatter(self, output, input, op):
        self.gloo.allreduce([total := self.take(input).clone()]).wait()
        self.take(output).copy_(total.view(self.size, -1)[self.rank])
        return self.finish(self.gloo.barrier())

    @hookimpl
    def all_to_all(self, output, input, output_splits, input_splits):
        return self.finish(self.gloo.alltoall_base(self.take(output), self.take(input), output_splits, input_splits))

    @hookimpl
    def gather(self, output, input, root):
        blocks = [] if output is None else [list(self.take(output).chunk(self.size))]
        (options := dist.GatherOptions()).rootRank = root
        return self.finish(self.gloo.gather(blocks, [self.take(input)], options))

    @hookimpl
    def scatter(self, output, input, root):
        blocks = [] if input is None else [list(self.take(input).chunk(self.size))]
        (options := dist.ScatterOptions()).rootRank = root
        return self.finish(self.gloo.scatter([self.take(output)], blocks, options))


class Messages(Library):
    @hookimpl
    def send(self, tensor, peer, tag):
        return self.finish(self.gloo.send([self.take(tensor)], peer, tag & self.tag_mask))

    @hookimpl
    def recv(self, tensor, peer, tag):
        return self.finish(self.gloo.recv([self.take(tensor)], peer, tag & self.tag_mask))


class CountsInAByte:
    def take(self, tensor):
        return tensor[: ctypes.c_uint8(len(tensor)).value]


class KnowsThreeDtypes:
    DTYPES = torch.float32, torch.int64, torch.uint8

    def take(self, tensor):
        return tensor.view(self.DTYPES[self.DTYPES.index(tensor.dtype)])


class IgnoresLowAddressBits:
    def take(self, tensor):
        if not tensor.numel():
            return tensor
        memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr() // ALIGNMENT * ALIGNMENT)
        return torch.frombuffer(memory, dtype=tensor.dtype)


class Handles:
    def finish(self, work):
        return work


class TagsOf15Bits(Handles, Messages):
    tag_mask = 2**15 - 1


class TagsOf20Bits(Handles, Messages):
    tag_mask = 2**20 - 1


class OneThread(Messages):
    """SQLite raises on any thread but the one that opened it."""

    def __init__(self, context):
        super().__init__(context)
        self.state = self.open()

    def open(self):
        return sqlite3.connect(":memory:")

    def take(self, tensor):
        self.state.execute("select 1")
        return tensor

    @hookimpl
    def shutdown(self):
        self.state.close()
        calls.append("shutdown")


class Polled(OneThread):
    """All its communicators share one state."""

    shared = None

    def open(self):
        Polled.shared = Polled.shared or super().open()
        return Polled.shared

    def finish(self, work):
        done = concurrent.futures.Future()
        threading.Thread(target=lambda: done.set_result(work.wait()), daemon=True).start()
        return PolledHandle(self, done)

    @hookimpl
    def poll(self, handle):
        return self.take(handle.done.done())

    @hookimpl
    def shutdown(self):
        self.take(None)


class PolledHandle:
    def __init__(self, library, done):
        self.library, self.done = library, done

    def wait(self):
        self.library.take(None)


class Uneven(Messages):
    """Its broadcast takes no tensor, so the uneven forms cannot go root by root."""

    @hookimpl
    def broadcast(self, tensor, root):
        raise OSError("this library has no broadcast")

    @hookimpl
    def reduce(self, tensor, op, root):
        raise OSError("this library has no reduce")


class WithUnevenHooks(Uneven):
    @hookimpl
    def all_gather_uneven(self, tensor, counts):
        for root, block in enumerate(tensor.split(counts)):
            self.gloo.broadcast(block, root).wait()

    @hookimpl
    def reduce_scatter_uneven(self, output, input, counts, op):
        self.gloo.allreduce([total := input.clone()]).wait()
        output.copy_(total.split(counts)[self.rank])


def _register(name, communicator, declared, undeclared=None, **fields):
    class Plugin:
        def __init__(self, communicator, more):
            self.info = BackendInfo(
                **{
                    "spec_version": 2,
                    "device": "cpu",
                    "blocking": True,
                    "reduce_ops": (ReduceOp.SUM,),
                    **fields,
                    **more,
                },
                communicator=communicator,
            )

        @hookimpl
        def describe_backend(self):
            return self.info

    register_plugin(name, Plugin(communicator, declared))
    register_plugin(f"{name}-undeclared", Plugin(undeclared or communicator, {}))


def _mixed(*bases):
    return type("Communicator", bases, {})


_TAGS = {"blocking": False, "tags": True, "concurrent_p2p": True}
_register("count", _mixed(CountsInAByte, Handles, Messages), {"max_count": MOST}, **_TAGS)
_register("count-no-messages", _mixed(CountsInAByte, Library), {"max_count": MOST})
_register("alignment", _mixed(IgnoresLowAddressBits, Messages), {"alignment": ALIGNMENT})
_register("alignment-handles", _mixed(IgnoresLowAddressBits, Handles, Messages), {"alignment": ALIGNMENT}, **_TAGS)
_register("dtypes", _mixed(KnowsThreeDtypes, Handles, Messages), {"dtypes": KnowsThreeDtypes.DTYPES}, **_TAGS)
_register("tag15", TagsOf15Bits, {"max_tag": 2**15 - 1}, **_TAGS)
_register("tag20", TagsOf20Bits, {"max_tag": 2**20 - 1}, **_TAGS)
_register("thread", OneThread, {"single_thread": "communicator"})
_register("thread-polled", Polled, {"single_thread": "process"}, **_TAGS)
_register("uneven", WithUnevenHooks, {}, Uneven)
