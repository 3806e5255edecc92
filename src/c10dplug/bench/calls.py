"""Check and time the calls that training makes, on the backends that can make them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from c10dplug.bench.case import Call
from c10dplug.bench.contestant import Contestant
from c10dplug.bench.measure import Peers, interleave
from c10dplug.bench.plan import CALLS, Plan
from c10dplug.bench.results import CallRow, Timing
from c10dplug.bench.workload import POLLING_SECONDS, Workload

# torch's C++ reports a missing method as a plain RuntimeError.
_REFUSAL = re.compile(r"not support|not implement|unsupported|no backend type associated", re.IGNORECASE)


def measure_calls(plan: Plan, contestants: Sequence[Contestant], peers: Peers) -> Iterator[CallRow]:
    for name in plan.calls:
        trials = [_Trial(name, contestant, peers) for contestant in contestants]
        able = [trial for trial in trials if trial.unsupported is None]
        seconds = interleave(plan, [trial.contestant for trial in able], [trial.call for trial in able], peers)
        for trial, rounds in zip(able, seconds, strict=True):
            trial.rounds = rounds
            trial.check_again()
        timings = [Timing(trial.contestant.name, trial.rounds, trial.wrong, trial.unsupported) for trial in trials]
        yield CallRow(name, CALLS[name].size, CALLS[name].tensors, peers.size, timings)


class _Trial:
    """One call on one backend. The first check also tells every rank whether the backend can make it."""

    call: Call

    def __init__(self, name: str, contestant: Contestant, peers: Peers) -> None:
        self.contestant, self._peers = contestant, peers
        self._workload = Workload(name, contestant.allocate, peers.rank, peers.size)
        self.rounds: list[float] = []
        wrong, refusal = 0, None
        try:
            self.call = contestant.bind_workload(self._workload)
            wrong = self._check()
        except RuntimeError as error:
            if not _is_refusal(error):
                raise
            refusal = str(error).strip().partition("\n")[0] or type(error).__name__
        if self._workload.polled_in_vain:
            refusal = f"is_completed() was still False after {POLLING_SECONDS:g} s"
        counts, refusals = zip(*peers.exchange([wrong, refusal]), strict=True)
        self.unsupported: str | None = next(filter(None, refusals), None)
        self.wrong: int = sum(counts)

    def check_again(self) -> None:
        """Some faults need a backend that has been in use."""
        self.wrong = max(self.wrong, sum(self._peers.exchange(self._check())))

    def _check(self) -> int:
        self._workload.fill()
        self.call()
        # Without draining the device: the call's own wait must order the result before this.
        return self._workload.count_wrong()


def _is_refusal(error: RuntimeError) -> bool:
    """Its subclass ``DistError`` stands for a failure in flight, whatever it says."""
    return isinstance(error, NotImplementedError) or (type(error) is RuntimeError and bool(_REFUSAL.search(str(error))))
