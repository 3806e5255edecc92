"""A backend that is no plugin and lacks methods is judged on what it has."""

import functools
import json
from types import SimpleNamespace

import pytest

from c10dplug.cli import main
from c10dplug_conformance import missing
from c10dplug_conformance.catalog import all_cases
from c10dplug_conformance.drafting import draft_profile
from c10dplug_conformance.errors import UsageError
from c10dplug_conformance.formats import badge, document, page
from c10dplug_conformance.formats.causes import causes_of
from c10dplug_conformance.formats.verdicts import by_use
from c10dplug_conformance.kit.operations import OPERATIONS
from c10dplug_conformance.profile import load_profile
from commands import SUPPORT, c10dplug
from judging import judge, outcomes

CASES = "(VAL-1[ and not functional and not managed) or DDP-1 or VAL-3[gather] or VAL-4[all_gather-"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("partial") / "report.json"
    flags = "--import", "partial", "--world-size", 2, "-k", CASES, "--json", path
    return path, c10dplug("conform", "partial", *flags, status=1, PYTHONPATH=SUPPORT)


@pytest.fixture
def report(stored):
    return document.load(stored[0])


def test_each_missing_method_is_named_and_fails_one_case(report, stored):
    assert {"reduce", "gather", "scatter", "all_to_all_single", "get_future"} <= set(report["missing"])
    assert not {"all_reduce", "broadcast", "all_gather", "barrier"} & set(report["missing"])
    assert "missing: Backend::gather, for gather\n" in stored[1]
    for method in "Backend::gather", "Backend::scatter", "Work::getFuture":
        needing = [case["outcome"] for case in report["cases"] if case.get("notes", {}).get("missing") == method]
        assert (needing.count("failed"), set(needing)) == (1, {"failed", "not-run"})
    assert {case["outcome"] for case in report["cases"] if case["id"].startswith("VAL-4[all_gather-")} == {"passed"}


def test_a_use_names_what_blocks_it(report):
    verdicts = {verdict.name: verdict for verdict in by_use(report)}
    assert report["uses"]["data-parallel"] == "fails"
    assert "Work::getFuture is missing" in verdicts["data-parallel"].reasons
    assert (verdicts["model-parallel"].state, verdicts["model-parallel"].reasons) == ("not-claimed", ["it needs p2p"])
    assert report["uses"]["fault-tolerance"] == "not-run"  # No case that was chosen made the run probe for it.
    html = page.to_html(report)
    assert html.index("data-parallel") < html.index("Work::getFuture is missing") < html.index("Backend::gather")


def test_causes_come_from_the_cases_and_not_from_the_words_of_errors(report):
    causes = {cause.headline: cause for cause in causes_of(report) if not cause.missing}
    raising = causes["broadcast raises RuntimeError: the reduce_scatter inside takes no such shape"]
    assert (raising.call, raising.conditions(report)) == ("broadcast on float32 of shape (3, 5)", "")
    assert causes["all_reduce gives wrong values"].conditions(report) == "dtype=float32, reduction=max"


def test_the_run_ends_by_offering_a_wrapper(stored):
    path, shown = stored
    assert shown.splitlines()[-1] == f"  c10dplug new partial-plug --wrap partial --import partial --from-report {path}"


def cut_down(report):
    cases = [case for case in report["cases"] if case["outcome"] == "passed"]
    edits = {"cases": cases, "counts": {"passed": len(cases)}, "verdict": "conformant", "incomplete_because": []}
    return report | edits | {"missing": [], "methods": {}, "needing_more_ranks": [], "needing_large": []}


def test_a_report_with_cases_cut_out_is_refused(report, tmp_path, capsys):
    (path := tmp_path / "edited.json").write_text(json.dumps(cut_down(report)))
    assert main(["report", str(path)]) == 2
    assert "is not as the suite wrote it: it lacks" in capsys.readouterr().err
    path.write_text(json.dumps(report | {"uses": dict.fromkeys(report["uses"], "works")}))
    assert main(["report", str(path)]) == 2
    assert "its uses are not those of its cases" in capsys.readouterr().err


@pytest.mark.parametrize("excuse", ["needing_large", "needing_more_ranks", "not-claimed", "params"])
def test_a_report_that_excuses_a_case_falsely_is_refused(excuse, report, tmp_path):
    case = next(case for case in report["cases"] if case["id"] == "VAL-5[all_reduce]")
    if excuse == "not-claimed":
        case["outcome"] = excuse
        report["counts"] = document.counts(report["cases"])
    elif excuse == "params":
        case["params"] = {}
    else:
        report[excuse].append(case["id"])
    (path := tmp_path / "edited.json").write_text(json.dumps(report))
    with pytest.raises(UsageError, match=r"is not as the suite wrote it: .*VAL-5\[all_reduce\]"):
        document.load(path)


def test_a_report_of_another_revision_is_shown_as_unverified(report, tmp_path, capsys):
    assert "unverified" not in page.to_html(report) + badge.to_svg(report)
    report["environment"]["revision"] = "0" * 12
    (path := tmp_path / "other.json").write_text(json.dumps(cut_down(report)))
    assert main(["report", str(path), "--html", str(tmp_path / "a.html"), "--badge", str(tmp_path / "a.svg")]) == 0
    for text in capsys.readouterr().out, (tmp_path / "a.html").read_text(), (tmp_path / "a.svg").read_text():
        assert "unverified" in text


def test_several_reports_make_one_page(launcher, stored, tmp_path):
    gloo = judge(launcher, "gloo", "VAL-1[gather-float32", world_size=2).to_json()
    assert gloo["environment"]["distribution"].startswith("torch 2.")
    (first := tmp_path / "gloo.json").write_text(document.to_json(gloo))
    assert main(["report", str(first), str(stored[0]), "--html", str(tmp_path / "both.html")]) == 1
    html = (tmp_path / "both.html").read_text()
    assert '<th scope="row">gather</th><td class="passed">2 pass</td><td class="failed">missing</td>' in html
    assert "VAL-1[gather-float32-sync]: passed → missing" in html


def test_a_capability_that_answers_is_judged(launcher):
    report = judge(launcher, "gloo", "P2P-5[irecv-world] or MEM-1", world_size=2, probe=True)
    assert outcomes(report) == {"P2P-5[irecv-world]": "passed"}
    assert "MEM-1" in report.environment["unanswered"]["mem-allocator"]


def test_ranks_have_the_variables_of_torchrun(launcher):
    case = "VAL-1[all_reduce-float32-sum-sync]"
    assert outcomes(judge(launcher, "placed", case, imports=("partial",), world_size=2)) == {case: "passed"}


def test_a_backend_of_threads_is_told_so(launcher):
    pytest.importorskip("expecttest")
    report = judge(launcher, "threaded", imports=("torch.testing._internal.distributed.multi_threaded_pg",))
    assert report.verdict.value == "incomplete"
    assert "its ranks are threads" in report.incomplete_because()[0]


def test_every_form_has_its_method():
    assert OPERATIONS.keys() <= missing.METHODS.keys()


@pytest.mark.parametrize(
    ("error", "case", "method"),
    [
        ("not implemented", "VAL-8[all_reduce-bfloat16-sum]", None),
        ("not implemented", "VAL-9[gather-bfloat16]", "Backend::gather"),
        ("Backend acme does not support gather", "VAL-8[all_reduce-bfloat16-sum]", "Backend::gather"),
    ],
)
def test_an_error_that_names_no_method_is_not_laid_to_another(error, case, method):
    job = SimpleNamespace(failures=[], notes={"refused": error})
    assert missing.method_met_by(all_cases()[case], job, {"gather": error}) == method


def test_a_drafted_profile_knows_of_missing_futures_under_any_filter(launcher, tmp_path):
    run = functools.partial(judge, launcher, "partial", imports=("partial",), world_size=2)
    first = run("COMB-1[all_reduce-alone and -future- or WORK-2[all_reduce-future]")
    assert list(outcomes(first).values()) == ["failed"]
    (path := tmp_path / "profile.toml").write_text(draft_profile(first))
    second = run("WORK-7[all_reduce-", profile=load_profile(path))
    assert {result.outcome.value for result in second.results if result.notes} == {"not-run"}
