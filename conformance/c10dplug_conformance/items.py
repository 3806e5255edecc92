"""Runs cases as pytest items, in a pytest session that nothing of the user's can configure."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from .errors import UsageError
from .model import Case

# Capture and the terminal would take the screen; the rest write files, set handlers or cost time for every item.
_UNUSED_PLUGINS = (
    "cacheprovider capture faulthandler logging stepwise terminal threadexception unraisableexception warnings"
)


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case, plugin: _Plugin, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.case, self._plugin = case, plugin
        self.extra_keyword_matches.add(f"{case.clause.id}[")

    def runtest(self) -> None:
        if not self._plugin.run_case(self.case):
            pytest.fail(self.case.clause.rule, pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: object = None) -> str:
        return excinfo.exconly()


class _Plugin:
    def __init__(
        self, cases: Sequence[Case], selected: Callable[[list[Case]], None], run_case: Callable[[Case], bool]
    ) -> None:
        self._cases, self._selected, self.run_case = cases, selected, run_case
        #: What stopped the session. pytest would swallow it.
        self.error: BaseException | None = None

    def pytest_collection(self, session: pytest.Session) -> bool:
        items = [CaseItem.from_parent(session, name=case.id, case=case, plugin=self) for case in self._cases]
        try:
            session.config.hook.pytest_collection_modifyitems(session=session, config=session.config, items=items)
        except pytest.UsageError as error:
            self.error, items = UsageError(str(error)), []
        session.items, session.testscollected = list(items), len(items)
        if items:
            self._selected([item.case for item in items])
        return True

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.excinfo and not call.excinfo.errisinstance(pytest.fail.Exception):
            self.error = call.excinfo.value
            item.session.shouldfail = str(self.error) or "error"

    def pytest_keyboard_interrupt(self) -> None:
        self.error = self.error or KeyboardInterrupt()

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> bool:
        self.error = excinfo.value
        return True


def run_items(
    cases: Sequence[Case], keyword: str | None, selected: Callable[[list[Case]], None], run_case: Callable[[Case], bool]
) -> None:
    """Tell ``selected`` which cases ``keyword`` picks, then run each. What the callbacks raise ends the session."""
    plugin = _Plugin(cases, selected, run_case)
    arguments = ["-c", os.devnull, "--rootdir", str(Path(__file__).parent), "--noconftest", "--assert=plain"]
    arguments += [f"-pno:{name}" for name in _UNUSED_PLUGINS.split()]
    if keyword:
        # pytest matches substrings, but REG-1 should not select REG-10.
        arguments.append("-k=" + re.sub(r"(?i)(?<![\w\[.-])([a-z][a-z0-9]*-\d+)(?![\w\[\].-])", r"\1[", keyword))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with mock.patch.dict(os.environ, environment, clear=True), contextlib.redirect_stderr(io.StringIO()) as complaints:
        status = pytest.main(arguments, plugins=[plugin])
    if plugin.error:
        raise plugin.error
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise UsageError(f"-k {keyword!r} selects no case of this run")
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {status!r}: {complaints.getvalue()}")
