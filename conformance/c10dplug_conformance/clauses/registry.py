"""wait_tensor and torch's work registry, which ties a tensor's storage to the works that will write it."""

from __future__ import annotations

import gc
from collections.abc import Callable

import torch
import torch.distributed as dist

from ..kit import internals
from ..kit.call import Call
from ..kit.compiling import COMPILER, compile_graph
from ..kit.internals import functional, in_flight_context, registry_size, wait_tensor
from ..kit.operations import ALL_OPS, COLLECTIVES, EAGER_OPS, FUNCTIONAL_OPS, OPERATIONS, WORK_OPS
from ..kit.rank import Rank
from ..kit.waiting import can_wait, stay_away, verify_with_late_peer
from ..model import MUST, clause, grid
from .workload_support import PARALLELISM

_REGISTERING = [op for op in EAGER_OPS if can_wait(op, "wait_tensor")]


def _counter(rank: Rank) -> Callable[[str, int], bool]:
    """Compares the registry's growth since now; an earlier case may have leaked."""
    start = registry_size()
    return lambda when, expected: rank.expect_equal(f"new registry entries {when}", registry_size() - start, expected)


@clause(
    "REG-1",
    MUST,
    rule="A functional collective adds one registry entry for each result, and wait_tensor pops it.",
    why="The entry is the only link from a result to its work. One that stays keeps the work's tensors for ever.",
    fix="Return a work from every asynchronous call, and leave registering it to torch.",
    cases=grid(op=FUNCTIONAL_OPS, context=("outside", "inside")),
)
def functional_entries(rank: Rank, op: str, context: str) -> None:
    def check() -> None:
        call, expect_entries = Call(rank, op), _counter(rank)
        call.start()
        expect_entries("after the call", len(call.results))
        for left, result in reversed(list(enumerate(call.results))):
            wait_tensor(result)
            if context == "outside":  # Inside, a work's wait() also drops its other entries.
                expect_entries("after a wait_tensor", left)
        expect_entries("after wait_tensor on every result", 0)
        call.check()

    if context == "inside":
        with in_flight_context():
            check()
    else:
        check()


@clause(
    "REG-2",
    MUST,
    rule="wait_tensor waits and pops when it is given a view of the result, or is called on another thread.",
    why="Entries belong to storages. Autograd waits on a thread of its own for what the forward pass issued.",
    fix="Do not tie a work to a tensor object or to the thread that issued it.",
    ranks=2,
    cases=grid(op=FUNCTIONAL_OPS, through=("view", "empty_view", "thread")),
)
def other_routes(rank: Rank, op: str, through: str) -> None:
    call, expect_entries = Call(rank, op), _counter(rank)
    if call.me == call.awaited:
        stay_away(call, "issued")
    call.start()
    rank.post("issued")
    for result in call.results:
        if through == "thread":
            rank.in_thread(lambda result=result: wait_tensor(result)).result()  # type: ignore[misc]
        else:
            wait_tensor(result[1:] if through == "view" else result[:0])
    call.check(call.snapshot())
    expect_entries("after wait_tensor", 0)


@clause(
    "REG-3",
    MUST,
    rule="Inside the in-flight context an eager asynchronous operation registers its work, and work.wait() pops it.",
    why="Backends that never unregistered ran out of memory, since each entry keeps its tensors.",
    fix="In C++, call c10d::unregister_work in wait() when allow_inflight_collective_as_graph_input() is true.",
    cases=grid(op=[op for op in WORK_OPS if op != "batch_isend_irecv"]),
)
def popped_by_wait(rank: Rank, op: str) -> None:
    call, expect_entries, start = Call(rank, op), _counter(rank), registry_size()
    with in_flight_context():
        works = call.start()
        added = registry_size() - start
        rank.expect(added > 0 or not call.outputs, "new registry entries after the call", "at least 1", added)
        call.wait(works)
        expect_entries("after work.wait()", 0)
    call.check()


@clause(
    "REG-4",
    MUST,
    rule="Inside the in-flight context wait_tensor completes an eager asynchronous operation, and pops its entries.",
    why="A compiled graph that takes such a tensor as its input has no work to wait on, and would read stale values.",
    fix="Let the call go through torch's dispatcher, or register the work for every output yourself.",
    ranks=2,
    cases=grid(op=_REGISTERING, way=("wait_tensor", "wait_tensor_thread")),
)
def popped_by_wait_tensor(rank: Rank, op: str, way: str) -> None:
    expect_entries = _counter(rank)
    call = verify_with_late_peer(rank, op, way)
    if call.outputs or way == "wait_tensor":  # The context is per thread, and a plain wait() outside it pops nothing.
        expect_entries("after wait_tensor", 0)


@clause(
    "REG-5",
    MUST,
    rule="Outside the in-flight context an eager operation registers nothing.",
    why="Nobody calls wait_tensor there, so every entry would leak.",
    fix="Register only when allow_inflight_collective_as_graph_input() is true.",
    cases=grid(op=EAGER_OPS),
)
def nothing_outside(rank: Rank, op: str) -> None:
    call, expect_entries = Call(rank, op), _counter(rank)
    handles = call.start()
    expect_entries("after the asynchronous call", 0)
    call.wait(handles)
    call.check()
    Call(rank, op, seed=1).verify()
    expect_entries("after the blocking call", 0)


@clause(
    "REG-6",
    MUST,
    rule="A blocking operation inside the in-flight context leaves no registry entry.",
    why="The caller gets no work, so nothing could ever pop the entry.",
    fix="Unregister the work in wait(), which torch calls on the caller's behalf.",
    cases=grid(op=EAGER_OPS),
)
def blocking_inside(rank: Rank, op: str) -> None:
    call, expect_entries = Call(rank, op), _counter(rank)
    with in_flight_context():
        call.run()
        expect_entries("after the call", 0)
    call.check()


@clause(
    "REG-7",
    MUST,
    rule="Two collectives on one tensor count as two entries, and one wait_tensor completes both, in the order issued.",
    why="Stock Gloo runs the two at the same time on the same memory.",
    fix="Start an operation only when the earlier ones of the group that share its memory have finished.",
    ranks=2,
    cases=grid(form=("functional", "eager"), second=("all_reduce", "broadcast"), size=(5, 20000)),
)
def two_on_one_tensor(rank: Rank, form: str, second: str, size: int) -> None:
    name, last = rank.world.group_name, rank.size - 1
    for seed in range(10):  # The fault is a race.
        call, expect_entries = Call(rank, "barrier", dtype="int32", shape=(size,), seed=seed), _counter(rank)
        pieces = [call.data(member) // rank.size for member in range(rank.size)]
        total = sum(pieces[1:], pieces[0]).long()
        tensor = pieces[rank.index].long().to(rank.device)
        with in_flight_context():
            if form == "functional":
                functional.all_reduce_(tensor, "sum", name)
                if second == "all_reduce":
                    functional.all_reduce_(tensor, "sum", name)
                else:
                    functional.broadcast_(tensor, last, name)
            else:
                dist.all_reduce(tensor, async_op=True)
                if second == "all_reduce":
                    dist.all_reduce(tensor, async_op=True)
                else:
                    dist.broadcast(tensor, last, async_op=True)
            expect_entries("after both calls", 2)
            wait_tensor(tensor)
            expect_entries("after wait_tensor", 0)
        rank.expect_tensor("the tensor", tensor, total * rank.size if second == "all_reduce" else total)


@clause(
    "REG-8",
    MUST,
    rule="A process that leaves work unwaited exits with status 0.",
    why="The registry is destroyed after the interpreter, so a work that needs Python then crashes the process.",
    fix="Finish or drop outstanding works in an atexit handler, and stop threads before the interpreter does.",
    cases=grid(form=("functional", "eager"), group=("alive", "destroyed")),
    exits=True,
    quick=1,
)
def exit_with_unwaited_work(rank: Rank, form: str, group: str) -> None:
    call = Call(rank, "functional.all_reduce" if form == "functional" else "all_reduce")
    with in_flight_context():
        call.start()
    rank.keep(call.results)
    Call(rank, "all_reduce", seed=1).verify()
    rank.meet()
    if group == "destroyed":
        dist.destroy_process_group()


@clause(
    "REG-9",
    MUST,
    rule="wait_tensor works after every Python reference to the work has been dropped and collected.",
    why="The registry holds the C++ half of a work. If the Python half is gone, the wait does nothing or crashes.",
    fix="Keep a work that is written in Python alive until it has been waited on.",
    ranks=2,
    cases=grid(op=[op for op in ALL_OPS if can_wait(op, "wait_tensor")]),
    quick=6,
)
def work_dropped(rank: Rank, op: str) -> None:
    call, expect_entries = Call(rank, op), _counter(rank)
    if call.me == call.awaited:
        stay_away(call, "collected")
    with in_flight_context():
        works = call.start()
        if call.results:
            works = []
        gc.collect()
        rank.post("collected")
        for result in call.results:
            wait_tensor(result)
        call.wait(works)
    call.check(call.snapshot())
    expect_entries("after wait_tensor", 0)


@clause(
    "REG-10",
    MUST,
    rule="wait_tensor returns its argument, and does nothing more the second time.",
    why="Compiled code and tensor subclasses wait again on a tensor that has been changed since.",
    fix="Copy results back once, not in every wait().",
    cases=grid(op=FUNCTIONAL_OPS),
)
def idempotent(rank: Rank, op: str) -> None:
    call = Call(rank, op)
    call.start()
    for result, expected in zip(call.results, call.expected, strict=True):
        assert expected is not None
        rank.expect(wait_tensor(result) is result, "what wait_tensor returns", "its argument", "another tensor")
        result.add_(1)  # The next result's wait may reach the same work again.
    for result, expected in zip(call.results, call.expected, strict=True):
        assert expected is not None
        rank.expect_tensor("a result changed after its first wait", wait_tensor(result), expected + 1)


@clause(
    "REG-11",
    MUST,
    rule="Waiting for one operation pops no entry of another, and does not wait for a later one.",
    why="A wait that drains more than its own work deadlocks when a peer issues the later operation only afterwards.",
    fix="Unregister the work itself, not everything that is registered on its storage.",
    ranks=2,
    cases=grid(storage=("separate", "shared")),
)
def independent_entries(rank: Rank, storage: str) -> None:
    both = torch.full((2, 4), rank.index + 1.0, device=rank.device)
    first, second = both if storage == "shared" else (both[0].clone(), both[1].clone())
    total, expect_entries = torch.full((4,), rank.size * (rank.size + 1) / 2), _counter(rank)
    with in_flight_context():
        early = dist.all_reduce(first, async_op=True)
        if rank.is_last:
            early.wait()
            rank.has_posted(range(rank.size - 1), "first is done", None)
        dist.all_reduce(second, async_op=True)
        with rank.promptly("wait() on the first operation, while a peer has not issued the second"):
            early.wait()
        rank.post("first is done")
        rank.expect_tensor("the first result", first, total)
        wait_tensor(second)
        rank.expect_tensor("the second result", second, total)
        expect_entries("after both were waited for", 0)


@clause(
    "REG-12",
    MUST,
    rule="The result of a functional collective's Python wrapper waits when it is first computed with.",
    why="DTensor and user code never call wait_tensor; they rely on AsyncCollectiveTensor.",
    fix="See REG-1: the wrapper finds the work through the registry.",
    ranks=2,
    preload=PARALLELISM,
)
def waits_on_use(rank: Rank) -> None:
    call, expect_entries = Call(rank, "barrier"), _counter(rank)
    if rank.is_last:
        stay_away(call, "issued")
    result = internals.wrappers.all_reduce(call.data(call.me).to(rank.device), "sum", rank.world)
    rank.post("issued")
    view = result.view(-1)
    expect_entries("after taking a view", 1)
    rank.expect_tensor("the result plus one", view + 1, call.reduced().view(-1) + 1)
    expect_entries("after arithmetic", 0)


@clause(
    "REG-13",
    MUST,
    rule="An operation issued eagerly in the in-flight context can be waited for inside torch.compile(fullgraph=True).",
    why="This is how communication overlaps with a compiled region, and it rests on the registry alone.",
    fix="See REG-4.",
    ranks=2,
    cases=grid(op=("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")),
    preload=COMPILER,
    quick=0,
    deadline=600,
)
def compiled_wait(rank: Rank, op: str) -> None:
    # Every operation gets an output of one shape, so that they share a compiled graph.
    shape = (3, 5) if op in ("all_gather_into_tensor", "all_to_all_single") else (3 * rank.size, 5)
    graph = compile_graph(rank, _wait_and_double, torch.zeros(3 * rank.size, 5, device=rank.device))
    if graph.source is not None:
        rank.expect("wait_tensor" in graph.source, "the code that Inductor generated", "calls wait_tensor", "does not")
    call, expect_entries = Call(rank, op, shape=shape), _counter(rank)
    rank.meet()
    if call.me == call.awaited:
        stay_away(call, "issued")
    with in_flight_context():
        call.start()
        rank.post("issued")
        doubled = graph.run(call.results[0])
    assert call.expected[0] is not None
    rank.expect_tensor("what the compiled function returns", doubled, call.expected[0] * 2)
    expect_entries("after the compiled function", 0)


def _wait_and_double(tensor: torch.Tensor) -> torch.Tensor:
    return functional.wait_tensor(tensor) * 2


@clause(
    "REG-14",
    MUST,
    rule="Many operations in a row leave the registry as they found it.",
    why="A leak that hits one call in many, or only while others are in flight, still ends a long job.",
    fix="Unregister on every path through wait(), the one for a work that has already completed too.",
    cases=grid(waiting=("at_once", "at_the_end")),
    quick=1,
)
def no_growth(rank: Rank, waiting: str) -> None:
    ops = [op for op in rank.claimed(COLLECTIVES) if OPERATIONS[op].returns != "futures"]
    expect_entries, pending = _counter(rank), []
    with in_flight_context():
        for seed, op in enumerate(ops * 2):
            call = Call(rank, op, seed=seed)
            pending.append((call, call.start()))
            if waiting == "at_once":
                call.wait(pending.pop()[1])
        for call, works in pending:
            call.wait(works)
            call.check()
    expect_entries(f"after {2 * len(ops)} operations", 0)
