"""Outcomes, the verdict that follows from them, and the JSON report."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from . import uses
from .bases import all_bases
from .commands import Start, spell
from .model import MUST, Case, Clause
from .status import ExitStatus

SCHEMA = 1
#: The last reason why a run on a stand-in is incomplete. Scripts look for these words.
SIMULATED = "the device was simulated"
#: The ``what`` of a failure that came before its case could start.
INITIALISING = "init_process_group"
#: The note of a failed case that passed when it was repeated with the device synchronised round each call.
SYNCHRONISED = "passes_when_synchronised"
#: The note that names the method for lack of which a case failed or was skipped.
MISSING = "missing"


class Outcome(enum.Enum):
    """In the order in which they are shown."""

    PASSED = "passed"
    FAILED = "failed"
    KNOWN_DEVIATION = "known-deviation"
    TORCH_LIMIT = "torch-limit"
    NOT_CLAIMED = "not-claimed"
    NOT_RUN = "not-run"

    @property
    def counts_against(self) -> bool:
        return self in (Outcome.FAILED, Outcome.KNOWN_DEVIATION)


class Verdict(enum.Enum):
    CONFORMANT = "conformant"
    NONCONFORMANT = "nonconformant"
    INCOMPLETE = "incomplete"


@dataclass(frozen=True)
class Evidence:
    """All that a verdict depends on, whether it comes from a run or from a stored report."""

    #: The outcome of each MUST case, by id.
    must: Mapping[str, Outcome]
    world_size: int
    #: The cases that this world, hardware, simulation or backend cannot run, or that are large. Reports name them.
    excused: Collection[str]
    shortfalls: Sequence[str]
    simulated: bool

    def verdict(self) -> Verdict:
        if any(outcome.counts_against for outcome in self.must.values()):
            return Verdict.NONCONFORMANT
        return Verdict.INCOMPLETE if self.incomplete_because() else Verdict.CONFORMANT

    def incomplete_because(self) -> list[str]:
        return [*self._gaps(), *([SIMULATED] if self.simulated else [])]

    def exit_status(self, stale_deviations: bool, only_new_failures: bool) -> ExitStatus:
        all_known = only_new_failures and Outcome.FAILED not in self.must.values()
        if self.verdict() is Verdict.NONCONFORMANT and not all_known:
            return ExitStatus.FAILED
        if stale_deviations:
            return ExitStatus.USAGE_ERROR
        return ExitStatus.INCOMPLETE if self.incomplete_because() else ExitStatus.OK

    def _gaps(self) -> list[str]:
        if self.shortfalls:
            return list(self.shortfalls)
        if self.world_size < 2:
            return ["a verdict needs at least two ranks"]
        not_run = {case_id for case_id, outcome in self.must.items() if outcome is Outcome.NOT_RUN}
        if left := not_run.difference(self.excused):
            return [f"{len(left)} MUST cases did not run"]
        return [] if Outcome.PASSED in self.must.values() else ["no MUST case passed"]


@dataclass(frozen=True)
class Failure:
    """What one rank saw. ``kind`` is ``mismatch``, ``exception``, ``hang``, ``crash`` or ``blocked``."""

    rank: int
    kind: str
    what: str
    expected: str
    observed: str
    #: A traceback, or the stacks of a process that hung or crashed. For one that left none, its last output.
    detail: str = ""
    #: The frames of an exception and of those that caused it: the original error first, its innermost frame first.
    tracebacks: list[list[dict[str, Any]]] = field(default_factory=list)
    #: The op, dtype, shape and reduction of the call that failed, if it was one of the suite's own.
    call: dict[str, Any] = field(default_factory=dict)


@dataclass
class Result:
    case: Case
    outcome: Outcome = Outcome.NOT_RUN
    #: Why the outcome is neither passed nor failed.
    reason: str = ""
    seconds: float = 0.0
    #: Of those, the seconds after its ranks were ready.
    waited: float = 0.0
    failures: list[Failure] = field(default_factory=list)
    #: What the check chose to record, such as the error with which an optional feature was ``refused``.
    notes: dict[str, Any] = field(default_factory=dict)
    #: What each rank wrote, if it failed.
    output: dict[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Sharing:
    ranks_per_device: int
    #: What was set in each rank to allow it.
    variables: dict[str, str]


@dataclass
class Part:
    """Which part of a run this is, and what only merging needs to know of it."""

    index: int
    count: int
    filters: dict[str, Any] = field(default_factory=dict)
    #: The fingerprint of the profile.
    profile: str | None = None
    cases: list[str] = field(default_factory=list)
    #: What ended it early. The other shortfalls of its report hold for every part.
    stopped: str | None = None


@dataclass
class Report:
    backend: str
    results: list[Result]
    capabilities: frozenset[str] = frozenset()
    #: The forms that the backend lacks, and the method that each needs.
    missing: dict[str, str] = field(default_factory=dict)
    #: 0 until the ranks are known to be startable.
    world_size: int = 0
    environment: dict[str, Any] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    starts: tuple[Start, ...] = ()
    invocation: tuple[str, ...] = ()
    large: bool = False
    #: Why this run cannot end as conformant, whatever its cases show.
    shortfalls: list[str] = field(default_factory=list)
    #: Cases that the profile lists as deviations, but that passed.
    stale_deviations: list[str] = field(default_factory=list)
    seconds: float = 0.0
    #: What stood in for the device, if it was simulated.
    simulation: str | None = None
    #: The cases that the simulation cannot run.
    beyond_simulation: list[str] = field(default_factory=list)
    sharing: Sharing | None = None
    part: Part | None = None

    def stop(self, reason: str) -> None:
        """Record why the run ends early."""
        self.shortfalls.insert(0, reason)
        if self.part:
            self.part.stopped = reason
        for result in self.results:
            if result.outcome is Outcome.NOT_RUN and not result.reason:
                result.reason = reason.splitlines()[0]

    @property
    def verdict(self) -> Verdict:
        return self._evidence().verdict()

    def incomplete_because(self) -> list[str]:
        return self._evidence().incomplete_because()

    def _evidence(self) -> Evidence:
        must = {result.case.id: result.outcome for result in self.results if result.case.clause.level is MUST}
        excused = {*self.needing_more_ranks(), *self.needing_large(), *self.out_of_reach(), *self.beyond_simulation}
        excused.update(result.case.id for result in self.results if MISSING in result.notes)
        shortfalls = list(self.shortfalls)
        if self.part:
            shortfalls.append(f"this is only part {self.part.index}/{self.part.count}")
        return Evidence(must, self.world_size, excused, shortfalls, self.simulation is not None)

    def needing_more_ranks(self) -> list[str]:
        applicable = (result.case for result in self.results if result.case.needs <= self.capabilities)
        return [case.id for case in applicable if 0 < self.world_size < case.ranks]

    def needing_large(self) -> list[str]:
        applicable = (result.case for result in self.results if result.case.needs <= self.capabilities)
        return [case.id for case in applicable if case.large and not self.large]

    def out_of_reach(self) -> list[str]:
        """The cases that found that this hardware, torch or launcher cannot show their rule."""
        declined = (result for result in self.results if "not_run" in result.notes)
        return [result.case.id for result in declined if result.outcome is Outcome.NOT_RUN]

    def exit_status(self, only_new_failures: bool = False) -> ExitStatus:
        return self._evidence().exit_status(bool(self.stale_deviations), only_new_failures)

    def to_json(self) -> dict[str, Any]:
        counts = Counter(result.outcome for result in self.results)
        clauses = {result.case.clause.id: result.case.clause for result in self.results}
        optional = {
            "simulation": self.simulation and {"description": self.simulation, "cannot_run": self.beyond_simulation},
            "sharing": self.sharing and asdict(self.sharing),
            "part": self.part and self._part_json(self.part),
        }
        document = {
            "schema": SCHEMA,
            "backend": self.backend,
            "verdict": self.verdict.value,
            "uses": {},
            "missing": list(self.missing),
            "methods": self.missing,
            "incomplete_because": self.incomplete_because(),
            "world_size": self.world_size,
            **{key: value for key, value in optional.items() if value},
            "capabilities": sorted(self.capabilities),
            "environment": self.environment,
            "command": spell(self.command, self.starts),
            "invocation": spell(self.invocation or self.command),
            "large": self.large,
            "seconds": round(self.seconds, 1),
            "counts": {outcome.value: counts[outcome] for outcome in Outcome},
            "needing_more_ranks": self.needing_more_ranks(),
            "needing_large": self.needing_large(),
            "out_of_reach": self.out_of_reach(),
            "without_inductor": [each.case.id for each in self.results if each.notes.get("compiler") == "aot_eager"],
            "stale_deviations": self.stale_deviations,
            "clauses": [clause_to_json(clause) for clause in clauses.values()],
            "cases": [case_to_json(result, self.command, self.starts) for result in self.results],
        }
        return document | {"uses": uses.states(document)}

    def _part_json(self, part: Part) -> dict[str, Any]:
        return asdict(part) | {"shortfalls": [reason for reason in self.shortfalls if reason != part.stopped]}


def clause_to_json(clause: Clause) -> dict[str, Any]:
    texts = {"id": clause.id, "level": clause.level.value, "rule": clause.rule, "why": clause.why, "fix": clause.fix}
    return texts | {"needs": sorted(clause.needs), "basis": all_bases()[clause.id]}


def case_to_json(result: Result, command: Sequence[str], starts: Sequence[Start] = ()) -> dict[str, Any]:
    case = result.case
    alone = [*command, *(["--large"] if case.large else []), "-k", case.id]
    optional = {
        "reason": result.reason,
        "notes": result.notes,
        "failures": [asdict(failure) for failure in result.failures],
        "output": {str(rank): text for rank, text in result.output.items()},
        "rerun": spell(alone, starts) if result.failures else "",
    }
    return {
        "id": case.id,
        "clause": case.clause.id,
        "level": case.clause.level.value,
        "outcome": result.outcome.value,
        "params": dict(case.params),
        "seconds": round(result.seconds, 3),
        **{key: value for key, value in optional.items() if value},
    }
