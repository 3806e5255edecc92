"""`--launcher`, with a launcher that stands in for those of MPI and Slurm. plug-mpi's tests use a real one."""

import contextlib
import shlex
import sys
import time

import pytest

from c10dplug_conformance.errors import CannotRunError, UsageError
from c10dplug_conformance.pool.command import CommandLauncher
from commands import SUPPORT, c10dplug
from judging import judge, outcomes
from recording import eventually

LAUNCHER = """
import os, subprocess, sys
rank, size, count, *command = sys.argv[1:]
ranks = [subprocess.Popen(command, env=os.environ | {rank: str(index), size: count}) for index in range(int(count))]
with open(__file__ + ".pids", "a") as pids:
    print(*(each.pid for each in ranks), file=pids)
for _ in ranks:
    if os.wait()[1] and rank != "SLURM_PROCID":
        for each in ranks:
            each.kill()
        sys.exit(1)
"""
SLURM, OPEN_MPI, MPICH = (
    "SLURM_PROCID SLURM_STEP_NUM_TASKS",
    "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE",
    "PMI_RANK PMI_SIZE",
)
KILLED = "ERR-6[killed-all_reduce]"
#: As Open MPI 5 does, the survivor leaves before the launcher can end it.
LEAVING = """
import os, time
from c10dplug_conformance.kit import internals
internals.set_timeout = lambda *_: (time.sleep(0.1), os._exit(14))
kill = os.kill
os.kill = lambda *arguments: (time.sleep(5), kill(*arguments))
"""


@pytest.fixture
def command(tmp_path):
    (path := tmp_path / "launcher.py").write_text(LAUNCHER)
    yield lambda variables, count="{n}": f"{shlex.join([sys.executable, str(path)])} {variables} {count}"
    pids = tmp_path / "launcher.py.pids"
    for pid in pids.read_text().split() if pids.exists() else ():
        eventually(lambda pid=pid: not _is_running(pid))


def _is_running(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as status:
        return status.read().rpartition(") ")[2][0] != "Z"


def test_a_launcher_that_lets_ranks_die(command):
    with contextlib.closing(CommandLauncher(command(SLURM, 2), None, 4)) as launcher:
        report = judge(launcher, "plug-gloo", KILLED)
    assert (outcomes(report), report.world_size) == ({KILLED: "passed"}, 2)


def test_a_launcher_that_ends_the_job(command):
    choices = {"world_size": 2, "imports": ("mistaken.crashes",)}
    with contextlib.closing(CommandLauncher(command(OPEN_MPI), 2, 4, variables={"PYTHONPATH": SUPPORT})) as launcher:
        report = judge(launcher, "oops", f"{KILLED} or VAL-3[broadcast]", **choices)
    (failed,) = [result for result in report.results if result.failures]
    assert (failed.failures[0].rank, failed.failures[0].observed) == (1, "killed by SIGSEGV")
    assert "in broadcast" in failed.failures[0].detail
    assert report.out_of_reach() == [KILLED]


@pytest.mark.parametrize(("variables", "outcome"), [(OPEN_MPI, "not-run"), (SLURM, "failed")])
def test_a_survivor_that_ends_itself_fails_only_if_the_launcher_would_have_spared_it(
    variables, outcome, command, tmp_path
):
    (tmp_path / "leaving.py").write_text(LEAVING)
    path = {"PYTHONPATH": str(tmp_path)}
    with contextlib.closing(CommandLauncher(command(variables), 2, 2, variables=path)) as launcher:
        report = judge(launcher, "plug-gloo", KILLED, imports=("leaving",))
    (result,) = [result for result in report.results if result.case.id == KILLED]
    assert result.outcome.value == outcome
    assert report.out_of_reach() == [KILLED] * (outcome == "not-run")


@pytest.mark.parametrize("live", [False, True])
def test_a_rank_that_cannot_start_is_reported_while_the_launcher_goes_on(live, command, capfd):
    without_the_address = "sh -c '[ $SLURM_PROCID = 0 ] || unset C10DPLUG_DRIVER; exec \"$@\"' sh"
    began = time.monotonic()
    with (
        contextlib.closing(CommandLauncher(f"{command(SLURM)} {without_the_address}", 2, 2, live)) as launcher,
        pytest.raises(CannotRunError, match="could not start all its ranks") as error,
    ):
        launcher.launch(2)
    assert time.monotonic() - began < 20
    assert "did not pass on the variable C10DPLUG_DRIVER" in (capfd.readouterr().err if live else str(error.value))


def test_a_launcher_that_waits_is_heard(capfd):
    with (
        contextlib.closing(CommandLauncher("sh -c 'echo queued; sleep 60'", 2, 2, time_scale=0.01)) as launcher,
        pytest.raises(CannotRunError, match="had started 0 ranks after 3 s"),
    ):
        launcher.launch(2)
    assert "has started 0 ranks, and has 3 s for all\nqueued" in capfd.readouterr().err


def test_bench(command):
    flags = "--sizes", 64, "-n", 2, "--rounds", 1, "--import", "mistaken", "--pg-options", "mistaken:pg_options"
    output = c10dplug("bench", "oops", "--launcher", command(MPICH), *flags, MISTAKE="options", PYTHONPATH=SUPPORT)
    assert "# 2 ranks on cpu" in output
    assert "oops: 0 wrong elements" in output


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((MPICH, 3), UsageError, "started 3 ranks, not 2"),
        (("A B",), CannotRunError, "set none of RANK"),
    ],
)
def test_a_launcher_that_does_something_else(arguments, error, message, command):
    with (
        contextlib.closing(CommandLauncher(command(*arguments), 2, 4)) as launcher,
        pytest.raises(error, match=message),
    ):
        launcher.launch(2)


@pytest.mark.parametrize(
    ("text", "message"), [("", "no program"), ("mpiexac -n {n}", "no program"), ("a 'b", "quotation")]
)
def test_a_launcher_that_cannot_be(text, message):
    with pytest.raises(UsageError, match=message):
        CommandLauncher(text, 2, 4)
