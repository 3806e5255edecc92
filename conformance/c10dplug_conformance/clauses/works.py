"""Works and futures: every operation, through every way of waiting for it."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from ..kit.call import Call
from ..kit.operations import (
    ALL_OPS,
    BASIC_COLLECTIVES,
    BASIC_OPS,
    COLLECTIVES,
    DATA_OPS,
    EAGER_OPS,
    OPERATIONS,
    WORK_OPS,
)
from ..kit.rank import Rank
from ..kit.waiting import (
    WAYS,
    can_wait,
    complete,
    future_of,
    has_futures,
    is_complete,
    post_from_thread,
    shows_completion,
    stay_away,
    verify_with_late_peer,
    warm_up,
)
from ..model import MUST, SHOULD, clause, grid

_PLAIN_WAYS = ("blocking", "wait", "wait_timeout", "thread")


@clause(
    "WORK-1",
    MUST,
    rule="When a blocking call, wait() or wait_tensor returns, the outputs are filled, however late a peer is.",
    why="A wait that returns early is invisible while the ranks happen to run in step.",
    fix="Block in wait() until the transfer and any copy after it have ended, or order the current stream after them.",
    ranks=2,
    cases=grid(can_wait, op=DATA_OPS, way=_PLAIN_WAYS)
    + grid(op=[op for op in DATA_OPS if op not in EAGER_OPS], way=("wait_tensor",)),
)
def waits(rank: Rank, op: str, way: str) -> None:
    verify_with_late_peer(rank, op, way)


@clause(
    "WORK-2",
    MUST,
    rule="Every work has a future, which completes without a call of wait() and not before the outputs are filled. "
    "That of a send or a receive may be refused.",
    why="DDP is built on futures, and reads gradients in their callbacks.",
    fix="Implement getFuture() for every operation, and complete it from the code that sees the transfer end.",
    ranks=2,
    cases=grid(can_wait, op=[op for op in EAGER_OPS if op in DATA_OPS], way=("future", "callback")),
)
def futures(rank: Rank, op: str, way: str) -> None:
    with rank.promptly("waiting on the future", seconds=5):
        verify_with_late_peer(rank, op, way)


@clause(
    "WORK-3",
    MUST,
    rule="is_completed() turns True without a call of wait(), and not before the outputs are filled.",
    why="Programs that overlap work poll, and spin for ever if only wait() makes progress.",
    fix="Ask the library in isCompleted(), or track completion on a thread.",
    ranks=2,
    cases=grid(op=[op for op in EAGER_OPS if op in DATA_OPS]),
    quick=6,
)
def polling(rank: Rank, op: str) -> None:
    verify_with_late_peer(rank, op, "poll")


@clause(
    "WORK-4",
    MUST,
    rule="No rank leaves a barrier before every rank has entered it.",
    why="Programs use it to order files and other effects outside the backend.",
    fix="Block the host, not only a stream, until all ranks have arrived.",
    ranks=2,
    cases=grid(way=[way for way in WAYS if can_wait("barrier", way)]),
)
def barrier(rank: Rank, way: str) -> None:
    for late in range(rank.size):
        rank.made_progress()
        call = Call(rank, "barrier", root=late)
        if rank.index == late:
            stay_away(call, f"entering {late}")
            early = [peer for peer in range(rank.size) if rank.has_posted([peer], f"left {late}")]
            rank.expect_equal(f"ranks that left before rank {late} entered", early, [])
        complete(call, way, lambda late=late: rank.post(f"entering {late}"))  # type: ignore[misc]
        if way in ("future", "callback") and rank.device.type != "cpu":
            torch.ones(1, device=rank.device).cpu()  # A device's future orders the stream, and does not block the host.
        rank.post(f"left {late}")


@clause(
    "WORK-5",
    MUST,
    rule="An asynchronous call returns before its peers have issued theirs, and is then not yet complete.",
    why="Otherwise nothing overlaps, and ranks that use two groups in different orders deadlock.",
    fix="Queue the operation for a thread or a stream. Only the first call of a kind may block, to connect.",
    ranks=2,
    cases=grid(op=ALL_OPS),
    quick=12,
)
def does_not_block(rank: Rank, op: str) -> None:
    call = Call(rank, op)
    warm_up(call)
    if call.me == call.awaited:
        rank.has_posted([peer for peer in call.members if peer != rank.index], "issued", None)
    with rank.promptly("issuing the call, and asking is_completed(), while a peer is absent"):
        handles = call.start()
        if call.needs_awaited and handles and shows_completion(rank, handles[0]):
            rank.expect(not all(map(is_complete, handles)), "is_completed() while a peer is absent", False, True)
    rank.post("issued")
    call.wait(handles)
    call.check()


@clause(
    "WORK-6",
    MUST,
    rule="wait() returns True, and a second wait() returns at once and writes nothing.",
    why="The registry and the caller may both wait. A second copy undoes whatever the program did in between.",
    fix="Remember that the work has finished.",
    cases=grid(op=WORK_OPS),
)
def second_wait(rank: Rank, op: str) -> None:
    call = Call(rank, op)
    works = call.start()
    for work in works:
        rank.expect_equal("what wait() returns", work.wait(), True)
    call.check()
    for result in call.results:
        result.fill_(7)
    with rank.promptly("a second wait()"):
        for work in works:
            rank.expect_equal("what a second wait() returns", work.wait(), True)
    for result in call.results:
        rank.expect_tensor("an output that was changed between two waits", result, torch.full(result.shape, 7.0))
    rank.expect(rank.eventually(lambda: all(map(is_complete, works))), "is_completed() after wait()", True, False)


def _expect_outputs(rank: Rank, what: str, value: object, call: Call) -> None:
    """The value holds tensors that together are the call's outputs, whichever way they are cut up and nested."""
    tensors = tree_leaves(value)
    if not all(isinstance(item, torch.Tensor) for item in tensors):
        rank.expect(False, what, "a list of tensors", repr(value)[:200])
    elif rank.expect(len(tensors) > 0, what, "the outputs", "an empty list"):
        expected = [tensor.reshape(-1) for tensor in call.expected if tensor is not None]
        rank.expect_tensor(what, torch.cat([tensor.reshape(-1) for tensor in tensors]), torch.cat(expected))


def _has_outputs(call: Call) -> bool:
    return bool(call.expected) and all(tensor is not None for tensor in call.expected)


_SINGLE_WORK_OPS = [op for op in BASIC_OPS if OPERATIONS[op].returns == "works" and op != "batch_isend_irecv"]


@clause(
    "WORK-7",
    MUST,
    rule="A work's future holds the operation's outputs.",
    why="DDP's communication hooks take the reduced bucket from future.value()[0].",
    fix="Complete the future with the list of output tensors.",
    cases=grid(op=_SINGLE_WORK_OPS, asked=("before_wait", "after_wait")),
)
def future_value(rank: Rank, op: str, asked: str) -> None:
    call = Call(rank, op)
    for work in call.start():
        if not has_futures(call, [work]):
            work.wait()
            continue
        if asked == "after_wait":
            work.wait()
        with rank.promptly("waiting on the future"):
            value = work.get_future().wait()
        if _has_outputs(call):
            _expect_outputs(rank, "the future's value", value, call)


@clause(
    "WORK-8",
    SHOULD,
    rule="After wait(), result() gives the operation's outputs.",
    why="Code that is handed only the work has no other way to them.",
    fix="Keep the output tensors in the work, and return them from result().",
    cases=grid(op=_SINGLE_WORK_OPS),
)
def result(rank: Rank, op: str) -> None:
    call = Call(rank, op)
    for work in call.start():
        work.wait()
        if _has_outputs(call):
            _expect_outputs(rank, "result()", work.result(), call)


@clause(
    "WORK-9",
    MUST,
    rule="all_reduce_coalesced and all_gather_coalesced return futures that torch.futures.wait_all accepts.",
    why="These two hand the caller a future in place of a work, so it is the only way to their results.",
    fix="Implement getFuture() for them, with the list of outputs as its value.",
    cases=grid(op=[op for op in BASIC_OPS if OPERATIONS[op].returns == "futures"], dtype=("float32", "int64")),
)
def wait_all(rank: Rank, op: str, dtype: str) -> None:
    calls = [Call(rank, op, dtype=dtype, seed=seed) for seed in range(3)]
    values = torch.futures.wait_all([future for call in calls for future in call.start()])
    for call, value in zip(calls, values, strict=True):
        call.check()
        _expect_outputs(rank, "the future's value", value, call)


@clause(
    "WORK-10",
    MUST,
    rule="Many operations can be in flight at once, and can be waited for in any order.",
    why="DDP and FSDP2 keep several buckets in flight. Scratch memory that operations share mixes them up.",
    fix="Give each operation its own state, and make progress whichever work is waited on.",
    cases=grid(op=[*BASIC_COLLECTIVES, "mixed"], order=("reversed", "by_rank")),
    quick=4,
)
def many_in_flight(rank: Rank, op: str, order: str) -> None:
    ops = rank.claimed(COLLECTIVES) if op == "mixed" else [op] * 8
    calls = [Call(rank, each, shape=(1 + 500 * (seed % 3), 2), seed=seed) for seed, each in enumerate(ops)]
    pending = [(call, call.start()) for call in calls]
    turn = 3 * rank.index % len(pending)
    for call, handles in reversed(pending) if order == "reversed" else pending[turn:] + pending[:turn]:
        call.wait(handles)
        call.check()


@clause(
    "WORK-11",
    MUST,
    rule="Collectives of a group take effect in the order issued, so one may read what an unwaited one writes.",
    why="Stream-ordered libraries give this, and programs rely on it without knowing.",
    fix="Run a group's collectives one after another. Copy a strided input when its turn comes, not when it is issued.",
    ranks=2,
    cases=grid(
        second=("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "broadcast"),
        mode=("async", "sync"),
    ),
)
def issue_order(rank: Rank, second: str, mode: str) -> None:
    first = Call(rank, "all_reduce", dtype="int64", reduction="max", shape=(2 * rank.size,))
    tensor, reduced = first.results[0], first.reduced()
    mine = reduced.chunk(rank.size)[rank.index]
    expected = {
        "all_gather_into_tensor": reduced.repeat(rank.size),
        "reduce_scatter_tensor": mine,
        "all_to_all_single": mine.repeat(rank.size),
        "broadcast": reduced,
    }[second]
    output = tensor if second == "broadcast" else torch.zeros_like(expected, device=rank.device)
    arguments = {"broadcast": (tensor, 0), "reduce_scatter_tensor": (output, tensor, dist.ReduceOp.MAX)}
    if first.me == first.awaited:
        stay_away(first, "issued")
    works = first.start()
    rank.post("issued")
    if later := getattr(dist, second)(*arguments.get(second, (output, tensor)), async_op=mode == "async"):
        later.wait()
    rank.expect_tensor(f"the result of {second} on the result of an unwaited all_reduce", output, expected)
    first.wait(works)


@clause(
    "WORK-12",
    MUST,
    rule="A future's callback may issue another collective of the same group.",
    why="DDP's compression hooks chain collectives in callbacks.",
    fix="Hold no lock while completing a future, and do not run callbacks on the only thread that makes progress.",
    ranks=2,
    cases=grid(inner=("returned", "waited_on")),
)
def collective_in_callback(rank: Rank, inner: str) -> None:
    first, second = Call(rank, "all_reduce"), Call(rank, "all_reduce", seed=1)
    works: list[dist.Work] = []

    def chain(_: object) -> None:
        works.extend(second.start())
        if inner == "waited_on":  # As PowerSGD does.
            future_of(works[0]).wait()

    if first.me == first.awaited:
        stay_away(first, "chained")
    chained = future_of(first.start()[0]).then(chain)
    rank.post("chained")
    with rank.promptly("a collective issued in a callback", seconds=5):
        chained.wait()
        second.wait(works)
    first.check()
    second.check()


@clause(
    "WORK-13",
    MUST,
    rule="Other Python threads run while one waits.",
    why="Data loaders and watchdogs are threads. A wait that holds the GIL stops them, and what would end the wait.",
    fix="Release the GIL around every call that can block.",
    ranks=2,
    cases=grid(op=("all_reduce", "barrier", OPERATIONS["send_recv"].name), way=("blocking", "wait", "future")),
)
def releases_the_gil(rank: Rank, op: str, way: str) -> None:
    call = Call(rank, op)
    if call.me == call.awaited:
        rank.has_posted([peer for peer in call.members if peer != rank.index], "ticked", None)
    with rank.promptly("another thread's turn, and then the wait", seconds=5):
        call.check(complete(call, way, lambda: post_from_thread(rank, "ticked")))


@clause(
    "WORK-14",
    SHOULD,
    rule="The work of a send or a receive has a future.",
    why="Without one, a program needs a thread for each message that it wants to be told of.",
    fix="Implement getFuture() for sends, receives and batches of them.",
    cases=grid(op=[op for op in BASIC_OPS if op not in COLLECTIVES]),
)
def message_futures(rank: Rank, op: str) -> None:
    call = Call(rank, op)
    call.check(complete(call, "future"))
    rank.expect("refused" not in rank.notes, f"get_future() of {op}", "a future", rank.notes.get("refused"))
