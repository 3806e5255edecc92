"""`c10dplug.testing`, as a vendor's pytest uses it."""

import os
import signal
import sys
import threading
import time
from importlib import metadata

import pytest
import torch
import torch.distributed as dist

from c10dplug.testing import run_ranks
from commands import run

VENDORS = """
from c10dplug.testing import conformance_tests
test_good = conformance_tests("plug-gloo")
test_faulty = conformance_tests("plug-gloo", imports=["c10dplug_faults.seeded.one_root"])
test_absent = conformance_tests("glue", quick=True)
"""


def _sum(rank, factor):
    dist.all_reduce(total := torch.tensor([rank * factor]))
    return rank, total


def test_results_come_by_rank():
    assert run_ranks(_sum, 10, backend="gloo", size=3) == [(rank, torch.tensor([30])) for rank in range(3)]


def _misbehave(rank, how):
    print(f"rank {rank} was here")
    if rank and how == "raises":
        raise KeyError("the cause")
    if rank and how == "dies":
        os.kill(os.getpid(), signal.SIGSEGV)
    time.sleep(100 if rank and how == "hangs" else 0)


@pytest.mark.parametrize(
    ("how", "choices", "message"),
    [
        ("raises", {}, "(?s)rank 1:.*KeyError: 'the cause'"),
        ("dies", {}, "(?s)rank 1: killed by SIGSEGV.*in _misbehave"),
        ("hangs", {"deadline": 3}, "(?s)rank 1: still running.*"),
        ("lives", {"exit_codes": {1: -9}}, "rank 1: exit status 0; expected: killed by SIGKILL"),
    ],
)
def test_a_failure_names_its_rank_and_place(how, choices, message, capsys):
    with pytest.raises(pytest.fail.Exception, match=message):
        run_ranks(_misbehave, how, backend=None, **choices)
    assert how == "hangs" or "rank 1 was here" in capsys.readouterr().out


def test_a_nested_function_is_refused():
    with pytest.raises(TypeError, match="top level of its file"):
        run_ranks(lambda rank: None, backend=None)


def test_cases_are_ordinary_tests(tmp_path):
    (tmp_path / "test_vendor.py").write_text(VENDORS)
    cases = "VAL-3[broadcast] and not absent or good and (GRP-5 or MEM-1[float32-size5-all) or absent and WORK-4"
    output = run(sys.executable, "-m", "pytest", "-k", cases, "-rs", status=1, cwd=tmp_path)
    assert "broadcast gives wrong values" in output
    assert "unknown backend 'glue'" in output
    assert "needs mem-allocator" in output
    assert " 1 passed, 2 skipped" in output


def test_it_is_no_pytest_plugin():
    assert not metadata.distribution("c10dplug").entry_points.select(group="pytest11")


def _variable(rank, name):
    if name is None:
        pytest.skip("no such hardware")
    return os.environ.get(name)


def test_ranks_follow_the_test_in_what_it_unsets_and_skips(monkeypatch):
    assert run_ranks(_variable, "PATH", backend=None, size=1) == [os.environ["PATH"]]
    monkeypatch.delenv("PATH")
    assert run_ranks(_variable, "PATH", backend=None, size=1) == [None]
    with pytest.raises(pytest.skip.Exception, match="no such hardware"):
        run_ranks(_variable, None, backend=None)
    with pytest.raises(ValueError, match="at least 1"):
        run_ranks(_variable, None, backend=None, size=0)


def _exits(rank):
    return sys.exit(3) if rank else "stayed"


def test_sys_exit_gives_its_status():
    assert run_ranks(_exits, backend=None, exit_codes={1: 3}) == ["stayed", None]
    with pytest.raises(pytest.fail.Exception, match="rank 1: exit status 3"):
        run_ranks(_exits, backend=None)


def _exits_in_setup():
    sys.exit(4)


def test_sys_exit_in_the_setup_gives_its_status():
    assert run_ranks(_exits, backend=None, setup=_exits_in_setup, exit_codes={0: 4, 1: 4}) == [None, None]


class FailsWhenFreed:
    def __del__(self):
        raise ZeroDivisionError


def _exits_after_a_failure(rank, where):
    if where == "thread":
        (thread := threading.Thread(target=lambda: 1 / 0)).start()
        thread.join()
    else:
        cycle = FailsWhenFreed()
        cycle.itself = cycle
    sys.exit(3)


@pytest.mark.parametrize("where", ["thread", "finalizer"])
def test_sys_exit_hides_no_failure(where):
    with pytest.raises(pytest.fail.Exception, match="ZeroDivisionError"):
        run_ranks(_exits_after_a_failure, where, backend=None, size=1, exit_codes={0: 3})
