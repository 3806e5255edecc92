"""One run of the suite, from a request to a report."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import itertools
import time
from typing import Protocol

from .catalog import all_cases, quick_sample
from .errors import CannotRunError, UsageError
from .items import run_items
from .model import Case
from .patterns import release_of
from .pool.channel import Message
from .pool.job import describe_exit
from .pool.launcher import Launcher
from .pool.pool import Pool
from .probing import probe
from .profile import Profile
from .report import Outcome, Report, Result
from .simulation import current_simulation
from .survey import host_environment
from .target import Request, Target
from .torch_limits import limit_for

_DEFAULT_WORLD_SIZE = 4
_SURVEY_SECONDS = 120


class Listener(Protocol):
    """Follows a run as it happens."""

    def started(self, report: Report, selected: int) -> None: ...

    def judged(self, result: Result) -> None: ...


class UnknownBackendError(UsageError):
    def __init__(self, name: str, known: list[str]) -> None:
        super().__init__(f"unknown backend {name!r}")
        self.known = known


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
        self._pool: Pool
        self._has_streams = False

    def run(self) -> Report:
        began = time.monotonic()
        try:
            target = self._settle_target()
            if self._request.probe and self.report.environment["distribution"] is None:
                self.report.capabilities = probe(self._launcher, target, self._has_streams)
                target = dataclasses.replace(target, capabilities=self.report.capabilities)
            self._pool = Pool(self._launcher, target, self._request.preload)
            with contextlib.closing(self._pool):
                run_items(self._plan(), self._request.keyword, self._selected, self._judge)
        except CannotRunError as error:
            self._stop(str(error))
        except KeyboardInterrupt:
            self._stop("the run was interrupted")
        self.report.seconds = time.monotonic() - began
        return self.report

    def _stop(self, reason: str) -> None:
        self.report.shortfalls.insert(0, reason)
        for result in self.report.results:
            if result.outcome is Outcome.NOT_RUN and not result.reason:
                result.reason = reason.splitlines()[0]

    def _settle_target(self) -> Target:
        request = self._request
        facts = self._survey()
        if "usage_error" in facts:
            raise UsageError(facts["usage_error"])
        imports = request.imports
        names = {part.rpartition(":")[2].strip() for part in request.backend.lower().split(",")}
        if described := facts["described"]:
            self.report.capabilities |= frozenset(described["capabilities"])
            self.report.environment |= {"distribution": described["distribution"], "device": described["device"]}
            imports = (*imports, *described["prepare"])
            if described["unavailable"]:
                raise CannotRunError(f"{request.backend} cannot run here: {described['unavailable']}")
        elif not names <= set(facts["known_backends"]):
            raise UnknownBackendError(request.backend, facts["known_backends"])
        device = facts["device"]
        if "device_error" in facts:
            raise UsageError(f"unknown device {device!r}: {facts['device_error']}")
        self.report.environment |= {"device": device, "device_name": facts["device_name"]}

        wanted, units = request.world_size or _DEFAULT_WORLD_SIZE, facts["units"]
        if units == 0:
            raise CannotRunError(f"{request.backend} cannot run here: there is no {device} device")
        self._has_streams = units is not None
        if hosts := self._launcher.hosts:
            self.report.world_size = sum(host["ranks"] for host in hosts)
            self.report.environment["hosts"] = list(hosts)
            if units is not None and units < hosts[0]["ranks"]:
                raise UsageError(f"{hosts[0]['ranks']} ranks on a host need more {device} devices than {units}")
        else:
            self.report.world_size = min(wanted, units or wanted)
            if units is not None and units < (least := request.world_size or 2):
                self.report.shortfalls.append(f"{least} ranks need more {device} devices than {units}")
        return Target(
            request.backend,
            device,
            self.report.world_size,
            self.report.capabilities,
            imports,
            request.time_scale,
        )

    def _survey(self) -> Message:
        request = self._request
        (process,) = self._launcher.launch(1, request.preload)
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                asked = {name: getattr(request, name) for name in ("imports", "backend", "device", "describer")}
                process.channel.send("survey", **asked)
                if facts := process.channel.receive(_SURVEY_SECONDS * request.time_scale):
                    return facts
            ending = describe_exit(process.exit_status(5))
            raise CannotRunError(f"importing the modules and opening the device failed: {ending}\n{process.output()}")
        finally:
            process.kill()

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
        self._listener.started(self.report, len(cases))

    def _judge(self, case: Case) -> bool:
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
