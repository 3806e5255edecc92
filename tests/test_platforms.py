"""Away from Linux, a plugin that cannot keep its promises says so, and the commands work."""

import json
import os
import re
import shutil
import sys

import pytest

from commands import ROOT, c10dplug, run

REFUSED = """
import c10dplug, os, torch.distributed as dist
{change}
for create in (
    lambda: dist.init_process_group("plug-gloo", store=dist.HashStore(), rank=0, world_size=1),
    lambda: c10dplug.create_group("plug-gloo", dist.HashStore(), 0, 1),
):
    try:
        create()
    except c10dplug.PluginError as error:
        print(error)
"""


@pytest.fixture
def elsewhere(tmp_path):
    shutil.copy(ROOT / "tests/support/not_linux.py", tmp_path / "sitecustomize.py")
    folders = tmp_path, ROOT / "examples/plugins", tmp_path / "acme/src"
    return {"cwd": tmp_path, "PYTHONPATH": os.pathsep.join(map(str, folders))}


def test_list_says_which_plugins_cannot_run(elsewhere):
    shown = {section.split()[0]: section for section in c10dplug("list", **elsewhere).split("\n\n")}
    for name in "plug-gloo", "plug-shm", "plug-hybrid", "plug-xccl":
        assert re.search("cpu: cannot run here: .*it needs Linux", shown[name]), shown[name]
    assert not [section for section in shown.values() if "broken" in section]


def test_list_shows_a_plugin_that_an_import_registers(elsewhere):
    assert re.match(r"send-recv .*\n  cpu: ready", c10dplug("list", "--import", "send_recv", **elsewhere))


def test_naming_plug_gloo_is_refused(elsewhere):
    output = run(sys.executable, "-c", REFUSED.format(change=""), **elsewhere)
    assert output.count("cannot run here: it needs Linux") == 2


def test_a_new_plugin_is_judged(elsewhere, tmp_path):
    c10dplug("new", "acme", **elsewhere)
    (tmp_path / "named.py").write_text(
        "import c10dplug, c10dplug_acme\nc10dplug.register_plugin('acme', c10dplug_acme)"
    )
    # The first three look at the process.
    cases = {"PROC-7", "END-3", "LIFE-5[all_reduce]", "OBJ-1"}
    flags = ["--import", "named", "--world-size", 2, "--json", "report.json", "-k", " or ".join(cases)]
    c10dplug("conform", "acme", *flags, status=3, **elsewhere)
    report = json.loads((tmp_path / "report.json").read_text())
    passed = {key for case in report["cases"] if case["outcome"] == "passed" for key in (case["id"], case["clause"])}
    assert cases <= passed
    assert not report["counts"]["failed"]


def test_windows_is_refused_in_words():
    output = run(
        sys.executable, "-c", REFUSED.format(change="c10dplug.PluginError, c10dplug.create_group; os.name = 'nt'")
    )
    assert output.count("cannot run here: c10dplug needs a POSIX system") == 2
