"""`c10dplug conform`, as users run it."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from c10dplug.cli import main
from c10dplug_conformance.formats import document
from commands import C10DPLUG, c10dplug, environment
from recording import eventually


def test_failure_says_what_broke_and_how_to_rerun(tmp_path):
    files = [word for name in ("json", "junit", "html") for word in (f"--{name}", tmp_path / f"report.{name}")]
    cases = "LAY-1[all_reduce-output-stepped-all_ranks] or REG-3[reduce_scatter] or VAL-3[broadcast]"
    output = c10dplug("conform", "gloo", "--world-size", 2, "-k", cases, *files, status=1, PYTEST_ADDOPTS="-x -k none")
    assert "MUST clauses broken: LAY-1, REG-3" in output
    assert "new registry entries after work.wait(): expected 0; observed 1" in output
    assert document.load(tmp_path / "report.json")["counts"]["passed"] == 1
    assert ElementTree.parse(tmp_path / "report.junit").getroot().get("failures") == "2"
    assert "REG-3[reduce_scatter]" in (tmp_path / "report.html").read_text()
    rerun = next(line for line in output.splitlines() if "rerun:" in line and "REG-3" in line)
    assert "1 failed" in c10dplug(*shlex.split(rerun)[2:], status=1)


def test_unknown_backend_lists_the_known_ones():
    assert "known backends: " in (output := c10dplug("conform", "glue", status=2))
    assert "plug-gloo" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the backend"),
        (["--explain", "REG-99"], "did you mean"),
        (["gloo", "--only-new-failures"], "needs a --profile"),
        (["gloo", "--profile", "absent.toml"], "cannot read the profile absent.toml"),
        (["plug-gloo", "--profile", "gloo"], "'backend' is 'gloo'"),
        (["gloo", "--part", "1/2", "--draft-profile", "a.toml"], "takes no --part"),
        (["gloo", "--json", "."], "it is a directory"),
        (["gloo", "--json", "a", "--html", "a"], "would overwrite"),
    ],
)
def test_usage_errors(arguments, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(["conform", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("part", ["0/2", "3/2", "2", "1/", "a/b", "1/1001"])
def test_part_that_cannot_be(part, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["conform", "gloo", "--part", part])
    assert "is not I/N" in capsys.readouterr().err


def test_explain(capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(["conform", "--explain", "reg-3[gather]"]) == 0
    output = capsys.readouterr().out
    assert output.startswith("REG-3 MUST: ")
    assert "Why: " in output
    assert "Fix: " in output


def processes_marked(mark):
    def is_marked(folder):
        try:
            return mark.encode() in (folder / "environ").read_bytes()
        except OSError:
            return False

    return [folder.name for folder in Path("/proc").glob("[0-9]*") if is_marked(folder)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_leaves_no_rank(number, tmp_path):
    command = [*C10DPLUG, "conform", "plug-gloo", "--world-size", "2", "--json", tmp_path / "report.json"]
    variables = environment(MARK=str(tmp_path), PYTHONUNBUFFERED="1")
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as driver:
        try:
            next(line for line in driver.stdout if line.startswith("claims:"))
            eventually(lambda: len(processes_marked(f"MARK={tmp_path}")) >= 4, 60)
            os.kill(driver.pid, number)
            driver.communicate(timeout=60)
        finally:
            driver.kill()
    eventually(lambda: not processes_marked(f"MARK={tmp_path}"))
    if number == signal.SIGINT:
        report = json.loads((tmp_path / "report.json").read_text())
        assert (driver.returncode, report["verdict"]) == (3, "incomplete")
        assert report["incomplete_because"] == ["the run was interrupted"]


def test_an_import_can_change_the_bridge(tmp_path):
    (tmp_path / "broken.py").write_text(
        "from c10dplug.bridge.common.calls import Calls\n"
        "from c10dplug_faults.model import around\n"
        "around(Calls, 'allreduce')(lambda *_, **__: 1 / 0)\n"
    )
    case = "-k", "VAL-1[all_reduce-float32-sum"
    output = c10dplug("conform", "plug-gloo", "--world-size=2", "--import=broken", *case, "-x", status=1, cwd=tmp_path)
    assert "ZeroDivisionError" in output
