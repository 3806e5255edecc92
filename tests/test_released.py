"""The files that each release wrote still open, whole. Those in released/ are frozen."""

import html
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import commands
from c10dplug.bench.results import CallRow, Row
from c10dplug.cli import main
from c10dplug_conformance.bases import all_bases
from c10dplug_conformance.catalog import all_cases
from c10dplug_conformance.formats import document
from c10dplug_conformance.profile import Deviation, load_profile

RELEASED = Path(__file__).with_name("released")
RELEASES = "74a2b2c", "38a8267"
DEVIATING = "LAY-1[all_reduce-output-stepped-all_ranks]"


def frozen(name):
    return json.loads((RELEASED / name).read_text())


def fields_of(value, path=""):
    """The path of every field of a JSON document."""
    if isinstance(value, list):
        return {field for item in value for field in fields_of(item, path)}
    if isinstance(value, dict):
        return {field for name, item in value.items() for field in fields_of(item, f"{path}/{name}")} | {path}
    return {path}


def holds(new, old):
    """Whether a document has every value of another."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize("name", [*(f"{release}/report.json" for release in RELEASES), "38a8267/plugin-part.json"])
def test_report_opens_whole(name, tmp_path, capsys):
    path, report = RELEASED / name, frozen(name)
    assert main(["report", str(path), "--html", str(tmp_path / "a.html"), "--junit", str(tmp_path / "a.xml")]) == 0
    assert "nonconformant" in capsys.readouterr().out
    assert holds(document.load(path), report)

    cases = {case.get("name"): case for case in ElementTree.parse(tmp_path / "a.xml").iter("testcase")}
    page = html.unescape((tmp_path / "a.html").read_text())
    assert cases.keys() - {"verdict"} == {case["id"] for case in report["cases"]}
    for case in report["cases"]:
        marks = {"passed": [], "failed": ["failure"]}.get(case["outcome"], ["skipped"])
        assert [child.tag for child in cases[case["id"]]] == marks
        assert case.get("reason", "") in page
        if case["outcome"] in ("failed", "known-deviation"):
            assert case["failures"][0]["observed"] in page
    assert all(clause["rule"] in page for clause in report["clauses"])


def test_what_the_first_release_did_not_write_is_filled_in():
    report = document.load(RELEASED / "74a2b2c/report.json")
    assert (report["invocation"], report["large"]) == (report["command"], False)
    assert report["needing_large"] == report["out_of_reach"] == []
    assert [clause["basis"] for clause in report["clauses"]] == [all_bases()[each["id"]] for each in report["clauses"]]


def test_a_part_merges_and_its_traceback_leads_to_the_hook(capsys):
    assert main(["report", "--merge", str(RELEASED / "38a8267/plugin-part.json")]) == 1
    printed = capsys.readouterr().out
    assert "at /plugin/mistaken.py:55 in broadcast: self.libary.broadcast(tensor, root)" in printed
    assert "hint: look at the hook broadcast" in printed


def test_profiles_open_whole():
    assert load_profile(RELEASED / "74a2b2c/profile.toml").deviations == (
        Deviation((DEVIATING,), "Strides are ignored."),
        Deviation(("LIFE-1[*reduce_scatter*", "WORK-13"), "Some works are abandoned.", ("2.8", "2.13", "2.14"), True),
    )
    first, second = load_profile(RELEASED / "38a8267/profile.toml").deviations
    assert first.cases == (DEVIATING,)
    assert second == Deviation(
        ("REG-3[reduce_scatter]",), "new registry entries after work.wait(): expected 0; observed 1"
    )


def test_a_profile_may_name_cases_that_only_the_first_release_had(tmp_path):
    retired = ["LAY-1[functional.all_reduce-input-stepped-all_ranks]", "VAL-8[managed.all_reduce-bfloat16-avg]"]
    kept = "LAY-1[functional.all_reduce-input-transposed-one_rank]"
    assert not set(retired) & all_cases().keys()
    tables = (f'[[deviation]]\ncases = {json.dumps(cases)}\nreason = "old"\n' for cases in (retired, [*retired, kept]))
    (path := tmp_path / "profile.toml").write_text("".join(tables))
    assert list(load_profile(path).deviations_by_case(all_cases().values(), "2.13")) == [kept]


@pytest.mark.parametrize("release", RELEASES)
def test_profile_applies_and_the_new_report_compares_with_the_old(release, tmp_path, capsys):
    path, new = RELEASED / release / "profile.toml", tmp_path / "new.json"
    flags = "--world-size", 2, "--profile", path, "--only-new-failures", "--json", new
    commands.c10dplug("conform", "gloo", *flags, "-k", f"{DEVIATING} or VAL-1[all_reduce-int64-sum-sync]", status=3)
    report = document.load(new)
    assert report["capabilities"] == frozen(f"{release}/report.json")["capabilities"]
    assert (report["counts"]["passed"], report["counts"]["known-deviation"]) == (1, 1)
    assert main(["report", str(RELEASED / release / "report.json"), str(new)]) == 0
    assert "0 regressions, 0 improvements" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "key", "kind"),
    [
        ("74a2b2c/bench.json", "rows", Row),
        ("38a8267/bench.json", "rows", Row),
        ("38a8267/bench-calls.json", "calls", CallRow),
    ],
)
def test_benchmark_opens_whole(name, key, kind):
    """No command reads these files. The scripts in benchmarks/ do, with `from_json`."""
    rows = frozen(name)[key]
    assert len(rows) >= 2
    for stored in rows:
        read = kind.from_json(stored).as_json()
        for old, new in zip(stored.pop("backends"), read.pop("backends"), strict=True):
            assert new["backend"] == old.pop("backend")
            for field, value in old.items():
                assert new[field] == pytest.approx(value, rel=1e-3), field  # The rounds are stored rounded.
        assert stored.items() <= read.items()


def test_benchmark_keeps_its_fields(tmp_path):
    commands.c10dplug("bench", "gloo", "--sizes", 64, "-n", 1, "--rounds", 1, "--json", tmp_path / "new.json")
    for release in RELEASES:
        assert fields_of(frozen(f"{release}/bench.json")) <= fields_of(json.loads((tmp_path / "new.json").read_text()))
