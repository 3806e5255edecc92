"""A sample of the suite on two hosts. `tox -e cluster` has the whole of it."""

import json

from hosts import torchrun_on

CLAUSES = "VAL-1", "VAL-5", "ERR-2", "ABORT-1", "GRP-1", "DDP-1", "FSDP-1", "P2P-1"


def test_sample_on_two_hosts_of_two_ranks(hosts, tmp_path):
    cases = " or ".join(CLAUSES)
    conform = "-m", "c10dplug", "conform", "plug-hybrid", "--quick", "-k", cases, "--json", tmp_path / "report.json"
    results = torchrun_on(hosts, conform, ranks_per_host=2)
    report = json.loads((tmp_path / "report.json").read_text())
    assert not report["counts"]["failed"], results[0][1]
    assert {case["id"].partition("[")[0] for case in report["cases"] if case["outcome"] == "passed"} >= set(CLAUSES)
