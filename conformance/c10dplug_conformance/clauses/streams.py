"""Devices with streams, on which a wait orders a stream and the host runs ahead."""

from __future__ import annotations

import functools
import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..kit import oracle
from ..kit.call import BatchedCall, Call, verify_or_refuse
from ..kit.load import load_for
from ..kit.operations import BASIC_OPS, DATA_OPS, OPERATIONS, partner_of
from ..kit.rank import Rank
from ..kit.streams import load_fill_kernel, overwrite_early, produce_late
from ..kit.waiting import can_wait, complete, new_shape, others, stay_away, warm_up
from ..model import MUST, Choice, Params, clause, grid

#: Issues a call and waits for it, and returns a snapshot. It calls its second argument just before the wait.
Finish = Callable[[Call, Callable[[], object]], list[torch.Tensor]]

_WAYS = ("blocking", "wait", "wait_tensor", "future", "callback")
_PLAIN_WAYS = _WAYS[:2]
#: The least bytes of one rank's share.
_SIZES = {"small": 0, "medium": 2**16, "large": 2**20}
_OF_TRAINING = "float32", "bfloat16", "float16", "int64"
_BATCHED_OPS = "all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "broadcast", "reduce"
#: A backend may take a cheaper path once it has seen a call this often.
_CALLS_TO_LEARN = 3
_REUSED = 0x77
#: How much a case allocates in the hope of getting a freed block back.
_MOST_REUSERS, _MOST_REUSING_BYTES = 256, 2**25


def _ordered_cases() -> list[Params]:
    in_every_way = (*BASIC_OPS, "functional.all_reduce")
    rest = [op for op in DATA_OPS if op not in in_every_way]
    reducing = [op for op in BASIC_OPS if OPERATIONS[op].reduces and op != "all_reduce"]
    copying = [op for op in BASIC_OPS if not OPERATIONS[op].reduces]
    rarer = [dtype for dtype in oracle.COMMON_DTYPES if dtype not in _OF_TRAINING]
    return [
        *grid(can_wait, op=in_every_way, way=_WAYS),
        *grid(op=[op for op in rest if OPERATIONS[op].returns == "works"], way=_PLAIN_WAYS),
        *grid(op=[op for op in rest if OPERATIONS[op].returns == "tensors"], way=["wait_tensor"]),
        *grid(op=_BATCHED_OPS, way=_PLAIN_WAYS, form=[Choice("batched", ["coalescing"])]),
        *grid(op=["all_to_all_single"], way=_PLAIN_WAYS, form=["uneven"]),
        *grid(op=["all_reduce"], way=_PLAIN_WAYS, dtype=_OF_TRAINING, size=_SIZES),
        *grid(op=["all_reduce"], way=["wait"], dtype=rarer, size=["small"]),
        *grid(op=reducing, way=["wait"], dtype=["bfloat16"], size=["small"]),
        *grid(op=reducing, way=["wait"], dtype=["float32"], size=["large"]),
        *grid(op=copying, way=["blocking"], dtype=["uint8"], size=["medium"]),
        *grid(op=copying, way=["wait"], dtype=["float64"], size=["large"]),
    ]


def _new_call(rank: Rank, op: str, dtype: str = "float32", size: str = "small", form: str = "alone") -> Call | None:
    """A call that the group has not seen, though it has connected for one like it. None if the dtype is refused."""
    rows, columns = new_shape(rank)
    rows += _SIZES[size] // getattr(torch, dtype).itemsize // columns
    choices: dict[str, Any] = {"dtype": dtype, "uneven": form == "uneven"}
    alike = Call(rank, op, shape=(rows + 1, columns), seed=1, **choices)
    if dtype in oracle.CORE_DTYPES:
        alike.run()
    elif not verify_or_refuse(alike, once=True):
        return None
    rank.meet()
    return (BatchedCall if form == "batched" else Call)(rank, op, shape=(rows, columns), **choices)


def _repeats(first: Call, run: Callable[[Call], object]) -> Iterator[Call]:
    """The call, and then equal ones that the backend has learnt."""
    yield first
    call = first.again()
    for _ in range(_CALLS_TO_LEARN - 1):
        run(call)
    while True:
        call = call.again()
        call.rank.meet()
        yield call


def _race(first: Call, finish: Finish) -> None:
    """The ranks take turns. A late one's inputs are behind a load, and an early one reads and writes once it may."""
    rank, is_awaited = first.rank, first.me == first.awaited
    load_for(rank.device)  # Now, while no peer is waiting.
    rank.meet()
    calls = _repeats(first, lambda call: finish(call, lambda: None))
    for is_late in is_awaited, not is_awaited, is_awaited:
        call = next(calls)
        post = functools.partial(rank.post, key := f"ready in repetition {call.repetition}")
        if is_late:
            post()
            stay_away(call, key)
            if not produce_late(call):
                rank.notes["not_run"] = "the host does not get ahead of this device, so no input can be late"
        snapshot = finish(call, post)
        overwrite_early(call)
        call.check(snapshot)


@clause(
    "STREAM-1",
    MUST,
    rule="An operation follows the work on the current stream, and every way of waiting orders that stream after it.",
    why="With the device busy, a missing dependency sends old inputs or hands over old outputs.",
    fix="Have your stream wait for the current one, and have wait() and the future wait for an event after the call.",
    needs=["stream-order"],
    ranks=2,
    cases=_ordered_cases(),
    crossed=("dtype", "size"),
)
def ordered(rank: Rank, op: str, way: str, **choices: str) -> None:
    def finish(call: Call, issued: Callable[[], object]) -> list[torch.Tensor]:
        # A future orders a stream only through the tensors that it holds, and a rank that only sends has none.
        return complete(call, "wait" if way in ("future", "callback") and not call.results else way, issued)

    with torch.Stream(rank.device):  # Unlike the default stream, it is ordered with no other by accident.
        if first := _new_call(rank, op, **choices):
            _race(first, finish)


@clause(
    "STREAM-2",
    MUST,
    rule="wait() orders the stream that is current when it is called, which need not be the one that issued the call.",
    why="FSDP issues on a stream of its own and waits on the compute stream.",
    fix="Look up the current stream in wait(), every time.",
    needs=["stream-order"],
    ranks=2,
    cases=grid(op=[op for op in BASIC_OPS if OPERATIONS[op].returns == "works"]),
)
def waits_elsewhere(rank: Rank, op: str) -> None:
    def finish(call: Call, issued: Callable[[], object]) -> list[torch.Tensor]:
        works = call.start()
        issued()
        snapshots = []
        for _ in range(2):
            with torch.Stream(rank.device) as stream:
                call.wait(works)
                snapshots.append((stream, call.snapshot()))
        for stream, _ in snapshots:
            stream.synchronize()
        for index, (first, second) in enumerate(zip(snapshots[0][1], snapshots[1][1], strict=True)):
            rank.expect_tensor(f"result {index} of {call.name} on a second stream that waits", second, first)
        return snapshots[0][1]

    if first := _new_call(rank, op):
        _race(first, finish)


@clause(
    "STREAM-3",
    MUST,
    rule="Neither a blocking call nor a wait without a timeout holds the host, except for a barrier.",
    why="The host has to run ahead to keep the device fed, and cannot wait at all while a graph is captured.",
    fix="Run a call with async_op=False on the current stream, and never synchronise in wait().",
    needs=["streams"],
    ranks=2,
    cases=grid(can_wait, op=BASIC_OPS, way=("blocking", "wait", "future")),
)
def host_runs_ahead(rank: Rank, op: str, way: str) -> None:
    warm_up(first := Call(rank, op, shape=new_shape(rank)))
    for call in itertools.islice(_repeats(first, lambda call: complete(call, way)), 2):
        key = f"returned in repetition {call.repetition}"
        if call.me == call.awaited:
            rank.has_posted(others(call), key, None)
        with rank.promptly("the call and its wait, while a peer is absent"):
            snapshot = complete(call, way)
        rank.post(key)
        call.check(snapshot)


@clause(
    "STREAM-4",
    MUST,
    rule="A tensor that the caller frees is not reused until the queued operation is done with it.",
    why="A caching allocator hands freed memory to the next tensor of its own stream at once.",
    fix="Call record_stream on the tensors, or keep them until the operation has ended or wait() has ordered the "
    "current stream. The work alone cannot keep them, since the caller may drop it.",
    needs=["stream-order"],
    ranks=2,
    cases=[
        *grid(op=[op for op in DATA_OPS if "input" in OPERATIONS[op].takes]),
        *grid(op=[op for op in BASIC_OPS if "input" in OPERATIONS[op].takes], size=["large"]),
        *grid(op=["all_gather_into_tensor", "reduce_scatter_tensor"], dtype=["bfloat16"]),
        *grid(op=BASIC_OPS, freed=["with_work"]),
        *grid(op=["all_reduce"], dtype=["bfloat16"], freed=["with_work"]),
        *grid(op=["all_reduce"], size=["large"], freed=["with_work"]),
    ],
)
def freed_tensors(rank: Rank, op: str, freed: str = "inputs", **choices: str) -> None:
    if (first := _new_call(rank, op, **choices)) is None:
        return
    obstacle = _obstacle(first)
    calls = _repeats(first, lambda call: call.wait(call.start()))
    # The last round has nothing ahead of the call, since a backend may have a path for a call that is alone.
    for late, ahead in (first.awaited, obstacle), (first.receiver, obstacle), (first.awaited, list):
        call = next(calls)
        reusers = _free_and_reuse(call, call.me == late, ahead, freed == "with_work")
        for work in obstacle():  # It ends after the call, whose work may be gone.
            work.wait()
        call.check()
        is_intact = all(bool((each.cpu() == _REUSED).all()) for each in reusers)
        rank.expect(is_intact, "tensors in the place of freed ones", "unchanged", "written to")


def _obstacle(call: Call) -> Callable[[], list[Any]]:
    """Issues an operation that needs the late rank. The call queues behind it, and cannot read its inputs yet."""
    cell, other = (torch.zeros(1, device=call.rank.device) for _ in range(2))
    partner = partner_of(call)

    def start() -> list[Any]:
        if call.operation.flow == "ring":  # Messages may have a queue of their own.
            before, after = (call.me - 1) % call.size, (call.me + 1) % call.size
            return dist.batch_isend_irecv([dist.P2POp(dist.isend, cell, after), dist.P2POp(dist.irecv, other, before)])
        if call.operation.flow != "pairs":
            return [dist.all_reduce(cell, async_op=True)]
        return [] if partner is None else [(dist.irecv if partner < call.me else dist.isend)(cell, partner)]

    for work in start():  # A backend may block while it connects.
        work.wait()
    load_fill_kernel(call.rank.device)
    torch.accelerator.current_stream(call.rank.device).synchronize()
    call.rank.meet()
    return start


def _free_and_reuse(call: Call, is_late: bool, ahead: Callable[[], list[Any]], with_work: bool) -> list[torch.Tensor]:
    """Returns the tensors that took over the memory. A late rank keeps its outputs, which show what was sent."""
    rank, key, drops_all = call.rank, f"reused in repetition {call.repetition}", with_work and not is_late
    blocks = [(each.memory.data_ptr(), len(each.memory)) for each in call.inputs + call.outputs * drops_all]
    if is_late:
        stay_away(call, key)
    works = ahead()
    if drops_all:
        call.start()
        call.drop_outputs()
    else:
        works += call.start()
    call.drop_inputs()
    gc.collect(1)
    reusers = _allocate_over(blocks, rank.device)
    if not is_late:
        torch.accelerator.current_stream(rank.device).synchronize()
        rank.post(key)
    call.wait(works)
    return reusers


def _allocate_over(blocks: list[tuple[int, int]], device: torch.device) -> list[torch.Tensor]:
    """Filled tensors in the place of freed blocks, if the allocator hands those out. It may hand out others first."""
    held: list[torch.Tensor] = []
    reusers: list[torch.Tensor] = []
    unseen = {start + size // 2 for start, size in blocks}
    for _, size in blocks:
        for _ in range(min(_MOST_REUSERS, _MOST_REUSING_BYTES // size) // len(blocks) + 1):
            if not unseen:
                return reusers
            held.append(tensor := torch.empty(size, dtype=torch.uint8, device=device))
            covered = {middle for middle in unseen if 0 <= middle - tensor.data_ptr() < size}
            if covered or len(held) <= len(blocks):
                reusers.append(tensor.fill_(_REUSED))
            unseen -= covered
    return reusers
