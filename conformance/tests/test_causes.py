"""From a failure to its cause, and when a run stops early."""

import contextlib
import functools
import json
import os
import signal
import subprocess

import pytest

from c10dplug.cli.requests import OF_PLUGINS
from c10dplug_conformance.formats import page
from c10dplug_conformance.formats.causes import causes_of
from c10dplug_conformance.profile import Profile
from c10dplug_conformance.session import Session
from c10dplug_conformance.target import Request
from c10dplug_conformance.terminal import Terminal
from commands import C10DPLUG, SUPPORT, c10dplug, environment, torchrun
from judging import judge, outcomes

OOPS = "conform", "oops", "--import", "mistaken", "--world-size", "2"
ONE = "VAL-1[broadcast-float32-sync]"


@pytest.fixture
def run_oops(launcher, capsys):
    """Gives the JSON report, and what the run showed as it went."""

    def run(mistake, **choices):
        imports = (f"mistaken.{mistake}",)
        request = Request("oops", imports=imports, world_size=2, command=OOPS, **OF_PLUGINS, **choices)
        with contextlib.closing(Terminal()) as terminal:
            return Session(request, Profile(), launcher, terminal).run().to_json(), capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("mistake", "parts"),
    [
        ("raises", ["broadcast raises AttributeError", "in broadcast: self.libary", "the hook broadcast"]),
        ("crashes", ["broadcast ends the process: killed by SIGSEGV", "mistaken.py:", "the hook broadcast"]),
        ("hangs", ["broadcast hangs", "mistaken.py:", "failed on rank 1"]),
        ("wrong", ["broadcast gives wrong values", "the hook broadcast", "says <hello>"]),
        ("stops", ["breakpoint() works when `c10dplug conform` runs one case alone"]),
        ("constructor", ["init_process_group raises OSError: this rank has no card", "in __init__"]),
    ],
)
def test_first_screen_names_the_cause(mistake, parts, run_oops):
    report, shown = run_oops(mistake, exit_first=True, time_scale=0.1 if mistake == "hangs" else 1)
    assert (report["verdict"], report["counts"]["failed"]) == ("nonconformant", 1)
    assert len(shown.splitlines()) < 20
    for part in *parts, "library: liboops 1.2", "the method allreduce never runs":
        assert part in shown


def test_a_form_that_is_broken_in_the_core_has_one_cause(run_oops):
    report, shown = run_oops("wrong", keyword="VAL-1 and broadcast")
    (cause,) = causes_of(report)
    assert (cause.headline, len(cause.cases), shown.count("hint:")) == ("broadcast gives wrong values", 8, 1)
    said = {rank: text.splitlines() for rank, text in cause.cases[0]["output"].items()}
    assert said == {rank: [f"rank {rank} says <hello>"] * 2 for rank in "01"}  # The case repeats its call.
    assert report["environment"]["variables"]["MISTAKE"] == "wrong"
    html = page.to_html(report)
    assert html.index("collectives") < html.index("broadcast gives wrong values") < html.index("liboops 1.2")
    assert "says &lt;hello&gt;" in html


def test_a_broken_all_reduce_stops_the_run(launcher):
    report = judge(launcher, "hopeless", imports=("partial",), world_size=2)
    assert {case.partition("[")[0] for case in outcomes(report)} == {"VAL-1"}
    assert "all_reduce is broken" in report.incomplete_because()[0]


def test_other_clauses_join_the_cause_in_the_core(run_oops):
    report, _ = run_oops("wrong", keyword=f"{ONE} or VAL-3[broadcast] or WORK-1[broadcast-wait]")
    assert [cause.clauses for cause in causes_of(report)] == [["VAL-1", "VAL-3", "WORK-1"]]


def test_one_cause_of_hanging_costs_two_deadlines(run_oops):
    report, _ = run_oops("hangs", keyword="WORK-1 and (broadcast or scatter-wait)", time_scale=0.07)
    skipped = [case["id"] for case in report["cases"] if "hang;" in case.get("reason", "")]
    assert report["counts"]["failed"] == 2
    assert any("broadcast" in case_id for case_id in skipped)


def test_a_backend_that_cannot_start_fails_a_must_whatever_is_selected(run_oops):
    report, _ = run_oops("constructor", keyword="WORK-8")
    assert (report["verdict"], report["incomplete_because"][0]) == ("nonconformant", "the backend cannot initialise")


def test_output_of_a_passing_case_is_mentioned_once(run_oops):
    shown = run_oops("talks", keyword="VAL-1 and broadcast")[1]
    assert (shown.count("wrote this in"), shown.count("says <hello>")) == (1, 2)  # The case repeats its call.


def test_options_reach_every_group(run_oops):
    keyword = "VAL-2[broadcast-ranks1]"
    assert run_oops("options", keyword=keyword, options="mistaken:pg_options")[0]["counts"]["passed"] == 1
    assert run_oops("options", keyword=keyword)[0]["counts"]["failed"] == 1


def test_a_failing_program_shrinks_to_a_script_that_needs_no_suite(launcher, tmp_path):
    fault = "c10dplug_faults.seeded.gather_in_reverse_order"
    report = judge(launcher, "plug-gloo", "COMB-3", imports=(fault,), world_size=2, exit_first=True)
    (script,) = [result.notes["script"] for result in report.results if result.failures]
    assert script.count(" = dist.") == 1
    assert "c10dplug_conformance" not in script
    (tmp_path / "script.py").write_text(script)
    assert "after gather is wrong" in torchrun(tmp_path / "script.py", status=1)
    assert outcomes(judge(launcher, "plug-gloo", "COMB-3[0]", world_size=2)) == {"COMB-3[0]": "passed"}


def test_a_script_does_not_count_on_what_earlier_trials_left(launcher, tmp_path):
    fault = "c10dplug_faults.seeded.scratch_keeps_the_last_dtype"
    report = judge(launcher, "plug-gloo", "COMB-3[1] or COMB-3[2] or COMB-3[3]", imports=(fault,), world_size=2)
    (script,) = [result.notes["script"] for result in report.results if "script" in result.notes]
    (tmp_path / "script.py").write_text(script)
    assert "is wrong" in torchrun(tmp_path / "script.py", status=1)


def test_last_failed_and_the_debugger(tmp_path):
    variables = {"PYTHONPATH": SUPPORT, "XDG_CACHE_HOME": str(tmp_path)}
    c10dplug(*OOPS, "-x", status=1, MISTAKE="wrong", **variables)
    c10dplug(*OOPS, "--last-failed", "--world-size=3", status=3, MISTAKE="talks", **variables)
    assert (tmp_path / "c10dplug/failed-oops.txt").read_text().endswith(" 2\n")
    command = [*C10DPLUG, *OOPS, "--last-failed", "-s"]
    variables = environment(MISTAKE="stops", **variables)
    typed = "p 'root', root\ncontinue\n"
    debugged = subprocess.run(command, input=typed, env=variables, capture_output=True, text=True, timeout=120)
    assert "('root', 1)" in debugged.stdout
    assert "\n1 passed" in debugged.stdout
    assert (tmp_path / "c10dplug/failed-oops.txt").read_text() == ""


def close_stdout_and_hang_up(folder, *words, under=()):
    command = [*under, *C10DPLUG, *OOPS, "-s", *words, "--json", str(folder / "report.json")]
    variables = environment(MISTAKE="talks", PYTHONPATH=SUPPORT)
    # A run of the tests under nohup would pass that on.
    heeding = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, preexec_fn=heeding) as driver:
        try:
            next(line for line in driver.stdout if b"says <hello>" in line)
            driver.stdout.close()
            os.kill(driver.pid, signal.SIGHUP)
            driver.wait(120)
        finally:
            driver.kill()
    return json.loads((folder / "report.json").read_text())


def test_report_is_written_after_a_closed_stdout_and_sighup(tmp_path):
    report = close_stdout_and_hang_up(tmp_path, "--quick")
    assert report["incomplete_because"][0] == "the run was interrupted"
    assert report["invocation"].startswith("c10dplug conform oops --import mistaken --world-size 2 -s --quick")


def test_under_nohup_a_closed_stdout_fails_no_case(tmp_path):
    report = close_stdout_and_hang_up(tmp_path, "-k", "VAL-4[broadcast or VAL-23[broadcast", under=["nohup"])
    assert (report["counts"]["passed"], report["counts"]["failed"]) == (12, 0)
