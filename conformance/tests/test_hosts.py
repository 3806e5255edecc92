"""The suite under torchrun, across two hosts."""

import json

import pytest

from commands import torchrun
from hosts import torchrun_on

CONFORM = ["-m", "c10dplug", "conform"]


def ran(report):
    return {case["id"]: case["outcome"] for case in report["cases"] if case["outcome"] != "not-run"}


def test_one_merged_report_that_survives_a_crash(hosts, tmp_path):
    cases = "ABORT-2", "ERR-6[killed-all_reduce]", "STORE-1[file]", "VAL-1[all_reduce-int64-sum-sync]"
    fault = ["--import", "c10dplug_faults.seeded.abort_kills_the_process"]
    arguments = [*CONFORM, "plug-gloo", *fault, "-k", " or ".join(cases), "--json", tmp_path / "report.json"]
    results = torchrun_on(hosts, arguments, ranks_per_host=2)
    assert [status for status, _ in results] == [1, 1], results
    report = json.loads((tmp_path / "report.json").read_text())
    assert ran(report) == dict(zip(cases, ["failed", "passed", "passed", "passed"], strict=True))
    assert (report["world_size"], [host["ranks"] for host in report["environment"]["hosts"]]) == (4, [2, 2])
    assert next(case for case in report["cases"] if case["id"] == cases[0])["failures"][0]["kind"] == "crash"


@pytest.mark.slow
def test_two_hosts_are_conformant(hosts):
    results = torchrun_on(hosts, [*CONFORM, "plug-gloo"], ranks_per_host=2)
    assert [status for status, _ in results] == [0, 0], results
    assert "plug-gloo at world size 4 on node1 (2 ranks), node2 (2 ranks): conformant" in results[0][1]


def test_world_size_must_match_the_launcher():
    assert "--world-size is 3, but torchrun started 2" in torchrun(*CONFORM, "gloo", "--world-size", 3, status=1)
