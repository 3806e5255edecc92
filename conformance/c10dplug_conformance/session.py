"""One run of the suite, from a request to a report."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import itertools
import time
from typing import Protocol

from .catalog import all_cases, quick_sample
from .errors import CannotRunError
from .items import run_items
from .model import Case
from .parts import deal
from .patterns import release_of
from .pool.launcher import Launcher
from .pool.pool import Pool
from .probing import probe
from .profile import Profile
from .report import Outcome, Part, Report, Result
from .settling import settle
from .simulation import current_simulation
from .survey import host_environment
from .target import Request
from .torch_limits import limit_for


class Listener(Protocol):
    """Follows a run as it happens."""

    def started(self, report: Report, selected: int) -> None: ...

    def judged(self, result: Result) -> None: ...


class Session:
    """Raises UsageError for a bad request. Whatever else stops the run, ``report`` holds what it found."""

    def __init__(self, request: Request, profile: Profile, launcher: Launcher, listener: Listener) -> None:
        self._request, self._launcher, self._listener = request, launcher, listener
        self._results = {case_id: Result(case) for case_id, case in all_cases().items()}
        self.report = Report(
            backend=request.backend,
            results=list(self._results.values()),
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
        )
        self._release = release_of(self.report.environment["torch"])
        self._deviations = profile.deviations_by_case(all_cases().values(), self._release)
        self._beyond_simulation: dict[str, str] = {}
        if simulation := current_simulation():
            self._beyond_simulation = simulation.reasons_by_case(all_cases().values(), self._release)
            self.report.simulation = simulation.description
            self.report.beyond_simulation = list(self._beyond_simulation)
        if request.part:
            filters = {"quick": request.quick, "keyword": request.keyword}
            self.report.part = Part(*request.part, filters=filters, profile=profile.fingerprint())
        self._pool: Pool
        self._left_to_other_parts: set[str] = set()

    def run(self) -> Report:
        began = time.monotonic()
        try:
            target, has_streams = settle(self._request, self._launcher, self.report)
            if self._request.probe and self.report.environment["distribution"] is None:
                self.report.capabilities = probe(self._launcher, target, has_streams)
                target = dataclasses.replace(target, capabilities=self.report.capabilities)
            self._pool = Pool(self._launcher, target, self._request.preload)
            with contextlib.closing(self._pool):
                run_items(self._plan(), self._request.keyword, self._selected, self._judge)
        except CannotRunError as error:
            self.report.stop(str(error))
        except KeyboardInterrupt:
            self.report.stop("the run was interrupted")
        self.report.seconds = time.monotonic() - began
        return self.report

    def _plan(self) -> list[Case]:
        cases = list(all_cases().values())
        if not self._request.quick:
            return cases
        self.report.shortfalls.append("--quick runs only a sample of the cases")
        planned = {case for case in cases if not self._applies(case)}
        for _, runnable in itertools.groupby(filter(self._applies, cases), key=lambda case: case.clause):
            planned.update(quick_sample(list(runnable)))
        for case in set(cases) - planned:
            self._results[case.id].reason = "left out by --quick"
        return [case for case in cases if case in planned]

    def _applies(self, case: Case) -> bool:
        fits = case.needs <= self.report.capabilities and case.ranks <= self.report.world_size
        return fits and case.id not in self._beyond_simulation

    def _selected(self, cases: list[Case]) -> None:
        if self._request.keyword:
            self.report.shortfalls.append(f"-k {self._request.keyword!r} filters the cases")
            for case_id in self._results.keys() - {case.id for case in cases}:
                self._results[case_id].reason = self._results[case_id].reason or "left out by -k"
        if part := self.report.part:
            for case_id, index in deal(cases, part.count, self._applies).items():
                if index == part.index:
                    part.cases.append(case_id)
                else:
                    self._left_to_other_parts.add(case_id)
                    self._results[case_id].reason = f"left to part {index}/{part.count}"
        self._listener.started(self.report, len(cases) - len(self._left_to_other_parts))

    def _judge(self, case: Case) -> bool:
        if case.id in self._left_to_other_parts:
            return True
        result = self._results[case.id]
        if unclaimed := case.needs - self.report.capabilities:
            result.outcome, result.reason = Outcome.NOT_CLAIMED, f"needs {', '.join(sorted(unclaimed))}"
        elif case.ranks > self.report.world_size:
            result.reason = f"needs {case.ranks} ranks"
        elif case.id in self._beyond_simulation:
            result.reason = self._beyond_simulation[case.id]
        else:
            self._execute(result)
        self._listener.judged(result)
        return result.outcome is not Outcome.FAILED

    def _execute(self, result: Result) -> None:
        case = result.case
        began = time.monotonic()
        self._pool.prepare_for(case)
        job = self._pool.run(case)
        result.seconds, result.failures, result.notes = time.monotonic() - began, job.failures, job.notes
        deviation = self._deviations.get(case.id)
        if not job.failures and "not_run" in job.notes:
            result.reason = str(job.notes["not_run"])
        elif not job.failures:
            result.outcome = Outcome.PASSED
            if deviation and not deviation.intermittent:
                self.report.stale_deviations.append(case.id)
        elif limit := limit_for(case, self._release, job.failures):
            result.outcome, result.reason = Outcome.TORCH_LIMIT, limit.evidence
        elif deviation:
            result.outcome, result.reason = Outcome.KNOWN_DEVIATION, deviation.reason
        else:
            result.outcome = Outcome.FAILED
