"""The timing loop, which every rank runs in step."""

from __future__ import annotations

import abc
import gc
import itertools
import json
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from c10dplug.bench.case import Call, Case
from c10dplug.bench.contestant import Contestant
from c10dplug.bench.plan import REDUCTIONS, Plan
from c10dplug.bench.results import Row, Timing

# torch's C++ reports a missing method as a plain RuntimeError.
_REFUSAL = re.compile(r"not support|not implement|unsupported|no backend type associated|cannot use", re.IGNORECASE)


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
            timings = compare(plan, [_CaseTrial(case, contestant, peers) for contestant in contestants], peers)
            yield Row(collective, size, case.size, case.count, dtype, op, peers.size, timings)


class Trial(abc.ABC):
    """One call on one backend. The first check also tells every rank whether the backend can make it."""

    def __init__(self, contestant: Contestant, peers: Peers) -> None:
        self.contestant, self._peers = contestant, peers
        self.rounds: list[float] = []
        wrong, refusal = 0, None
        try:
            self.call = self._bind()
            wrong = self._count_wrong()
        except RuntimeError as error:
            if not _is_refusal(error):
                raise
            refusal = str(error).strip().partition("\n")[0] or type(error).__name__
        counts, refusals = zip(*peers.exchange([wrong, self._objection() or refusal]), strict=True)
        self.unsupported: str | None = next(filter(None, refusals), None)
        self.wrong: int = sum(counts)

    def check_again(self) -> None:
        """Some faults need a backend that has been in use."""
        self.wrong = max(self.wrong, sum(self._peers.exchange(self._count_wrong())))

    @abc.abstractmethod
    def _bind(self) -> Call: ...

    @abc.abstractmethod
    def _count_wrong(self) -> int:
        """Make the call on fresh data."""

    def _objection(self) -> str | None:
        return None


class _CaseTrial(Trial):
    def __init__(self, case: Case, contestant: Contestant, peers: Peers) -> None:
        self._case, self._buffers = case, case.buffers(contestant.allocate)
        super().__init__(contestant, peers)

    def _bind(self) -> Call:
        return self.contestant.bind(self._case, *self._buffers)

    def _count_wrong(self) -> int:
        self._case.fill(*self._buffers)
        self.call()
        self.contestant.drain()
        return self._case.count_wrong(self._buffers[0])


def _is_refusal(error: RuntimeError) -> bool:
    """Its subclass ``DistError`` stands for a failure in flight, whatever it says."""
    return isinstance(error, NotImplementedError) or (type(error) is RuntimeError and bool(_REFUSAL.search(str(error))))


def compare(plan: Plan, trials: Sequence[Trial], peers: Peers) -> list[Timing]:
    able = [trial for trial in trials if trial.unsupported is None]
    seconds = interleave(plan, [trial.contestant for trial in able], [trial.call for trial in able], peers)
    for trial, rounds in zip(able, seconds, strict=True):
        trial.rounds = rounds
        trial.check_again()
    return [Timing(trial.contestant.name, trial.rounds, trial.wrong, trial.unsupported) for trial in trials]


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
