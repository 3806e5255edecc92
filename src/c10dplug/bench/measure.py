"""The timing loop, which every rank runs in step."""

from __future__ import annotations

import gc
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from c10dplug.bench.case import Call, Case
from c10dplug.bench.contestant import Contestant
from c10dplug.bench.plan import REDUCTIONS, Plan
from c10dplug.bench.results import Row, Timing


class Peers:
    """The ranks of a run. They compare notes through a store, so that no figure passes through a backend under test."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._store = store
        self._exchanges = itertools.count()

    def exchange(self, value: object) -> list[Any]:
        """Return every rank's value, in rank order."""
        prefix = f"bench/{next(self._exchanges)}"
        self._store.set(f"{prefix}/{self.rank}", json.dumps(value))
        return [json.loads(self._store.get(f"{prefix}/{rank}")) for rank in range(self.size)]


def measure(plan: Plan, contestants: Sequence[Contestant], peers: Peers) -> Iterator[Row]:
    for collective, dtype in itertools.product(plan.collectives, plan.dtypes):
        for op, size in itertools.product(plan.ops if collective in REDUCTIONS else [None], plan.sizes):
            case = Case(
                collective=collective,
                nominal_size=size,
                dtype=getattr(torch, dtype),
                op=op,
                root=plan.root,
                rank=peers.rank,
                ranks=peers.size,
            )
            timings = _measure_case(case, plan, contestants, peers)
            yield Row(collective, size, case.size, case.count, dtype, op, peers.size, timings)


def _measure_case(case: Case, plan: Plan, contestants: Sequence[Contestant], peers: Peers) -> list[Timing]:
    buffers = [case.buffers(contestant.allocate) for contestant in contestants]
    calls = [contestant.bind(case, *pair) for contestant, pair in zip(contestants, buffers, strict=True)]

    def check() -> list[int]:
        wrong = []
        for contestant, call, (output, input) in zip(contestants, calls, buffers, strict=True):
            case.fill(output, input)
            call()
            contestant.drain()
            wrong.append(case.count_wrong(output))
        return [sum(counts) for counts in zip(*peers.exchange(wrong), strict=True)]

    before = check()
    seconds = interleave(plan, contestants, calls, peers)
    after = check()  # Some faults need a backend that has been in use.
    return [Timing(c.name, seconds[index], max(before[index], after[index])) for index, c in enumerate(contestants)]


def interleave(plan: Plan, contestants: Sequence[Contestant], calls: Sequence[Call], peers: Peers) -> list[list[float]]:
    """Return each contestant's seconds per call in each round, on the rank that was slowest in it."""
    pairs = list(zip(contestants, calls, strict=True))
    for pair in pairs if plan.warmup else ():
        _time(*pair, plan.warmup)
    if plan.iterations is None:
        estimates = zip(*peers.exchange([_time(*pair, 3) for pair in pairs]), strict=True)
        iterations = [max(2, round(plan.round_seconds / max(estimate))) for estimate in estimates]
    else:
        iterations = [plan.iterations] * len(pairs)

    seconds: list[list[float]] = [[] for _ in pairs]
    for first in range(plan.rounds):
        for turn in range(len(pairs)):  # Each round starts with another contestant.
            index = (first + turn) % len(pairs)
            seconds[index].append(_time(*pairs[index], iterations[index]))
    return torch.tensor(peers.exchange(seconds), dtype=torch.float64, device="cpu").amax(0).tolist()


def _time(contestant: Contestant, call: Call, iterations: int) -> float:
    collecting = gc.isenabled()
    gc.disable()  # As in timeit: one contestant would pay for the garbage of all.
    try:
        contestant.barrier()
        contestant.drain()
        start = time.perf_counter()
        for _ in range(iterations):
            call()
        contestant.drain()
        return (time.perf_counter() - start) / iterations
    finally:
        if collecting:
            gc.enable()
