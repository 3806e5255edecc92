"""Threads that share a group, and calls that pile up while a peer is away."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import as_completed
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ..kit import oracle
from ..kit.call import Call, expect_usable
from ..kit.operations import ALL_OPS, BASIC_OPS, COLLECTIVES, OPERATIONS
from ..kit.rank import Rank
from ..kit.waiting import others, stay_away, warm_up
from ..model import MUST, Choice, clause, grid
from .point_to_point import blank, message

#: Elements. The larger outgrows a socket's buffer, so that it is written in pieces.
_SIZES = {"small": 7, "large": 150_000}
_ROUNDS = {"small": 24, "large": 3}
_MEMBERS = 3
_TURNS = "all_reduce", "all_gather_into_tensor", "broadcast", "reduce_scatter_tensor", "all_to_all_single"
_INDEPENDENT = ["p2p", "concurrent-p2p"]


def _side_by_side(rank: Rank, *programs: Callable[[], object]) -> None:
    together, interval = threading.Barrier(len(programs)), sys.getswitchinterval()

    def run(program: Callable[[], object]) -> None:
        together.wait()
        program()

    sys.setswitchinterval(1e-5)
    try:
        for thread in as_completed([rank.in_thread(partial(run, program)) for program in programs]):
            thread.result()
    finally:
        sys.setswitchinterval(interval)


class _Ring:
    """Messages from each rank to the next, in numbered series. They are made beforehand, so that threads overlap."""

    def __init__(self, rank: Rank, size: str, series: int) -> None:
        self._rank, self._numel, self._rounds = rank, _SIZES[size], _ROUNDS[size]
        self._before, self._after = (rank.index - 1) % rank.size, (rank.index + 1) % rank.size
        self._sent = [self._series(rank.index, self._after, number) for number in range(series)]
        self._received = [[blank(rank, self._numel) for _ in sent] for sent in self._sent]
        # torch keeps a group's open batch in one table for all threads.
        self._batching = threading.Lock() if "coalescing" in rank.capabilities else contextlib.nullcontext()

    def _series(self, sender: int, receiver: int, number: int) -> list[torch.Tensor]:
        first = message(self._rank, sender, receiver, self._numel, number)
        return [first + turn for turn in range(self._rounds)]

    def send(self, series: int, tag: int = 0) -> None:
        for tensor in self._sent[series]:
            dist.send(tensor, self._after, tag=tag)

    def receive(self, series: int, tag: int = 0) -> None:
        for tensor in self._received[series]:
            dist.recv(tensor, self._before, tag=tag)

    def batch(self, series: int) -> None:
        for source, output in zip(self._sent[series], self._received[series], strict=True):
            send = dist.P2POp(dist.isend, source, self._after, tag=series)
            with self._batching:
                works = dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, output, self._before, tag=series)])
            for work in works:
                work.wait()

    def send_in_batches(self, issued: threading.Semaphore) -> None:
        for start in range(0, self._rounds, _MEMBERS):
            works = self._batch_of(dist.isend, self._sent[0][start : start + _MEMBERS], self._after)
            issued.release()
            for work in works:
                work.wait()

    def receive_in_batches(self, issued: threading.Semaphore) -> None:
        """Each follows a batch of sends, which is then still pending on the rank that is ahead."""
        for start in range(0, self._rounds, _MEMBERS):
            issued.acquire()
            for work in self._batch_of(dist.irecv, self._received[0][start : start + _MEMBERS], self._before):
                work.wait()

    def _batch_of(self, op: Callable[..., Any], tensors: list[torch.Tensor], peer: int) -> list[dist.Work]:
        with self._batching:
            return dist.batch_isend_irecv([dist.P2POp(op, tensor, peer) for tensor in tensors])

    def check(self, in_any_order: bool = False) -> None:
        received = [tensor.cpu() for series in self._received for tensor in series]
        expected = [
            tensor.cpu()
            for number in range(len(self._sent))
            for tensor in self._series(self._before, self._rank.index, number)
        ]
        for tensors in (received, expected) if in_any_order else ():
            tensors.sort(key=lambda tensor: tensor[:2].tolist())
        for number, pair in enumerate(zip(received, expected, strict=True)):
            self._rank.expect_tensor(f"message {number}", *pair)


@clause(
    "CONC-1",
    MUST,
    rule="Threads can share a group: for messages, for batches, and for collectives that they issue in an order which "
    "all ranks share.",
    why="Pipelines and servers send on one thread and receive on another. Messages have arrived in part that way.",
    fix="Write each message whole under a lock of its connection, and keep no state of a call in the group.",
    ranks=2,
    cases=grid(
        threads=(
            *(Choice(name, _INDEPENDENT) for name in ("sender_and_receiver", "two_senders", "beside_collectives")),
            Choice("one_way_batches", _INDEPENDENT),
            *(Choice(name, [*_INDEPENDENT, "tags"]) for name in ("tag_each", "batch_each", "listener")),
            "collectives_in_turn",
        ),
        size=_SIZES,
    ),
    quick=3,
    deadline=60,
)
def shared_group(rank: Rank, threads: str, size: str) -> None:
    if threads == "collectives_in_turn":
        _collectives_in_turn(rank, size)
        return
    ring = _Ring(rank, size, 1 if threads in ("sender_and_receiver", "beside_collectives", "one_way_batches") else 2)
    issued = threading.Semaphore(0)
    one_way = [partial(ring.send, 0), partial(ring.receive, 0)]
    programs: dict[str, list[Callable[[], object]]] = {
        "sender_and_receiver": [*one_way],
        "two_senders": [*one_way, partial(ring.send, 1), partial(ring.receive, 1)],
        "beside_collectives": [*one_way, partial(_collectives, rank, size)],
        "one_way_batches": [partial(ring.send_in_batches, issued), partial(ring.receive_in_batches, issued)],
        "tag_each": [*one_way, partial(ring.send, 1, 1), partial(ring.receive, 1, 1)],
        "batch_each": [partial(ring.batch, 0), partial(ring.batch, 1)],
        "listener": [one_way[0], partial(ring.receive, 1, 1), partial(_pass_a_listener, rank, ring, size)],
    }
    _side_by_side(rank, *programs[threads])
    ring.check(in_any_order=threads == "two_senders")


def _pass_a_listener(rank: Rank, ring: _Ring, size: str) -> None:
    """Another thread is blocked in a receive, which is answered only after all of this."""
    time.sleep(0.03)
    ring.receive(0)
    _collectives(rank, size)
    ring.send(1, 1)


def _collectives(rank: Rank, size: str) -> None:
    for op in _TURNS:
        Call(rank, op, shape=(_SIZES[size] // 7,)).verify_once()


def _collectives_in_turn(rank: Rank, size: str) -> None:
    may_issue = [threading.Semaphore(int(number == 0)) for number in range(3)]
    calls = [[Call(rank, op, shape=(_SIZES[size] // 7,), seed=seed) for op in _TURNS] for seed in range(3)]

    def drive(number: int) -> None:
        for call in calls[number]:
            may_issue[number].acquire()
            works = call.start()
            may_issue[(number + 1) % 3].release()
            call.wait(works)
            call.check()

    _side_by_side(rank, *(partial(drive, number) for number in range(3)))


@clause(
    "CONC-2",
    MUST,
    rule="Many asynchronous calls can be issued, one after another, while a peer has issued none.",
    why="A call that waits for the one before stalls the backward pass, and deadlocks ranks that use two groups.",
    fix="Queue a call behind the earlier ones, and return.",
    ranks=2,
    cases=grid(op=ALL_OPS, calls=("few",))
    + grid(op=[op for op in BASIC_OPS if "coalesced" not in op], calls=("large",))
    + grid(op=("all_reduce", OPERATIONS["send_recv"].name, "mixed"), calls=("many",)),
    quick=3,
)
def peer_away(rank: Rank, op: str, calls: str) -> None:
    count, numel = {"few": (5, 7), "large": (2, 70_000), "many": (140, 7)}[calls]
    ops = (
        [each for each in rank.claimed(ALL_OPS) if each in COLLECTIVES or each == "send_recv"]
        if op == "mixed"
        else [op]
    )
    roots = rank.size - 1, 0

    def make(number: int) -> Call:
        """Neighbours differ in every argument, so that one which the backend keeps in the group shows."""
        reduction, root = oracle.CORE_REDUCTIONS[number % 3], roots[number % 2]
        choices: dict[str, Any] = {"reduction": reduction, "root": root, "uneven": bool(number), "seed": number}
        return Call(rank, ops[number % len(ops)], shape=(numel + number % 4,), **choices)

    for each, root in itertools.product(ops, roots):
        Call(rank, each, shape=(numel,), root=root, seed=-1).run()  # The first of a kind may block, to connect.
    made = [make(number) for number in range(count)]
    rank.meet()
    if made[0].me == made[0].awaited:
        rank.has_posted(others(made[0]), "issued", None)
    with rank.promptly(f"issuing {count} calls while a peer is absent"):
        pending = [(call, call.start()) for call in made]
    rank.post("issued")
    for call, handles in pending:
        call.wait(handles)
        call.check()


@clause(
    "CONC-3",
    MUST,
    rule="Several threads can wait for one operation, and each finds its outputs filled.",
    why="A watchdog, autograd and the program may all wait. Waking only one of them hangs the others.",
    fix="Wake every waiter, and only when the outputs are filled.",
    ranks=2,
    cases=grid(op=[op for op in (*BASIC_OPS, "barrier") if OPERATIONS[op].returns == "works"]),
    quick=2,
)
def several_waiters(rank: Rank, op: str) -> None:
    call = Call(rank, op)
    if call.me == call.awaited:
        stay_away(call, "issued")
    works = call.start()

    def wait() -> None:
        rank.post("issued")
        call.wait(works)
        call.check(call.snapshot())

    with rank.promptly("three waits for one work", seconds=5):
        _side_by_side(rank, wait, wait, wait)


@clause(
    "CONC-4",
    MUST,
    rule="A group can be created, used and destroyed while another has work pending.",
    why="Checkpointing and evaluation make groups in mid-training. Tearing down shared state loses the other's work.",
    fix="Count the users of whatever groups share, and drain only the group that is destroyed.",
    ranks=2,
    cases=grid(op=("all_reduce", OPERATIONS["send_recv"].name), destroyed=("newer", "older")),
    quick=1,
)
def other_group_comes_and_goes(rank: Rank, op: str, destroyed: str) -> None:
    everyone = range(rank.size)
    older = rank.make_group(everyone) if destroyed == "older" else None
    call = Call(rank, op, group=rank.new_world())
    warm_up(call)
    # With streams, making or freeing a communicator may wait for the whole device, so nobody is held back.
    is_late = call.me == call.awaited and not rank.has_streams
    works = [] if is_late else call.start()
    with rank.promptly("another group's whole life, while a peer is absent", seconds=15):
        other = older or rank.make_group(everyone)
        expect_usable(rank, other)
        rank.meet()
        dist.destroy_process_group(other)
    rank.meet()
    call.wait(call.start() if is_late else works)
    call.check()
