"""The cases of the conformance suite, as pytest tests."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from c10dplug.cli.requests import OF_PLUGINS, repeating_command
from c10dplug.testing.launchers import launcher_for
from c10dplug_conformance.catalog import all_cases, quick_sample
from c10dplug_conformance.errors import CannotRunError, UsageError
from c10dplug_conformance.formats.causes import Causes
from c10dplug_conformance.judging import Judge
from c10dplug_conformance.model import MUST, Case
from c10dplug_conformance.pool.pool import CannotJoinError
from c10dplug_conformance.profile import Profile, load_profile
from c10dplug_conformance.report import Outcome, Result, case_to_json, clause_to_json
from c10dplug_conformance.target import Request
from c10dplug_conformance.terminal import describe_cause


def conformance_tests(
    backend: str,
    *,
    size: int = 2,
    quick: bool = False,
    device: str | None = None,
    imports: Sequence[str] = (),
    profile: str | os.PathLike[str] | None = None,
    launcher: str | None = None,
    pg_options: str | None = None,
    time_scale: float = 1.0,
) -> Callable[[Case], None]:
    """Return a test with one parameter for each case. Assign it to a name that begins with ``test``.

    The arguments are those of ``c10dplug conform``, which alone gives a verdict. A case that does not apply is skipped.
    A known deviation, a limit of torch's and a missed SHOULD are expected failures.
    """
    flags = {"--world-size": size, "--device": device, "--profile": profile, "--launcher": launcher}
    flags |= {"--pg-options": pg_options, "--time-scale": time_scale != 1 and str(time_scale)}
    command = repeating_command(backend, [*flags.items(), *(("--import", module) for module in imports)])
    request = Request(
        backend,
        device,
        size,
        tuple(imports),
        probe=profile is None,
        options=pg_options,
        time_scale=time_scale,
        command=command,
        **OF_PLUGINS,
    )
    cases = _cases(size, quick)

    @functools.cache
    def open_judge() -> Judge | str:
        """The ranks serve all the cases. What keeps them from starting is said once for each, at no cost."""
        atexit.register((stack := contextlib.ExitStack()).close)
        try:
            known = Profile() if profile is None else load_profile(Path(profile))
            starter = stack.enter_context(launcher_for(launcher, size))
            (judge := stack.enter_context(contextlib.closing(Judge(request, known, starter)))).open()
            judge.discover(cases)
        except (UsageError, CannotRunError) as error:
            return str(error)
        return judge

    @pytest.mark.parametrize("case", cases, ids=lambda case: case.id)
    def test_conformance(case: Case) -> None:
        if isinstance(judge := open_judge(), str):
            pytest.fail(judge, pytrace=False)
        try:
            result = judge.judge(case)
        except CannotJoinError as error:
            pytest.fail(_explain(judge, judge.fail(case, error.job)), pytrace=False)
        if result.outcome is Outcome.FAILED and case.clause.level is MUST:
            pytest.fail(_explain(judge, result), pytrace=False)
        if result.failures:
            pytest.xfail(result.reason or f"SHOULD: {case.clause.rule}")
        if result.outcome is not Outcome.PASSED:
            pytest.skip(result.reason)

    return test_conformance


def _cases(size: int, quick: bool) -> list[Case]:
    cases = [case for case in all_cases().values() if not case.large]
    if not quick:
        return cases
    by_clause = itertools.groupby((case for case in cases if case.ranks <= size), lambda case: case.clause)
    return [case for _, its_cases in by_clause for case in quick_sample(list(its_cases))]


def _explain(judge: Judge, result: Result) -> str:
    cause = Causes(judge.report.environment).add(case_to_json(result, judge.report.command))
    return "\n".join(line for _, line in describe_cause(cause, clause_to_json(result.case.clause)))
