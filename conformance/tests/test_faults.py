"""Each seeded fault is caught by the clauses meant for it. Without `-m faults`, only a sample runs."""

import importlib.util

import pytest

from c10dplug.bridge.version import RELEASE
from c10dplug_conformance.catalog import all_cases, all_clauses
from c10dplug_conformance.model import MUST
from c10dplug_faults.model import all_faults
from judging import judge, outcomes

SAMPLE = {
    *("strides_ignored", "avg_divided_twice", "one_dtype_at_one_size", "tags_dropped", "future_completes_early"),
    *("callback_keeps_the_work", "one_op_never_unregisters", "abort_kills_the_process"),
    *("batch_deadlocks_above_1024_floats", "allocations_leak", "inputs_released_when_queued"),
}
TIME_SCALE = 0.5  # Hangs end sooner. The control below shows that a good backend needs no more.


def can_be_made(fault):
    has_device = fault.backend != "stream-model" or importlib.util.find_spec("c10dplug_sim")
    has_device = has_device and fault.backend != "plug-nccl"
    return fault.releases[0] <= RELEASE < fault.releases[1] and has_device


@pytest.mark.faults
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.slow) for name in all_faults()]
)
def test_fault_is_caught(name, launcher):
    fault = all_faults()[name]
    if not can_be_made(fault):
        pytest.skip("this fault cannot be made on this torch, or without c10dplug-sim")
    imports = (f"c10dplug_faults.seeded.{name}",)
    report = judge(launcher, fault.backend, " or ".join(fault.caught_by), imports=imports, time_scale=TIME_SCALE)
    assert outcomes(report) == dict.fromkeys(fault.caught_by, "failed"), report.shortfalls
    assert report.verdict.value == "nonconformant"


@pytest.mark.faults
@pytest.mark.slow
@pytest.mark.parametrize("backend", sorted({fault.backend for fault in all_faults().values()}))
def test_same_cases_pass_without_the_faults(backend, launcher):
    faults = [fault for fault in all_faults().values() if fault.backend == backend and can_be_made(fault)]
    if not faults:
        pytest.skip("no fault of this backend can be made here")
    cases = {case for fault in faults for case in fault.caught_by}
    imports = ("c10dplug_faults.stream_model",) if backend == "stream-model" else ()
    report = judge(launcher, backend, " or ".join(cases), imports=imports, time_scale=TIME_SCALE)
    assert outcomes(report) == dict.fromkeys(cases, "passed"), [
        result.failures for result in report.results if result.failures
    ]


@pytest.mark.faults
def test_every_must_clause_has_a_fault():
    named = {case for fault in all_faults().values() for case in fault.caught_by}
    covered = {case.partition("[")[0] for case in named}
    assert {clause.id for clause in all_clauses() if clause.level is MUST} - covered == set()
    assert {case for fault in filter(can_be_made, all_faults().values()) for case in fault.caught_by} <= set(
        all_cases()
    )
    assert len(all_faults()) >= 40
