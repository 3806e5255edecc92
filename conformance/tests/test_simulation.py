"""Runs on a device that says it is simulated."""

import pytest

from c10dplug_conformance.catalog import all_cases
from c10dplug_conformance.errors import UsageError
from c10dplug_conformance.simulation import current_simulation
from judging import judge, outcomes

TEXT = """description = "a toy"
[[cannot_run]]
cases = ["VAL-3[reduce]"]
reason = "it has no reduce"
[[cannot_run]]
cases = "VAL-3[broad*]"
reason = "only long ago"
torch = ["1.0"]
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("C10DPLUG_SIMULATION", str(path := tmp_path / "simulation.toml"))
    return path


def test_listed_cases_do_not_run(file, launcher):
    file.write_text(TEXT)
    report = judge(launcher, "gloo", "VAL-3[reduce] or VAL-3[broadcast]", world_size=2)
    assert outcomes(report) == {"VAL-3[broadcast]": "passed"}
    stored = report.to_json()
    assert stored["simulation"] == {"description": "a toy", "cannot_run": ["VAL-3[reduce]"]}
    listed = next(case for case in stored["cases"] if case["id"] == "VAL-3[reduce]")
    assert (listed["outcome"], listed["reason"]) == ("not-run", "it has no reduce")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read the file of C10DPLUG_SIMULATION"),
        ("", "'description' is a required"),
        (TEXT.replace("cannot_run", "cannot-run"), "'cannot-run' is not one of"),
        (TEXT.replace("it has no reduce", ""), "cannot_run 1: reason: expected"),
        (TEXT.replace("[reduce]", "[reduc]"), "cannot_run 1: no clause or case is"),
    ],
)
def test_mistakes_are_named(text, message, file):
    if text is not None:
        file.write_text(text)
    with pytest.raises(UsageError, match=message):
        current_simulation().reasons_by_case(all_cases().values(), "2.13")
