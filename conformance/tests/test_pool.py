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


@pytest.mark.parametrize(("imports", "retried"), [((), 0), (("one_abort",), 1)])
def test_cases_share_ranks_only_while_broken_groups_do_no_harm(imports, retried, launcher):
    report = judge(launcher, "plug-gloo", "ABORT-1 and broadcast", world_size=2, imports=imports)
    assert list(outcomes(report).values()) == ["passed"] * 3
    assert sum("failed_beside_broken_groups" in result.notes for result in report.results) == retried
