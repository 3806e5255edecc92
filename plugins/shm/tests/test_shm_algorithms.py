"""Random collectives against local arithmetic. The ranks are communicators in this process, driven by one thread."""

import contextlib
import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from c10dplug import SIGNATURE_BYTES, GroupContext, ReduceOp
from c10dplug_shm.calls import DTYPES
from c10dplug_shm.communicator import ShmCommunicator

KINDS = "all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "gather", "scatter", "all_to_all"
SIGNATURE = bytes(SIGNATURE_BYTES)
COMBINE = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
SEEDED = settings(max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck])
# Around a block of the kernels, the choices of algorithm, and the cells and slots of these groups.
EDGES = 256, 16 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10

pytestmark = pytest.mark.usefixtures("deadline")


@pytest.fixture(scope="module")
def groups():
    def join(store, size, rank):
        place = {"rank": rank, "size": size, "global_ranks": range(size), "name": "", "device": torch.device("cpu")}
        return ShmCommunicator(GroupContext(store=store, timeout=timedelta(seconds=60), **place))

    with ThreadPoolExecutor(5) as pool:
        made = {n: list(pool.map(functools.partial(join, dist.HashStore(), n), range(n))) for n in (1, 2, 3, 5)}
    yield made
    for rank in itertools.chain(*made.values()):
        rank.shutdown()


@pytest.fixture
def deadline(groups):
    """Without the framework nothing else would end a wait."""
    timer = threading.Timer(120, lambda: [rank.abort() for rank in itertools.chain(*groups.values())])
    timer.start()
    yield
    timer.cancel()
    timer.join()


def reduced(tensors, op):
    """In rank order, and 16-bit floats in float32."""
    dtype = tensors[0].dtype
    wide = torch.float32 if dtype.itemsize == 2 else dtype
    return functools.reduce(COMBINE[op], [tensor.to(wide) for tensor in tensors]).to(dtype)


def random_values(count, dtype, generator):
    if not dtype.is_floating_point:
        return torch.randint(256, (count * dtype.itemsize + 8,), generator=generator, dtype=torch.uint8).view(dtype)[
            :count
        ]
    values = torch.randn(count, generator=generator, dtype=torch.float64).to(dtype)
    for special in ("nan", "inf", "-inf") if count > 10 else ():
        values[torch.randint(count, (2,), generator=generator)] = float(special)
    return values


class Collective:
    """Each rank's arguments, and what its output has to be."""

    def __init__(self, data, ranks):
        size, self.kind = len(ranks), data.draw(st.sampled_from(KINDS))
        dtype, root = data.draw(st.sampled_from(list(DTYPES))), data.draw(st.integers(0, size - 1))
        op = data.draw(st.sampled_from(list(COMBINE)[: 4 if dtype.is_floating_point else None]))
        near_edge = st.builds(
            lambda edge, off: edge // dtype.itemsize + off, st.sampled_from(EDGES), st.integers(-1, 1)
        )
        count = data.draw(st.integers(1, 300) | near_edge)
        generator = torch.Generator().manual_seed(data.draw(st.integers(0, 1000)))
        lenders = data.draw(st.sampled_from([0, 1, size]))

        splits = torch.randint(count + 1, (size, size), generator=generator).tolist()
        scatters = self.kind in ("reduce_scatter", "scatter")
        counts = [sum(row) if self.kind == "all_to_all" else count * (size if scatters else 1) for row in splits]
        self.before = values = [random_values(each, dtype, generator) for each in counts]
        self.inputs = [
            rank.mem_allocator().allocate(len(own) + 1, dtype)[1:].copy_(own) if index < lenders else own.clone()
            for index, (rank, own) in enumerate(zip(ranks, values, strict=True))
        ]
        self.expected = {
            "all_reduce": lambda: [reduced(values, op)] * size,
            "reduce": lambda: [*values[:root], reduced(values, op), *values[root + 1 :]],
            "reduce_scatter": lambda: reduced(values, op).chunk(size),
            "broadcast": lambda: [values[root]] * size,
            "all_gather": lambda: [torch.cat(values)] * size,
            "gather": lambda: [torch.cat(values) if rank == root else None for rank in range(size)],
            "scatter": lambda: values[root].chunk(size),
            "all_to_all": lambda: list(map(torch.cat, zip(*map(torch.split, values, splits), strict=True))),
        }[self.kind]()
        self.outputs = [None if each is None else torch.zeros_like(each) for each in self.expected]
        if self.kind in ("all_reduce", "reduce", "broadcast"):
            self.outputs = self.before = self.inputs
        elif self.kind == "all_gather" and not lenders and data.draw(st.booleans()):
            self.inputs = [self.outputs[rank].chunk(size)[rank].copy_(values[rank]) for rank in range(size)]
        self.op, self.root, self.splits = op, root, splits

    def start(self, communicator, rank, async_op):
        output, input, op, root = self.outputs[rank], self.inputs[rank], self.op, self.root
        arguments = {
            "all_reduce": (input, op),
            "reduce": (input, op, root),
            "reduce_scatter": (output, input, op),
            "broadcast": (input, root),
            "all_gather": (output, input),
            "gather": (output, input, root),
            "scatter": (output, input if rank == root else None, root),
            "all_to_all": (output, input, [row[rank] for row in self.splits], self.splits[rank]),
        }[self.kind]
        return getattr(communicator, self.kind)(*arguments, async_op, SIGNATURE)

    def check(self):
        torch.testing.assert_close(self.outputs, self.expected, rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(self.inputs, self.before, rtol=0, atol=0, equal_nan=True)
        if self.kind == "all_reduce":
            assert all(torch.equal(each.view(torch.uint8), self.outputs[0].view(torch.uint8)) for each in self.outputs)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@SEEDED
@given(data=st.data())
def test_collectives(groups, size, data):
    ranks, handles = groups[size], []
    program = [Collective(data, ranks) for _ in range(data.draw(st.integers(1, 4)))]
    # Nothing is drawn once a rank has started, since a draw may end the example.
    order = data.draw(st.permutations(range(size)))
    ways = [(rank, data.draw(st.booleans()), [data.draw(st.booleans()) for _ in program]) for rank in order]
    for rank, batches, async_ops in ways:
        if batches:
            ranks[rank].start_coalescing()
        handles += [each.start(ranks[rank], rank, async_op) for each, async_op in zip(program, async_ops, strict=True)]
        if batches:
            handles.append(ranks[rank].end_coalescing())
    for handle in filter(None, reversed(handles)):
        handle.wait()
    for each in program:
        each.check()


def all_reduce(ranks, tensors, op):
    for handle in [rank.all_reduce(tensor, op, True, SIGNATURE) for rank, tensor in zip(ranks, tensors, strict=True)]:
        handle.wait()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel(groups, dtype):
    generator = torch.Generator().manual_seed(0)
    for op in list(COMBINE)[: 4 if dtype.is_floating_point else None]:
        tensors = [random_values(1111, dtype, generator) for _ in range(3)]
        expected = reduced(tensors, op)
        all_reduce(groups[3], tensors, op)
        torch.testing.assert_close(tensors, [expected] * 3, rtol=0, atol=0, equal_nan=True)


def test_equal_signatures_do_not_excuse_other_sizes():
    def reduce(store, rank):
        place = {"rank": rank, "size": 2, "global_ranks": (0, 1), "name": "", "device": torch.device("cpu")}
        communicator = ShmCommunicator(GroupContext(store=store, timeout=timedelta(seconds=60), **place))
        with pytest.raises(ValueError, match="the same call, on tensors of different sizes"):
            communicator.all_reduce(torch.ones(1 + rank), ReduceOp.SUM, False, SIGNATURE).wait()
        communicator.shutdown()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(functools.partial(reduce, dist.HashStore()), range(2)))


def test_float16_sum_may_pass_beyond_its_range(groups):
    tensors = [torch.tensor([value], dtype=torch.float16) for value in (60_000, 60_000, -60_000)]
    all_reduce(groups[3], tensors, ReduceOp.SUM)
    assert [tensor.item() for tensor in tensors] == [60_000] * 3


def test_thread_that_flushes_denormals_gets_the_same_bits(groups):
    tensors = [torch.ones(1, dtype=torch.int32).view(torch.float32) for _ in range(2)]
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_flush_denormal, False)
        flushes = torch.set_flush_denormal(True)
        all_reduce(groups[2], tensors, ReduceOp.SUM)
        assert not flushes or (tensors[0] * 2).view(torch.int32).item() == 0  # The thread's mode is as it was.
    assert [tensor.view(torch.int32).item() for tensor in tensors] == [2, 2]


@SEEDED
@given(data=st.data())
def test_messages(groups, data):
    """All sends and receives are started in a random order, but for that of each route."""
    ranks, routes = groups[3], st.tuples(st.permutations(range(3)), st.sampled_from([0, 256, 2**31 - 1]))
    lengths = st.integers(1, 300) | st.integers(10_000, 20_000) | st.integers(300_000, 600_000)
    drawn = data.draw(st.lists(st.tuples(routes, lengths), min_size=1, max_size=12))
    generator, queues, pairs = torch.Generator().manual_seed(0), {}, []
    for ((sender, receiver, _), tag), length in drawn:
        sent, received = random_values(length, torch.uint8, generator), torch.zeros(length, dtype=torch.uint8)
        queues.setdefault((ranks[sender].send, receiver, tag), []).append(sent)
        queues.setdefault((ranks[receiver].recv, sender, tag), []).append(received)
        pairs.append((sent, received))
    keys, handles = [key for key, queue in queues.items() for _ in queue], []
    for index in data.draw(st.permutations(range(len(keys)))):
        hook, peer, tag = keys[index]
        handles.append(hook(queues[keys[index]].pop(0), peer, tag, SIGNATURE))
    for handle in handles:
        handle.wait()
    assert all(torch.equal(*pair) for pair in pairs)
