"""What was written for the first release, or by it, still works. The files in released/ are frozen."""

import html
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import commands
from c10dplug.bench.results import Row
from c10dplug.cli import main
from c10dplug_conformance.formats import document
from c10dplug_conformance.profile import Deviation, load_profile

RELEASED = Path(__file__).with_name("released")


def frozen(name):
    return json.loads((RELEASED / name).read_text())


def fields_of(value, path=""):
    """The path of every field of a JSON document."""
    if isinstance(value, list):
        return {field for item in value for field in fields_of(item, path)}
    if isinstance(value, dict):
        return {field for name, item in value.items() for field in fields_of(item, f"{path}/{name}")} | {path}
    return {path}


def test_report_opens_whole(tmp_path, capsys):
    path, report = RELEASED / "report.json", frozen("report.json")
    assert main(["report", str(path), "--html", str(tmp_path / "a.html"), "--junit", str(tmp_path / "a.xml")]) == 0
    assert "nonconformant" in capsys.readouterr().out
    assert fields_of(report) <= fields_of(document.load(path))

    cases = {case.get("name"): case for case in ElementTree.parse(tmp_path / "a.xml").iter("testcase")}
    page = html.unescape((tmp_path / "a.html").read_text())
    assert cases.keys() == {case["id"] for case in report["cases"]}
    for case in report["cases"]:
        marks = {"passed": [], "failed": ["failure"]}.get(case["outcome"], ["skipped"])
        assert [child.tag for child in cases[case["id"]]] == marks
        assert case.get("reason", "") in page
        if case["outcome"] in ("failed", "known-deviation"):
            assert case["failures"][0]["observed"] in page
    assert all(clause["rule"] in page for clause in report["clauses"])


def test_profile_applies_and_the_new_report_compares_with_the_old(tmp_path, capsys):
    path, new = RELEASED / "profile.toml", tmp_path / "new.json"
    deviating = "LAY-1[all_reduce-output-stepped-all_ranks]"
    assert load_profile(path).deviations == (
        Deviation((deviating,), "Strides are ignored."),
        Deviation(("LIFE-1[*reduce_scatter*", "WORK-13"), "Some works are abandoned.", ("2.8", "2.13", "2.14"), True),
    )
    flags = "--world-size", 2, "--profile", path, "--only-new-failures", "--json", new
    commands.c10dplug("conform", "gloo", *flags, "-k", f"{deviating} or VAL-1[all_reduce-int64-sum-sync]", status=3)
    report = document.load(new)
    assert report["capabilities"] == frozen("report.json")["capabilities"]
    assert (report["counts"]["passed"], report["counts"]["known-deviation"]) == (1, 1)
    assert main(["report", str(RELEASED / "report.json"), str(new)]) == 0
    assert "0 regressions, 0 improvements" in capsys.readouterr().out


def test_benchmark_opens_whole():
    """No command reads this file. benchmarks/run.py does, with `Row.from_json`."""
    rows = frozen("bench.json")["rows"]
    assert len(rows) == 4
    for stored in rows:
        read = Row.from_json(stored).as_json()
        for old, new in zip(stored.pop("backends"), read.pop("backends"), strict=True):
            assert new["backend"] == old.pop("backend")
            for name, value in old.items():
                assert new[name] == pytest.approx(value, rel=1e-3), name  # The rounds are stored rounded.
        assert stored.items() <= read.items()


def test_benchmark_keeps_its_fields(tmp_path):
    commands.c10dplug("bench", "gloo", "--sizes", 64, "-n", 1, "--rounds", 1, "--json", tmp_path / "new.json")
    assert fields_of(frozen("bench.json")) <= fields_of(json.loads((tmp_path / "new.json").read_text()))
