"""One run of the suite, from a request to a report: which cases run, and when the run stops."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
from typing import Protocol

from .catalog import all_cases, quick_sample
from .errors import CannotRunError, UsageError
from .hanging import Hangs
from .items import run_items
from .judging import Judge
from .model import CORE, MUST, Case
from .parts import deal
from .pool.launcher import Launcher
from .pool.pool import CannotJoinError
from .profile import Profile
from .report import Outcome, Part, Report, Result
from .target import Request

_MOST_HANGS = 12
_KEEP_GOING = "--keep-going runs the rest"


class Listener(Protocol):
    """Follows a run as it happens."""

    def started(self, report: Report, selected: int) -> None: ...

    def judged(self, result: Result) -> None: ...

    def shrunk(self, result: Result) -> None: ...

    def heard(self, case: Case, rank: int, text: str) -> None:
        """Once: a rank wrote something in a case of the core, which passed."""


class _Stop(Exception):
    pass


class Session:
    """Raises UsageError for a bad request. Whatever else stops the run, ``report`` holds what it found."""

    def __init__(self, request: Request, profile: Profile, launcher: Launcher, listener: Listener) -> None:
        self._request, self._listener = request, listener
        self._judge = Judge(request, profile, launcher)
        self.report, self._results = self._judge.report, self._judge.results
        if request.part:
            filters = {"quick": request.quick, "keyword": request.keyword, "large": request.large}
            self.report.part = Part(*request.part, filters=filters, profile=profile.fingerprint())
        self._own: dict[Case, None] = {}
        self._hangs = Hangs(request.time_scale)
        self._has_failed = self._has_heard = False
        #: For each form, whether any of its cases in the core has passed.
        self._core: dict[str, bool] = {}
        self._tries_at_shrinking = 5  # A program may fail only through what earlier cases left behind.
        self._passed = 0

    def run(self) -> Report:
        began = time.monotonic()
        try:
            with contextlib.closing(self._judge):
                self._judge.open()
                run_items(self._plan(), self._request.keyword, self._selected, self._run_case)
        except (CannotRunError, _Stop) as error:
            self.report.stop(str(error))
        except KeyboardInterrupt:
            self.report.stop("the run was interrupted")
        self.report.seconds = time.monotonic() - began
        return self.report

    def _plan(self) -> list[Case]:
        cases = list(all_cases().values())
        if self._request.only is not None:
            self.report.shortfalls.append("--last-failed runs only the cases that failed")
            cases = self._keep({case for case in cases if case.id in self._request.only}, cases, "--last-failed")
            if not cases:
                raise UsageError("--last-failed: the cases that failed are no longer in the suite")
        if self._request.quick:
            self.report.shortfalls.append("--quick runs only a sample of the cases")
        return cases

    def _sample(self, cases: list[Case]) -> list[Case]:
        """It is the same whatever else filters the cases."""
        applies = self._judge.applies
        planned = {case for case in cases if not applies(case)}
        for _, runnable in itertools.groupby(filter(applies, all_cases().values()), key=lambda case: case.clause):
            planned.update(quick_sample(list(runnable)))
        if not (sample := self._keep(planned, cases, "--quick")):
            raise UsageError("--quick has none of the cases that were chosen")
        return sample

    def _keep(self, kept: set[Case], cases: list[Case], flag: str) -> list[Case]:
        for result in (self._results[case.id] for case in cases if case not in kept):
            result.reason = result.reason or f"left out by {flag}"
        return [case for case in cases if case in kept]

    def _selected(self, cases: list[Case]) -> None:
        if self._request.keyword:
            self.report.shortfalls.append(f"-k {self._request.keyword!r} filters the cases")
            self._keep(set(cases), list(all_cases().values()), "-k")
        self._judge.discover(cases)
        if self._request.quick:
            cases = self._sample(cases)
        if part := self.report.part:
            for case_id, index in deal(cases, part.count, self._judge.applies).items():
                if index == part.index:
                    part.cases.append(case_id)
                else:
                    self._results[case_id].reason = f"left to part {index}/{part.count}"
            dealt = set(part.cases)
            cases = [case for case in cases if case.id in dealt]
        self._own = dict.fromkeys(cases)
        self._judge.pool.target = dataclasses.replace(self._judge.pool.target, debuggable=len(cases) == 1)
        self._listener.started(self.report, len(cases))

    def _run_case(self, case: Case) -> bool:
        if case not in self._own:
            return True
        self._stop_if_hopeless(case)
        result = self._results[case.id]
        if self._judge.applies(case) and not self._request.keep_going and (why := self._reason_to_skip(case)):
            result.reason = f"{why}; {_KEEP_GOING}"
        else:
            self._execute(case)
        self._hangs.note(result)
        if case.clause.id == CORE and result.outcome in (Outcome.PASSED, Outcome.FAILED):
            op = case.params["op"]
            self._core[op] = self._core.get(op, False) or result.outcome is Outcome.PASSED
        self._listener.judged(result)
        if result.outcome is Outcome.FAILED:
            self._after_failure(result)
        elif result.outcome is Outcome.PASSED and case.clause.id == CORE:
            self._listen(case)
        return result.outcome is not Outcome.FAILED

    def _execute(self, case: Case) -> None:
        try:
            self._judge.judge(case)
        except CannotJoinError as error:  # It breaks every MUST, so it fails one even if none is selected.
            candidates = case, *self._own, *(() if self.report.part else all_cases().values())
            blamed = next(
                (each for each in candidates if each.clause.level is MUST and self._judge.applies(each)), case
            )
            self._listener.judged(self._judge.fail(blamed, error.job))
            raise _Stop("the backend cannot initialise") from None

    def _after_failure(self, result: Result) -> None:
        self._has_failed = True
        if result.case.clause.shrink and self._tries_at_shrinking:
            self._tries_at_shrinking -= 1
            self._judge.shrink(result)
            if "script" in result.notes:
                self._tries_at_shrinking = 0
                self._listener.shrunk(result)
        if self._request.exit_first and result.case is not next(reversed(self._own)):
            raise _Stop("-x stopped it at the first failure")

    def _is_broken(self, op: object, case: Case) -> bool:
        """The form has failed in the core and never passed there. Cases that the user chose run all the same."""
        is_chosen = self._request.keyword or self._request.only is not None
        return not is_chosen and case.clause.id != CORE and self._core.get(str(op)) is False

    def _reason_to_skip(self, case: Case) -> str | None:
        if (op := case.params.get("op")) not in self.report.missing and self._is_broken(op, case):
            return f"{op} fails in {CORE}"
        return self._hangs.reason_to_skip(case)

    def _stop_if_hopeless(self, case: Case) -> None:
        if self._request.keep_going:
            return
        if self._is_broken("all_reduce", case):
            raise _Stop(f"all_reduce is broken, and most other cases would fail through it; {_KEEP_GOING}")
        if self._hangs.in_a_row >= _MOST_HANGS:
            raise _Stop(f"{_MOST_HANGS} cases in a row have hung; {_KEEP_GOING}")

    def _listen(self, case: Case) -> None:
        self._passed += 1
        if self._passed > 1 and not (self._has_heard or self._has_failed):  # A first case has the start's output.
            for rank, text in itertools.islice(self._judge.pool.output().items(), 1):
                self._has_heard = True
                self._listener.heard(case, rank, text)
