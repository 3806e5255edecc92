"""Ranks serve many cases, and no case pays for what an earlier one did."""

import contextlib
import threading
import time
from types import SimpleNamespace

import pytest

from c10dplug_conformance.pool import job
from c10dplug_conformance.pool.channel import channel_pair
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


@pytest.mark.parametrize(("progresses", "failures"), [(True, []), (False, ["hang"])])
def test_a_slow_case_that_makes_progress_has_not_hung(progresses, failures, monkeypatch):
    driver, rank = channel_pair()
    with contextlib.closing(driver), contextlib.closing(rank):
        running = job.Job([SimpleNamespace(channel=driver, stacks=str)], seconds=60)
        monkeypatch.setattr(job, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 61))
        if progresses:
            rank.send("progress")
            done = {"failures": [], "notes": {}, "result": None, "finished": True}
            threading.Timer(0.2, rank.send, ["done"], done).start()
        running.run("case")
    assert [failure.kind for failure in running.failures] == failures
