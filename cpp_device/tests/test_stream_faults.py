"""A STREAM clause catches each fault of the library and of the C++ backend, wherever it is confined to.

Without `-m faults`, only a sample runs.
"""

import contextlib
import functools
import itertools

import pytest

import demo
from c10dplug_conformance.pool.local import LocalLauncher
from c10dplug_conformance.pool.processes import ONE_THREAD
from c10dplug_conformance.profile import Profile
from judging import judge, outcomes

pytestmark = [demo.needs_demo, pytest.mark.faults]

#: The C++ backend is judged bare. Wrapped, it would be spared most of the work that it gets wrong.
VARIABLES = {"dccl-library": "DCCL_FAULT", "dccl": "DCCL_BACKEND_FAULT"}
KINDS = {"dccl-library": ("no_wait", "wrong_event"), "dccl": ("no_wait", "wrong_event", "freed_early")}
#: The cases that can reach each place. Running the others too would only take longer.
PLACES = {
    "": "all_gather_into_tensor",
    "Large": "large",
    "BFloat16": "bfloat16",
    "Coalesced": "coalesced or batched",
    "Messages": "batch_isend_irecv",
    "AllReduce": "all_reduce",
    "Reduce": "reduce and not all_reduce and not reduce_scatter",
    "Broadcast": "broadcast",
    "AllGather": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "AllToAllv": "all_to_all",
    "Send": "send",
    "Recv": "send",
}
SAMPLE = {
    ("dccl-library", "no_wait", "Messages"),
    ("dccl-library", "wrong_event", "Messages"),
    ("dccl", "wrong_event", "Messages"),
}


def table():
    for backend, place in itertools.product(KINDS, PLACES):
        for kind in KINDS[backend] if (backend, place) != ("dccl", "AllToAllv") else ():  # It has no all-to-all.
            yield pytest.param(backend, kind, place, marks=[] if (backend, kind, place) in SAMPLE else pytest.mark.slow)


def run(backend, fault, keyword, **choices):
    demo.build()
    variables = ONE_THREAD | {"PYTHONPATH": demo.PYTHONPATH, VARIABLES[backend]: fault}
    with contextlib.closing(LocalLauncher(variables=variables)) as launcher:
        imports = (demo.MODULES[backend],)
        profile = Profile(capabilities=frozenset({"p2p", "coalescing"})) if backend == "dccl" else None
        return judge(launcher, backend, keyword, profile, device="demo", world_size=2, imports=imports, **choices)


@functools.cache
def passing_cases(backend, clause, place):
    """Without a fault, a case may fail only because the C++ backend lacks its operation."""
    report = run(backend, "", f"{clause} and ({PLACES[place]})", keep_going=True)
    for result in report.results:
        assert all(backend == "dccl" and "does not support" in each.observed for each in result.failures), result
    return frozenset(case for case, outcome in outcomes(report).items() if outcome == "passed")


@pytest.mark.parametrize(("backend", "kind", "place"), list(table()))
def test_fault_is_caught(backend, kind, place):
    fault = f"{kind}:{place}" if place else kind
    cases = passing_cases(backend, "STREAM-4" if kind == "freed_early" else "STREAM-1", place)
    report = run(backend, fault, None, only=cases, exit_first=True)
    failures = [failure for result in report.results for failure in result.failures]
    assert failures and report.verdict.value == "nonconformant"
    assert [failure for failure in failures if failure.kind == "exception"] == []  # A race gives wrong data.
