"""Long-lived ranks that serve many cases, and are replaced when a case leaves them unfit."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ..errors import CannotRunError
from ..model import Case
from ..report import Failure
from ..target import Target
from .job import Job, describe_exit
from .launcher import Launcher, Process

_START_SECONDS = 120
_EXIT_SECONDS = 30


class Pool:
    def __init__(self, launcher: Launcher, target: Target, preload: Sequence[str] = ()) -> None:
        self._launcher, self._target = launcher, target
        self._processes: Sequence[Process] = ()
        self._preloaded = list(preload)

    def prepare_for(self, case: Case) -> None:
        """Have ranks that suit the case. Raises CannotRunError."""
        clause = case.clause
        # On a real accelerator an import may open the device, after which forked ranks could not use it.
        missing = [name for name in clause.preload if name not in self._preloaded and self._target.device == "cpu"]
        self._preloaded += missing
        if missing or clause.bare:
            self.close()
        if not self._processes:
            self._start(join=not clause.bare)

    def run(self, case: Case) -> Job:
        job = Job(self._processes, case.clause.deadline * self._target.time_scale)
        job.run("case", id=case.id)
        if not job.finished and not job.failures:
            raise RuntimeError(f"{case.id} stopped early and reported no failure")
        if case.clause.exits and job.finished:
            job.failures += self._exit(job.victims)
        if case.clause.destructive or job.victims or job.failures:  # A failure can leave anything half done.
            self.close()
        return job

    def close(self) -> None:
        processes, self._processes = self._processes, ()
        for process in reversed(processes):  # Rank 0 holds the store.
            process.kill()

    def _start(self, join: bool) -> None:
        self._processes = self._launcher.launch(self._target.world_size, self._preloaded)
        target = self._target.to_json()
        for index, process in enumerate(self._processes):
            with contextlib.suppress(ConnectionError):  # The first job reports a dead process.
                process.channel.send(
                    "seat", target=target, index=index, local_index=process.local_index, address=process.address
                )
        self._step("prepare", "preparing the process")
        if join:
            self._step("join", f"init_process_group({self._target.backend!r})")

    def _step(self, kind: str, description: str) -> None:
        job = Job(self._processes, _START_SECONDS * self._target.time_scale)
        job.run(kind)
        if job.failures:
            self.close()
            first = job.failures[0]
            raise CannotRunError(f"{description} failed on rank {first.rank}: {first.observed}\n{first.detail}".strip())

    def _exit(self, victims: set[int]) -> list[Failure]:
        survivors = {rank: process for rank, process in enumerate(self._processes) if rank not in victims}
        for process in survivors.values():
            with contextlib.suppress(ConnectionError):
                process.channel.send("exit")
        failures = []
        patience = _EXIT_SECONDS * self._target.time_scale
        for rank, process in survivors.items():
            status = process.exit_status(patience)
            if status is None:
                patience = 0  # The others have had as long.
            if status != 0:
                kind, detail = ("hang", process.stacks()) if status is None else ("crash", process.output())
                failures.append(Failure(rank, kind, "the process", "exit status 0", describe_exit(status), detail))
        return failures
