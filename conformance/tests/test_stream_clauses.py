"""The suite on a device whose streams really race. cpp_device/tests has its faults, place by place."""

import contextlib

import pytest

import demo
from c10dplug_conformance.catalog import all_cases, quick_sample
from c10dplug_conformance.formats import page
from c10dplug_conformance.formats.causes import causes_of
from c10dplug_conformance.kit.operations import OPERATIONS
from c10dplug_conformance.pool.local import LocalLauncher
from c10dplug_conformance.pool.processes import ONE_THREAD
from c10dplug_conformance.profile import Profile
from judging import judge, outcomes

pytestmark = demo.needs_demo

PLAIN = "STREAM-1[all_reduce-wait]"
FREEING = [
    "STREAM-4[all_gather_into_tensor]",
    "STREAM-4[reduce_scatter_tensor-large]",
    "STREAM-4[all_reduce-with_work]",
]
LATE_ROW = "COMB-1[all_reduce- and late_producer"


def run(*cases, claims=("p2p", "coalescing"), **variables):
    """On the vendor's own C++ backend, which claims nothing about streams."""
    demo.build()
    with contextlib.closing(LocalLauncher(variables=ONE_THREAD | {"PYTHONPATH": demo.PYTHONPATH} | variables)) as ranks:
        keyword, profile = " or ".join(f"({case})" for case in cases), Profile(capabilities=frozenset(claims))
        return judge(ranks, "dccl", keyword, profile, device="demo", imports=("torch_demo",), world_size=2)


def test_a_correct_backend_passes():
    cases = PLAIN, "STREAM-1[broadcast-wait-batched]", *FREEING, "STREAM-2[all_reduce]"
    assert outcomes(run(*cases)) == dict.fromkeys(cases, "passed")


def test_a_backend_that_claims_nothing_is_judged_on_streams_and_told_what_cures_it():
    report = run(PLAIN, "STREAM-3[all_reduce-wait]", claims=(), DCCL_BACKEND_FAULT="no_wait")
    assert outcomes(report) == {PLAIN: "failed"}
    (cause,) = causes_of(stored := report.to_json())
    assert cause.headline == "all_reduce gives wrong values, but not when synchronised"
    assert "missing dependency between streams" in page.to_html(stored)


@pytest.mark.slow
def test_the_covering_array_shows_a_missing_wait():
    assert set(outcomes(run(LATE_ROW)).values()) == {"passed"}
    assert set(outcomes(run(LATE_ROW, DCCL_BACKEND_FAULT="no_wait")).values()) == {"failed"}


def test_freed_inputs_are_caught_and_synchronising_does_not_cure_them():
    report = run(*FREEING, DCCL_BACKEND_FAULT="freed_early")
    assert outcomes(report) == dict.fromkeys(FREEING, "failed")
    assert not any(cause.is_of_streams for cause in causes_of(report.to_json()))


def test_a_quick_run_reduces_each_dtype_of_training_at_each_size():
    sample = quick_sample([case for case in all_cases().values() if case.clause.id == "STREAM-1"])
    reduced = [case.params for case in sample if OPERATIONS[case.params["op"]].reduces]
    wanted = {(dtype, size) for dtype in ("float32", "bfloat16", "float16") for size in ("small", "medium", "large")}
    assert wanted <= {(params.get("dtype"), params.get("size")) for params in reduced}


@pytest.mark.slow
def test_what_torch_cannot_do_on_the_device_is_named():
    report = run("FSDP-1[default]", "REG-13[all_reduce]")
    assert outcomes(report) == {"REG-13[all_reduce]": "passed"}
    stored = report.to_json()
    assert (stored["out_of_reach"], stored["without_inductor"]) == (["FSDP-1[default]"], ["REG-13[all_reduce]"])
