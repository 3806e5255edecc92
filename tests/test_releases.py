"""`tox -e releases` says only what has run."""

import json
import re
import sys

import pytest

from c10dplug.bridge import probing
from commands import ROOT, run
from releases import plan, results
from releases.results import Result, Step

PASSED = Step("passed", counts={"passed": 90, "failed": 0, "skipped": 2})


def result(commit="abc", python="3.10.1", **steps):
    return Result("2.9.1", python, "Linux x86_64", commit, "2026-01-01", steps)


def row(folder, release):
    (line,) = [line for line in results.table(folder).splitlines() if re.match(rf"\| {release}\b", line)]
    return [cell.strip() for cell in line.split("|")[1:-1]]


def test_the_plan_has_every_release_and_python_that_the_package_names():
    assert list(plan.PYTHONS) == [f"2.{minor}" for minor in range(probing.OLDEST[1], probing.NEWEST_TESTED[1] + 1)]
    named = re.findall(r"Python :: (3\.\d+)", (ROOT / "pyproject.toml").read_text())
    assert set(plan.PYTHONS.values()) == set(named)


def test_the_core_names_tests_that_exist():
    for test in plan.CORE:
        file, _, name = test.partition("[")[0].partition("::")
        assert f"def {name or 'test'}" in (ROOT / file).read_text(), test


def test_what_failed_or_did_not_run_is_shown_as_that(tmp_path):
    cases = [{"id": "VAL-1[a]", "outcome": "failed"}, {"id": "REG-2[b]", "outcome": "torch-limit"}]
    # A failed SHOULD leaves the verdict as it is.
    report = {"verdict": "conformant", "seconds": 1, "counts": {"passed": 4000, "failed": 1}, "cases": cases}
    (path := tmp_path / "report").write_text(json.dumps(report))
    results.save(
        "2.9", result(tests=results.of_tests(tmp_path / "absent", 0), **{"plug-gloo": results.of_suite(path)}), tmp_path
    )
    failed = "**Conformant: 4,000 passed, 1 failed**"
    assert row(tmp_path, "2.9") == ["2.9.1", "3.10.1", "**No report**", failed, "Not run", "REG-2", "`abc`"]
    assert row(tmp_path, "2.10") == ["2.10", "", "Not run", "Not run", "Not run", "", ""]


@pytest.mark.parametrize(
    ("bodies", "status", "verdict", "counts"),
    [
        (["pass", "pytest.skip()"], 0, "passed", (1, 0, 1)),
        (["pass", "assert False"], 1, "failed", (1, 1, 0)),
        (["pytest.skip()"], 0, "failed", (0, 0, 1)),
    ],
)
def test_pytests_report_is_read(bodies, status, verdict, counts, tmp_path):
    tests = (f"def test_{number}(): {body}\n" for number, body in enumerate(bodies))
    (tmp_path / "test_some.py").write_text("".join(["import pytest\n", *tests]))
    command = sys.executable, "-m", "pytest", "--junit-xml", "junit.xml"
    run(*command, cwd=tmp_path, status=status, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    step = results.of_tests(tmp_path / "junit.xml", status)
    assert (step.verdict, tuple(step.counts.values())) == (verdict, counts)


def test_a_step_that_runs_again_keeps_the_others_of_the_same_versions(tmp_path):
    earlier = result(tests=Step("failed"), **{"plug-shm": Step("conformant")})
    results.save("2.9", result("def", tests=PASSED).after(earlier), tmp_path)
    assert row(tmp_path, "2.9")[2:] == ["90 passed, 2 skipped", "Not run", "Conformant", "", "`def`, `abc`"]
    assert list(result("def", "3.10.2", tests=PASSED).after(earlier).steps) == ["tests"]


def test_only_the_table_of_a_page_is_replaced(tmp_path):
    page = results.with_table("Before\n<!-- releases -->\nold\n<!-- /releases -->\nAfter\n", tmp_path)
    assert page == f"Before\n<!-- releases -->\n\n{results.table(tmp_path)}\n<!-- /releases -->\nAfter\n"
    with pytest.raises(ValueError, match="needs the lines"):
        results.with_table("No markers", tmp_path)
