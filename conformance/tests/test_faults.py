"""Each seeded fault is caught by the clauses meant for it. Without `-m faults`, only a sample runs."""

import json
import re

import pytest

import commands
import demo
from c10dplug.bridge.version import RELEASE
from c10dplug_conformance.catalog import all_cases, all_clauses
from c10dplug_conformance.formats import document
from c10dplug_conformance.kit.internals import CAN_REORDER_RANKS
from c10dplug_conformance.model import MUST
from c10dplug_faults.model import all_faults
from judging import judge
from simulated import STAND_IN, needs_stand_in

SAMPLE = {
    *("strides_ignored", "avg_divided_twice", "one_dtype_at_one_size", "tags_dropped", "future_completes_early"),
    *("callback_keeps_the_work", "one_op_never_unregisters", "abort_kills_the_process"),
    *("batch_deadlocks_above_1024_floats", "allocations_leak", "inputs_released_when_queued"),
    *("event_outlives_its_graph", "repeated_output_is_torn", "sums_of_16_bits_truncated"),
    *("repeat_uses_the_first_tensor", "plan_is_kept_by_shape"),
}
TIME_SCALE = 0.5  # Hangs end sooner. The control below shows that a good backend needs no more.
ON_STAND_IN = "plug-nccl"
#: What a patch raises when it no longer fits the code. Any case would fail on that.
STALE_PATCH = re.compile(r"(?:TypeError|AttributeError|NameError): .{,200}")


def can_be_made(fault):
    return fault.releases[0] <= RELEASE < fault.releases[1]


def marks_for(backend):
    return [needs_stand_in] if backend == ON_STAND_IN else [demo.needs_demo] if backend in demo.MODULES else []


@pytest.fixture
def run_cases(launcher, tmp_path):
    """Gives the JSON report of some cases."""

    def run(backend, cases, imports, status):
        keyword = " or ".join(cases)
        if backend in demo.MODULES:
            demo.build()
            imports = (demo.MODULES[backend], *imports)
        if backend != ON_STAND_IN:
            return judge(launcher, backend, keyword, imports=imports, time_scale=TIME_SCALE, large=True).to_json()
        flags = ["--world-size=2", f"--time-scale={TIME_SCALE}", *(f"--import={module}" for module in imports)]
        command = *STAND_IN, *commands.C10DPLUG, "conform", backend, "-k", keyword, *flags
        commands.run(*command, "--json", tmp_path / "report.json", status=status)
        return document.load(tmp_path / "report.json")

    return run


def outcomes(report):
    return {
        case["id"]: case["outcome"] for case in report["cases"] if case["outcome"] not in ("not-run", "not-claimed")
    }


@pytest.mark.faults
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=marks_for(fault.backend) + ([] if name in SAMPLE else [pytest.mark.slow]))
        for name, fault in all_faults().items()
    ],
)
def test_fault_is_caught(name, run_cases):
    fault = all_faults()[name]
    if not can_be_made(fault):
        pytest.skip("this fault cannot be made on this torch")
    report = run_cases(fault.backend, fault.caught_by, (f"c10dplug_faults.seeded.{name}",), status=1)
    assert STALE_PATCH.findall(json.dumps(report["cases"])) == []
    assert outcomes(report) == dict.fromkeys(fault.caught_by, "failed"), report["incomplete_because"]
    breaks_a_must = any(all_cases()[case].clause.level is MUST for case in fault.caught_by)
    assert (report["verdict"] == "nonconformant") == breaks_a_must


@pytest.mark.faults
@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "keeps_plans"),
    [
        pytest.param(backend, keeps_plans, marks=marks_for(backend))
        for backend, keeps_plans in sorted({(fault.backend, fault.keeps_plans) for fault in all_faults().values()})
    ],
)
def test_same_cases_pass_without_the_faults(backend, keeps_plans, run_cases):
    alike = [fault for fault in all_faults().values() if (fault.backend, fault.keeps_plans) == (backend, keeps_plans)]
    faults = list(filter(can_be_made, alike))
    if not faults:
        pytest.skip("no fault of this backend can be made here")
    cases = {case for fault in faults for case in fault.caught_by}
    report = run_cases(backend, cases, () if keeps_plans else ("c10dplug_faults.unplanned",), status=3)
    failures = [case["failures"] for case in report["cases"] if "failures" in case]
    assert outcomes(report) == dict.fromkeys(cases, "passed"), (failures, report["incomplete_because"])


@pytest.mark.faults
@pytest.mark.skipif(not CAN_REORDER_RANKS, reason="this torch sorts a group's ranks")
def test_two_ranks_show_a_global_rank_taken_for_a_groups(launcher):
    fault = ("c10dplug_faults.seeded.global_rank_in_every_send",)
    report = judge(launcher, "plug-gloo", "GRP-12[batch_isend_irecv]", imports=fault, world_size=2, time_scale=0.2)
    assert report.verdict.value == "nonconformant"


@pytest.mark.faults
@pytest.mark.parametrize(
    "name",
    [
        *("average_of_one_rank_drops_its_tail", "split_crashes_in_a_second_life"),
        *("uneven_bfloat16_blocks_start_at_zero", "slot_shared_across_large_messages"),
    ],
)
def test_two_ranks_are_enough_for(name, launcher):
    if not can_be_made(fault := all_faults()[name]):
        pytest.skip("this fault cannot be made on this torch")
    report = judge(launcher, "plug-gloo", *fault.caught_by, imports=(f"c10dplug_faults.seeded.{name}",), world_size=2)
    assert STALE_PATCH.findall(json.dumps(report.to_json()["cases"])) == []
    assert outcomes(report.to_json()) == dict.fromkeys(fault.caught_by, "failed")


@pytest.mark.faults
def test_every_must_clause_has_a_fault():
    named = {case for fault in all_faults().values() for case in fault.caught_by}
    covered = {case.partition("[")[0] for case in named}
    assert {clause.id for clause in all_clauses() if clause.level is MUST} - covered == set()
    assert {case for fault in filter(can_be_made, all_faults().values()) for case in fault.caught_by} <= set(
        all_cases()
    )
    assert len(all_faults()) >= 40
