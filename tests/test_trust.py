"""Which faults of a report `c10dplug new --wrap` keeps out of the plugin."""

import pytest

from c10dplug.cli import main
from c10dplug.cli.trust import doubts_from
from c10dplug_conformance.catalog import all_cases
from c10dplug_conformance.formats import document
from c10dplug_conformance.report import Failure, Outcome, Report, Result

WRONG = "result 0 (3 of 15 elements wrong)"


def report_with(failing, missing=(), capabilities=("p2p",)):
    """All passes but the given cases, each with the op, the dtype and the reduction of its call."""
    results = {case_id: Result(case, Outcome.PASSED) for case_id, case in all_cases().items()}
    for case_id, words in failing.items():
        call = dict(zip(("op", "dtype", "reduction"), words.split(), strict=False))
        results[case_id].outcome = Outcome.FAILED
        results[case_id].failures = [Failure(0, "mismatch", WRONG, "1", "2", call=call and call | {"shape": [1]})]
    methods = {form: f"Backend::{form}" for form in missing}
    return Report("gloo", [*results.values()], frozenset(capabilities), methods, 2, {"device": "cpu"}).to_json()


def combination(**params):
    cases = (case for case in all_cases().values() if case.clause.id == "COMB-1")
    return next(case.id for case in cases if params.items() <= case.params.items())


PLAIN = {"layout": "contiguous", "aliasing": "separate", "form": "alone", "alignment": "aligned", "way": "blocking"}


@pytest.mark.parametrize(
    ("case", "call", "form"),
    [
        ("GRP-13[one-float32_avg]", "all_reduce float32 avg", "all_reduce"),
        ("GRP-14[name-first]", "broadcast float32", "broadcast"),
        ("VAL-27[broadcast-root]", "broadcast float32", "broadcast"),
        ("VAL-6[all_to_all_single]", "all_to_all_single float32", "all_to_all_single"),
        ("LIM-5[all_reduce-2GiB]", "", "all_reduce"),
        ("LIFE-5[all_reduce]", "", "all_reduce"),
        ("LAY-7[scatter-uint8]", "scatter uint8", "scatter"),
        (combination(**PLAIN), "reduce float16 max", "reduce"),
        # No hook meets these.
        ("VAL-27[broadcast-output_transposed]", "broadcast float32", None),
        (combination(layout="input_columns"), "reduce float16 max", None),
        (combination(**PLAIN), "reduce bool sum", None),
    ],
)
def test_a_fault_that_a_hook_can_meet_costs_its_method(case, call, form):
    assert doubts_from(report_with({case: call})).forms == ({form: f"{case} fails"} if form else {})


def test_a_reduction_that_is_left_out_explains_other_failures():
    failing = dict.fromkeys(["VAL-8[all_reduce-float32-avg]", "GRP-13[one-float32_avg]"], "all_reduce float32 avg")
    doubts = doubts_from(report_with(failing))
    assert (doubts.forms, list(doubts.ops)) == ({}, ["avg"])


def test_integers_that_saturate_are_left_out():
    assert list(doubts_from(report_with({"NUM-8[all_reduce-int8]": "all_reduce int8 sum"})).dtypes) == ["int8"]


@pytest.mark.parametrize("missing", [[], ["all_gather_into_tensor"]])
def test_the_all_gather_into_lists_counts_once_it_is_used(missing):
    doubts = doubts_from(report_with({"VAL-9[all_gather-float16]": "all_gather float16"}, missing))
    assert list(doubts.dtypes) == ["float16"] * len(missing)


def test_the_plugin_aligns_and_the_user_hears_what_is_not_cured(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    failing = {"LAY-7[all_reduce-uint8]": "all_reduce uint8 sum", "GRP-2[identical]": ""}
    (tmp_path / "r.json").write_text(document.to_json(report_with(failing, capabilities=())))
    assert main(["new", "acme", "--wrap", "gloo", "--from-report", "r.json"]) == 0
    source = (tmp_path / "acme/src/c10dplug_acme/__init__.py").read_text()
    assert "alignment=64,  # LAY-7[all_reduce-uint8] fails." in source
    assert "all_reduce = None" not in source
    said = capsys.readouterr().out
    assert "the plugin's will too: GRP-2[identical] fails." in said
    assert "from another revision" in said
