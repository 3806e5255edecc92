"""Long-lived ranks that serve many cases, and are replaced when a case leaves them unfit."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from ..errors import CannotRunError
from ..model import Case, Clause, Params
from ..report import INITIALISING, Failure
from ..target import Target
from .job import ENDED_BY_THE_LAUNCHER, Job, death, describe_exit
from .launcher import Launcher, Process
from .placement import torchrun_variables

_START_SECONDS = 120
_EXIT_SECONDS = 30
#: A broken group may keep threads and buffers for good.
_MOST_BROKEN_GROUPS = 8


class CannotJoinError(Exception):
    """The ranks run, but the backend fails to make its default group."""

    def __init__(self, job: Job) -> None:
        self.job = job


class Pool:
    def __init__(self, launcher: Launcher, target: Target, preload: Sequence[str] = ()) -> None:
        self._launcher, self.target = launcher, target
        self._processes: Sequence[Process] = ()
        self._preloaded = list(preload)
        #: The clause of each case that has broken a group in the present ranks.
        self._broken_by: list[Clause] = []
        self._outlives_groups = True
        self._handles_failures = False

    def prepare_for(self, case: Case) -> None:
        """Have ranks that suit the case. Raises CannotRunError or CannotJoinError."""
        clause = case.clause
        # On a real accelerator an import may open the device, after which forked ranks could not use it.
        missing = [name for name in clause.preload if name not in self._preloaded and self.target.device == "cpu"]
        self._preloaded += missing
        is_unfit = case.handles_failures != self._handles_failures or set(self._broken_by) - {clause}
        if missing or clause.bare or is_unfit:
            self.close()
        if not self._processes:
            self._handles_failures = case.handles_failures
            self._start()
            self._prepare()
            if not clause.bare:
                self._join()

    def run(
        self, case: Case, more: Params | None = None, seconds: float | None = None, synchronised: bool = False
    ) -> Job:
        """``more`` are further parameters of its check, and ``seconds`` replaces its deadline."""
        is_after_a_break = bool(self._broken_by)
        job = self._run(case, more, seconds, synchronised)
        if is_after_a_break and _got_no_working_group(job):  # That is not what the clause asks about.
            self._outlives_groups = False
            self.prepare_for(case)
            first, job = job.failures[0], self._run(case, more, seconds, synchronised)
            job.notes["no_group_beside_broken_ones"] = f"{first.what}: {first.observed}"
        return job

    def _run(self, case: Case, more: Params | None, seconds: float | None, synchronised: bool) -> Job:
        job = Job(self._processes, (seconds or case.deadline) * self.target.time_scale)
        job.run("case", id=case.id, more=more or {}, synchronised=synchronised)
        if not job.finished and not job.failures:
            raise RuntimeError(f"{case.id} stopped early and reported no failure")
        if case.clause.exits and job.finished:
            self._exit(job, excused=job.victims)
        if job.failures:
            job.output = self.output()
            if self._is_the_launchers_doing(job):
                job.failures, job.output = [], {}
                job.notes["not_run"] = "the launcher ends the whole job when one rank dies"
                self.close()
        if job.victims or job.failures or not self._can_go_on_after(case, job):  # A failure leaves things half done.
            self.close()
        elif job.will_break:
            self._broken_by.append(case.clause)
        return job

    def _is_the_launchers_doing(self, job: Job) -> bool:
        """On some hosts a library may hear that the job is ending, and leave before the launcher kills it."""
        kinds = {failure.kind for failure in job.failures}
        if not job.has_lost_a_rank or "mismatch" in kinds:
            return bool(job.victims) and kinds == {"blocked"}
        if any(failure.observed == ENDED_BY_THE_LAUNCHER for failure in job.failures):
            return True
        self.close()
        return self._launcher.ends_job_with_a_rank()

    def _can_go_on_after(self, case: Case, job: Job) -> bool:
        if job.will_break == "own" and self._outlives_groups:
            return len(self._broken_by) + 1 < _MOST_BROKEN_GROUPS
        return not case.clause.destructive

    def call(self, function: str, arguments: Sequence[Any], seconds: float, dying: Collection[int]) -> Job:
        """Start ranks, have them call a function, and let them exit."""
        self._start()
        job = self.ask(function, arguments, seconds, dying)
        if job.finished:
            self._exit(job, excused=(), dying=dying)
        job.output = self.output()
        return job

    def ask(
        self, function: str, arguments: Sequence[Any] = (), seconds: float = 30, dying: Collection[int] = ()
    ) -> Job:
        """Have the present ranks call a function."""
        job = Job(self._processes, seconds, dying)
        job.run("call", function=function, arguments=arguments)
        return job

    def output(self) -> dict[int, str]:
        return {rank: text for rank, process in enumerate(self._processes) if (text := process.output())}

    def close(self) -> None:
        processes, self._processes, self._broken_by = self._processes, (), []
        for process in reversed(processes):  # Rank 0 holds the store.
            process.kill()

    def _start(self) -> None:
        self._processes = self._launcher.launch(self.target.world_size, self._preloaded)
        target, addresses = self.target.to_json(), [process.address for process in self._processes]
        for index, process in enumerate(self._processes):
            place = {"index": index, "local_index": process.local_index, "address": process.address}
            variables = torchrun_variables(addresses, index, process.local_index)
            with contextlib.suppress(ConnectionError):  # The first job reports a dead process.
                process.channel.send("seat", target=target, variables=variables, **place)

    def _prepare(self) -> None:
        if failures := self._step("prepare", _START_SECONDS, handles_failures=self._handles_failures).failures:
            first = failures[0]
            raise CannotRunError(f"preparing rank {first.rank} failed: {first.observed}\n{first.detail}".strip())

    def _join(self) -> None:
        if (job := self._step("join", _START_SECONDS)).failures:
            job.failures = [dataclasses.replace(failure, what=INITIALISING) for failure in job.failures]
            raise CannotJoinError(job)

    def _step(self, kind: str, seconds: float, **fields: Any) -> Job:
        job = Job(self._processes, seconds * self.target.time_scale)
        job.run(kind, **fields)
        if job.failures:
            job.output = self.output()
            self.close()
        return job

    def _exit(self, job: Job, excused: Collection[int], dying: Collection[int] = ()) -> None:
        leaving = {rank: process for rank, process in enumerate(self._processes) if rank not in excused}
        for process in leaving.values():
            with contextlib.suppress(ConnectionError):
                process.channel.send("exit")
        patience = _EXIT_SECONDS * self.target.time_scale
        for rank, process in leaving.items():
            job.statuses[rank] = status = process.exit_status(patience)
            if status is None:
                patience = 0  # The others have had as long.
                hang = Failure(rank, "hang", "the process", "exit status 0", describe_exit(None), process.stacks())
                job.failures.append(hang)
            elif status and rank not in dying:
                job.failures.append(death(rank, process, "exit status 0", status))
        job.put_causes_first()


def _got_no_working_group(job: Job) -> bool:
    """Crashes and wrong values are failures wherever they show."""
    kinds = {failure.kind for failure in job.failures}
    return job.will_break is None and bool(kinds) and kinds <= {"exception", "hang", "blocked"}
