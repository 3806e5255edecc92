"""Verdicts, and the forms of a report."""

import json
from xml.etree import ElementTree

import pytest

from c10dplug.cli import main
from c10dplug_conformance.catalog import all_cases
from c10dplug_conformance.formats import document, junit, page
from c10dplug_conformance.report import Failure, Outcome, Report, Result, Sharing
from c10dplug_conformance.terminal import Terminal
from c10dplug_conformance.torch_limits import limit_for

MUST, OTHER, SHOULD, WIDE = "VAL-3[broadcast]", "VAL-3[reduce]", "WORK-8[all_reduce]", "GRP-5"
HOSTILE = "<script>alert(1)</script> ]]> & \x1b[2J \x00"


def report_of(outcomes, world_size=2, **fields):
    def result(case, outcome):
        failed = outcome in ("failed", "known-deviation", "torch-limit")
        failures = [Failure(0, "mismatch", HOSTILE, HOSTILE, HOSTILE, HOSTILE)] if failed else []
        return Result(all_cases()[case], Outcome(outcome), failures=failures)

    results = [result(*item) for item in outcomes.items()]
    return Report(f"acme {HOSTILE}", results, world_size=world_size, command=("c10dplug",), **fields)


def save(path, outcomes):
    path.write_text(document.to_json(report_of(outcomes).to_json()))
    return str(path)


@pytest.fixture
def every_format(tmp_path, capsys):
    """The terminal's summary, and all that `c10dplug report` makes of the stored report."""

    def texts(report):
        stored, html, xml = (tmp_path / f"report.{suffix}" for suffix in ("json", "html", "xml"))
        stored.write_text(document.to_json(report.to_json()))
        Terminal().summarise(report.to_json())
        printed = [capsys.readouterr().out]
        for flags in ["--markdown"], ["--html", str(html), "--junit", str(xml)]:
            assert main(["report", str(stored), *flags]) == 0
            printed.append(capsys.readouterr().out.replace("\\", ""))
        return [*printed, html.read_text(), xml.read_text()]

    return texts


@pytest.mark.parametrize(
    ("report", "verdict", "status"),
    [
        (report_of({MUST: "passed", SHOULD: "failed", OTHER: "not-claimed"}), "conformant", 0),
        (report_of({MUST: "passed", WIDE: "not-run"}), "conformant", 0),
        (report_of({MUST: "passed", OTHER: "failed"}), "nonconformant", 1),
        (report_of({MUST: "passed", OTHER: "known-deviation"}), "nonconformant", 1),
        (report_of({MUST: "passed", OTHER: "not-run"}), "incomplete", 3),
        (report_of({MUST: "not-claimed"}), "incomplete", 3),
        (report_of({MUST: "passed"}, world_size=1), "incomplete", 3),
        (report_of({MUST: "passed"}, shortfalls=["--quick"]), "incomplete", 3),
    ],
)
def test_verdicts(report, verdict, status, tmp_path):
    assert (report.verdict.value, report.exit_status()) == (verdict, status)
    (path := tmp_path / "report.json").write_text(document.to_json(report.to_json()))
    assert document.load(path)["verdict"] == verdict
    root = ElementTree.fromstring(junit.to_junit(report.to_json()))
    assert status == 0 or int(root.get("failures")) + int(root.get("errors")) > 0


@pytest.mark.parametrize(("kind", "excused"), [("mismatch", True), ("crash", False), ("hang", False)])
def test_a_torch_limit_excuses_no_crash_or_hang(kind, excused):
    case, failures = all_cases()["REG-2[functional.all_reduce-thread]"], [Failure(0, kind, "", "", "")]
    assert bool(limit_for(case, "2.8", failures)) == excused
    assert limit_for(case, "2.13", failures) is None


def test_text_stays_text():
    report = report_of({MUST: "failed"}).to_json()
    assert "<script>alert(1)</script> ]]> &" in ElementTree.fromstring(junit.to_junit(report)).find(".//failure").text
    html = page.to_html(report)
    assert "&lt;script&gt;" in html
    assert not any(text in html for text in ("<script", "\x1b", "\x00", "://"))


def test_case_out_of_reach_is_named_beside_the_verdict(every_format):
    report = report_of({MUST: "passed", OTHER: "not-run"})
    report.results[1].notes["not_run"] = report.results[1].reason = "needs two devices"
    assert (report.verdict.value, report.exit_status(), report.to_json()["out_of_reach"]) == ("conformant", 0, [OTHER])
    for text in every_format(report):
        assert f"out of reach: {OTHER}: needs two devices" in text


@pytest.mark.parametrize(
    ("other", "listed", "verdict", "gaps"),
    [
        ("passed", [], "incomplete", []),
        ("not-run", [OTHER], "incomplete", []),
        ("not-run", [], "incomplete", ["1 MUST cases did not run"]),
        ("failed", [], "nonconformant", []),
    ],
)
def test_simulation_is_named_and_hides_no_other_gap(other, listed, verdict, gaps, every_format):
    report = report_of({MUST: "passed", OTHER: other}, simulation="a toy", beyond_simulation=listed)
    stored = report.to_json()
    assert (stored["verdict"], stored["incomplete_because"]) == (verdict, [*gaps, "the device was simulated"])
    for text in every_format(report):
        assert "the device was simulated: a toy" in text


def test_what_a_run_could_not_show_is_named_beside_the_verdict(every_format):
    report = report_of({MUST: "passed", WIDE: "not-run", "LIM-5[broadcast-4GiB]": "not-run"})
    assert report.verdict.value == "conformant"
    for text in every_format(report):
        assert "1 cases need a world size above 2, in GRP-5" in text
        assert "1 cases run only with --large, in LIM-5" in text
    report.large = True
    assert report.verdict.value == "incomplete"


def test_compiling_without_inductor_is_named(every_format, tmp_path):
    report = report_of({"COMP-1": "passed"})
    assert not any("without Inductor" in text for text in every_format(report))
    report.results[0].notes["compiler"] = "aot_eager"
    texts = every_format(report)
    assert "compiled: works\n  without Inductor" in texts[0]
    for text in texts:
        assert "torch.compile ran without Inductor" in text
    earlier = report.to_json()
    assert earlier.pop("without_inductor") == ["COMP-1"]
    (tmp_path / "earlier.json").write_text(document.to_json(earlier))
    assert document.load(tmp_path / "earlier.json")["without_inductor"] == ["COMP-1"]


def test_a_use_does_not_wait_for_cases_out_of_reach():
    report = report_of({"SERVE-1": "passed", "STREAM-5[all_reduce-blocking]": "not-run"})
    assert report.to_json()["uses"]["serving"] == "not-run"
    report.results[1].notes["not_run"] = report.results[1].reason = "the device has no graphs"
    assert report.to_json()["uses"]["serving"] == "works"


def test_breaches_are_told_apart_by_their_basis():
    report = report_of({MUST: "failed", "NUM-2[all_reduce-float16]": "failed", SHOULD: "failed"}).to_json()
    assert list(document.breaches(report).values()) == [["VAL-3"], ["NUM-2"], ["WORK-8"]]


@pytest.mark.parametrize("text", ["", "{", "[" * 100_000], ids=len)
def test_what_is_not_json_is_refused(text, tmp_path, capsys):
    (path := tmp_path / "report.json").write_text(text)
    assert main(["report", str(path)]) == 2
    assert "is not JSON" in capsys.readouterr().err


def test_sharing_is_named_beside_the_verdict(every_format):
    report = report_of({MUST: "passed"}, sharing=Sharing(2, {"HOST": "{rank}"}))
    assert report.verdict.value == "conformant"
    for text in every_format(report):
        assert "ranks shared a device: up to 2 on one" in text


def test_comparison_names_regressions(tmp_path, capsys):
    old = save(tmp_path / "old.json", {MUST: "passed", OTHER: "failed"})
    new = save(tmp_path / "new.json", {MUST: "failed", OTHER: "passed"})
    assert main(["report", old, new]) == 1
    output = capsys.readouterr().out
    assert "1 regressions, 1 improvements" in output
    assert f"regression: {MUST}: passed -> failed" in output
    assert "\x1b" not in output
    assert main(["report", old, old]) == 0


def test_conversion(tmp_path):
    assert main(["report", save(tmp_path / "a.json", {MUST: "passed"}), "--html", str(tmp_path / "a.html")]) == 0
    assert "conformant" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda report: report.update(verdict="conformant"), "contradicts itself"),
        (lambda report: report["cases"].append(report["cases"][0]), "lists a case twice"),
        (lambda report: report.update(out_of_reach=[MUST]), "is out of reach, but ran"),
        (lambda report: report.update(seconds=10**400), "$.seconds"),
        (lambda report: report.update(schema=2), "has schema 2"),
        (lambda report: report["cases"][0].pop("outcome"), "$.cases[0]"),
    ],
)
def test_damaged_report_is_refused(change, message, tmp_path, capsys):
    change(report := report_of({MUST: "failed"}).to_json())
    (path := tmp_path / "report.json").write_text(json.dumps(report))
    assert main(["report", str(path)]) == 2
    assert message in capsys.readouterr().err
