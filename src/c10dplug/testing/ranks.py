"""Running a function of a test module on real ranks. This is the test's side, and ``inside.py`` the ranks'."""

from __future__ import annotations

import inspect
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from c10dplug.testing import inside
from c10dplug.testing.launchers import launcher_for, unset_since_the_start
from c10dplug_conformance.pool.calling import call_on_ranks
from c10dplug_conformance.pool.job import Job, describe_exit
from c10dplug_conformance.pool.launcher import Launcher
from c10dplug_conformance.pool.placement import environment_without_a_place

_PRELOAD = (
    "c10dplug.cli.preload",
    "c10dplug.cli.preload_bridge",
    "torch.distributed._functional_collectives",
    inside.__name__,
)


def run_ranks(
    function: Callable[..., Any],
    *args: Any,
    backend: str | None,
    size: int = 2,
    setup: Callable[[], object] | None = None,
    timeout: float = 60,
    deadline: float = 180,
    env: Mapping[str, str] | None = None,
    exit_codes: Mapping[int, int] | None = None,
    launcher: str | Launcher | None = None,
) -> list[Any]:
    """Call ``function(rank, *args)`` in ``size`` new processes, and return the results by rank.

    Each process imports the function's file, calls ``setup``, and joins a default group of ``backend`` with that
    ``timeout``. On an accelerator it first makes a device current: its local rank, modulo the number of devices. With
    ``backend=None`` it does neither, and ``init_method()`` says where to make a group. The test fails
    if a rank raises, also in a thread or a finalizer, or dies, or has not returned after ``deadline`` seconds.

    :param env: more environment variables, set after torch is imported. The ranks
        also have the test's folder, import path and warning filters.
    :param exit_codes: the ranks that are meant to die or to call ``sys.exit``, with their statuses. That of a
        signal is negative.
    :param launcher: a command such as ``"mpiexec -n {n}"``. Its hosts have to share the temporary folder.
    """
    __tracebackhide__ = True
    expected = exit_codes or {}
    if size < 1 or not set(expected) <= set(range(size)):
        raise ValueError(f"size must be at least 1, and exit_codes must name ranks below it: {size}, {[*expected]}")
    with tempfile.TemporaryDirectory(prefix="c10dplug-test-") as folder, launcher_for(launcher, size) as starter:
        inherited = {} if launcher else environment_without_a_place()  # The server forks from an older one.
        variables = {**inherited, inside.INIT_METHOD: Path(folder, "store").as_uri(), **(env or {})}
        locations = [_locate(each) for each in (function, setup) if each]
        surroundings = inside.Surroundings(
            variables, [] if launcher else unset_since_the_start(), os.getcwd(), sys.path, locations
        )
        call = inside.Call(args, backend, timeout, list(warnings.filters))
        Path(folder, inside.CALL).write_bytes(pickle.dumps(surroundings) + pickle.dumps(call))
        job = call_on_ranks(
            starter, size, f"{inside.__name__}:main", [folder], seconds=deadline, preload=_PRELOAD, dying=expected
        )
        for rank, text in job.output.items():
            print(f"rank {rank} wrote:\n{text}")
        for failure in job.failures:
            if failure.observed.startswith("Skipped: "):
                pytest.skip(failure.observed.removeprefix("Skipped: "))
        if complaints := _complaints(job, expected):
            pytest.fail("\n\n".join(complaints), pytrace=False)
        results = (Path(folder, inside.result_file(rank)) for rank in range(size))
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in results]


def init_method() -> str:
    """In a rank of ``run_ranks``, what to give ``init_process_group``."""
    return os.environ[inside.INIT_METHOD]


def _locate(function: Callable[..., Any]) -> inside.Location:
    if not inspect.isfunction(function) or function.__globals__.get(function.__name__) is not function:
        raise TypeError(f"{function!r} has to be a function at the top level of its file, so that ranks can find it")
    return inside.Location(inspect.getfile(function), function.__module__, function.__name__)


def _complaints(job: Job, expected: Mapping[int, int]) -> Sequence[str]:
    said = [
        f"rank {each.rank}:\n{each.detail}"
        if each.kind == "exception"
        else f"rank {each.rank}: {each.observed}; expected: {each.expected}\n{each.detail}"
        for each in job.failures
    ]
    return said or [
        f"rank {rank}: {describe_exit(job.statuses[rank])}; expected: {describe_exit(status)}"
        for rank, status in expected.items()
        if job.statuses[rank] != status
    ]
