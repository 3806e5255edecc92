"""Judges cases one at a time, in any order, and keeps the report."""

from __future__ import annotations

import dataclasses
import datetime
import time
from collections.abc import Iterable

from . import missing
from .catalog import all_cases
from .formats.causes import has_wrong_values
from .model import CORE, MUST, Case, Params
from .patterns import release_of
from .pool.job import Job
from .pool.launcher import Launcher
from .pool.pool import CannotJoinError, Pool
from .probing import probe
from .profile import Profile
from .report import MISSING, SYNCHRONISED, Outcome, Report, Result
from .settling import settle
from .simulation import current_simulation
from .survey import host_environment
from .target import Request
from .torch_limits import limit_for

_SHRINKING_SECONDS = 60
#: A program that is this slow is taken to hang, while a failure is shrunk.
_TRIAL_SECONDS = 4
#: A check that holds a peer back may never end once the host waits for the device.
_REPEAT_SECONDS = 10


class Judge:
    """Raises UsageError for a bad request, and CannotRunError if ranks cannot be had."""

    def __init__(self, request: Request, profile: Profile, launcher: Launcher) -> None:
        self._request, self._launcher = request, launcher
        self.results = {case_id: Result(case) for case_id, case in all_cases().items()}
        self.report = Report(
            backend=request.backend,
            results=list(self.results.values()),
            capabilities=profile.capabilities,
            environment={
                **host_environment(),
                "started": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
                "distribution": None,
                "device": request.device,
                "imports": list(request.imports),
                "profile": profile.source or None,
                "time_scale": request.time_scale,
            },
            command=request.command,
            starts=request.starts,
            invocation=request.invocation,
            large=request.large,
        )
        self._release = release_of(self.report.environment["torch"])
        self._deviations = profile.deviations_by_case(all_cases().values(), self._release)
        self._beyond_simulation: dict[str, str] = {}
        if simulation := current_simulation():
            self._beyond_simulation = simulation.reasons_by_case(all_cases().values(), self._release)
            self.report.simulation = simulation.description
            self.report.beyond_simulation = list(self._beyond_simulation)
        #: The error of each form that the backend lacks, and the methods that a MUST case has failed for already.
        self._errors: dict[str, str] = {}
        self._counted: set[str] = set()
        self._repeated: set[tuple[str, object]] = set()
        self.pool: Pool

    def open(self) -> None:
        self.pool = Pool(self._launcher, settle(self._request, self._launcher, self.report), self._request.preload)

    def discover(self, cases: Iterable[Case]) -> None:
        """Find out what a backend that is no plugin has, as far as these cases need to know."""
        if "plugin" in self.report.environment:
            return
        target = self.pool.target
        if self._request.probe:
            answers = probe(self._launcher, target, {name for case in cases for name in case.needs})
            self.report.capabilities |= {name for name, failure in answers.items() if failure is None}
            self.report.environment["unanswered"] = {name: failure for name, failure in answers.items() if failure}
            target = dataclasses.replace(target, capabilities=self.report.capabilities)
        self._errors = missing.find_missing(self._launcher, target)
        self.report.missing = {form: missing.METHODS[form] for form in self._errors}
        self.pool.target = dataclasses.replace(target, missing=tuple(self._errors))
        for case in (all_cases()[case_id] for case_id in self._deviations):  # The profile has owned up to these.
            is_sure_to_fail = (case.clause.id == CORE or case.id == missing.CASE_OF_FUTURES) and self.applies(case)
            if is_sure_to_fail and (method := missing.method_named_by(case, self._errors)):
                self._counted.add(method)

    def close(self) -> None:
        if hasattr(self, "pool"):
            self.pool.close()

    def applies(self, case: Case) -> bool:
        return self._excuse(case) is None

    def _excuse(self, case: Case) -> tuple[Outcome, str] | None:
        if unclaimed := case.needs - self.report.capabilities:
            return Outcome.NOT_CLAIMED, f"needs {', '.join(sorted(unclaimed))}"
        if case.ranks > self.report.world_size:
            return Outcome.NOT_RUN, f"needs {case.ranks} ranks"
        if case.large and not self._request.large:
            return Outcome.NOT_RUN, "needs --large"
        return (Outcome.NOT_RUN, self._beyond_simulation[case.id]) if case.id in self._beyond_simulation else None

    def judge(self, case: Case) -> Result:
        """Raises CannotJoinError, and leaves it to the caller which case that fails."""
        result = self.results[case.id]
        if excuse := self._excuse(case):
            result.outcome, result.reason = excuse
            return result
        deviation = self._deviations.get(case.id)
        if not deviation and (method := missing.method_named_by(case, self._errors)) in self._counted:
            return self._skip(result, method)
        began = time.monotonic()
        self.pool.prepare_for(case)
        prepared = time.monotonic()
        job = self.pool.run(case)
        result.seconds, result.waited = time.monotonic() - began, time.monotonic() - prepared
        method = missing.method_met_by(case, job, self._errors)
        if not deviation and method in self._counted:
            return self._skip(result, method)
        self.fail(case, job)
        if method and job.failures:
            result.notes[MISSING] = method
            if case.clause.level is MUST:
                self._counted.add(method)
        if not job.failures and "not_run" in job.notes:
            result.outcome, result.reason = Outcome.NOT_RUN, str(job.notes["not_run"])
        elif not job.failures:
            result.outcome = Outcome.PASSED
            # A profile may be older than the clause's leave to refuse.
            if deviation and not deviation.intermittent and "refused" not in job.notes:
                self.report.stale_deviations.append(case.id)
        elif limit := limit_for(case, self._release, job.failures):
            result.outcome, result.reason = Outcome.TORCH_LIMIT, limit.evidence
        elif deviation:
            result.outcome, result.reason = Outcome.KNOWN_DEVIATION, deviation.reason
        elif self.pool.target.has_streams and has_wrong_values(dataclasses.asdict(job.failures[0])):
            self._repeat_synchronised(result)
        return result

    def _skip(self, result: Result, method: str | None) -> Result:
        result.reason, result.notes = f"needs {method}, which is missing", {MISSING: method}
        return result

    def _repeat_synchronised(self, result: Result) -> None:
        """Once for each clause and operation, since it takes new ranks."""
        case = result.case
        if (kind := (case.clause.id, case.params.get("op"))) in self._repeated:
            return
        self._repeated.add(kind)
        try:
            self.pool.prepare_for(case)
        except CannotJoinError:
            return
        job = self.pool.run(case, seconds=_REPEAT_SECONDS, synchronised=True)
        if SYNCHRONISED in job.notes and not job.failures:  # Not every check makes its calls through the kit.
            result.notes[SYNCHRONISED] = True

    def fail(self, case: Case, job: Job) -> Result:
        result = self.results[case.id]
        result.outcome, result.reason = Outcome.FAILED, ""
        result.failures, result.notes, result.output = job.failures, job.notes, job.output
        return result

    def shrink(self, result: Result) -> None:
        """Note the shortest script that fails too, if the clause can write one."""
        case, deadline = result.case, time.monotonic() + _SHRINKING_SECONDS * self._request.time_scale

        def fails(more: Params) -> bool:
            if time.monotonic() > deadline:
                return False
            self.pool.close()  # The script will not have what earlier calls left in the ranks.
            try:
                self.pool.prepare_for(case)
            except CannotJoinError:
                return False
            return bool(self.pool.run(case, more, _TRIAL_SECONDS).failures)

        if case.clause.shrink and (script := case.clause.shrink(case.params, self.pool.target, fails)):
            result.notes["script"] = script
