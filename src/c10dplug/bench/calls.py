"""Check and time the calls that training makes, on the backends that can make them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from c10dplug.bench.case import Call
from c10dplug.bench.contestant import Contestant
from c10dplug.bench.measure import Peers, Trial, compare
from c10dplug.bench.plan import CALLS, Plan
from c10dplug.bench.results import CallRow
from c10dplug.bench.workload import POLLING_SECONDS, Workload


def measure_calls(plan: Plan, contestants: Sequence[Contestant], peers: Peers) -> Iterator[CallRow]:
    for name in plan.calls:
        timings = compare(plan, [_WorkloadTrial(name, contestant, peers) for contestant in contestants], peers)
        yield CallRow(name, CALLS[name].size, CALLS[name].tensors, peers.size, timings)


class _WorkloadTrial(Trial):
    def __init__(self, name: str, contestant: Contestant, peers: Peers) -> None:
        self._workload = Workload(name, contestant.allocate, peers.rank, peers.size)
        super().__init__(contestant, peers)

    def _bind(self) -> Call:
        return self.contestant.bind_workload(self._workload)

    def _count_wrong(self) -> int:
        self._workload.fill()
        self.call()
        # Without draining the device: the call's own wait must order the result before this.
        return self._workload.count_wrong()

    def _objection(self) -> str | None:
        return f"is_completed() was still False after {POLLING_SECONDS:g} s" if self._workload.polled_in_vain else None
