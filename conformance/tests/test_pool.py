"""Ranks serve many cases, and no case pays for what an earlier one did."""

import pytest

from c10dplug_conformance.profile import Deviation, Profile
from judging import judge, outcomes

SPOILING, LATER = "VAL-3[broadcast]", "VAL-6[broadcast]"


@pytest.mark.parametrize(
    ("deviations", "outcome"), [((), "failed"), ((Deviation((SPOILING,), "known"),), "known-deviation")]
)
def test_a_mismatch_does_not_make_later_cases_fail(deviations, outcome, launcher):
    fault = "c10dplug_faults.seeded.one_call_spoils_the_rest"
    keyword, profile = f"{SPOILING} or {LATER}", Profile(deviations=deviations)
    report = judge(launcher, "plug-gloo", keyword, profile, world_size=2, imports=(fault,))
    assert outcomes(report) == {SPOILING: outcome, LATER: "passed"}


@pytest.mark.parametrize(("backend", "second"), [("one_abort", "passed"), ("second_abort_crashes", "failed")])
def test_after_a_broken_group_only_the_want_of_another_is_excused(backend, second, launcher):
    report = judge(launcher, "plug-gloo", "ABORT-1 and broadcast", world_size=2, imports=(backend,))
    assert list(outcomes(report).values()) == ["passed", second, "passed"]
    assert any("no_group_beside_broken_ones" in result.notes for result in report.results) == (second == "passed")
