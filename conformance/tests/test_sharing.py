"""``--share-device``, for ``conform`` and ``bench``. The stand-in refuses two ranks on one GPU, as NCCL does."""

import contextlib
import json
import os
import sys

import pytest

from c10dplug.cli.sharing import sharing_variables
from c10dplug_conformance.formats import document
from c10dplug_conformance.pool.local import LocalLauncher
from commands import c10dplug, run, torchrun
from hosts import torchrun_on
from judging import judge, outcomes
from simulated import STAND_IN, needs_stand_in

CASE, NEEDS_TWO_DEVICES = "VAL-3[broadcast]", "GRP-10[first]"
NCCL = {"NCCL_HOSTID": "c10dplug-rank-{rank}"}
LOOPBACK = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}
SHARED = {"ranks_per_device": 2, "variables": NCCL | LOOPBACK}
ADVICE = "--share-device lets ranks share one"


@pytest.fixture
def one_gpu(monkeypatch):
    """Every process that the test starts is on the stand-in."""
    output = run(*STAND_IN, "--gpus", 1, sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))")
    for name, value in json.loads(output.splitlines()[-1]).items() - os.environ.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("backend", "device", "one_host", "expected"),
    [
        ("plug-nccl", "cuda", True, NCCL | LOOPBACK),
        ("plug-nccl", "cuda", False, NCCL),
        ("nccl", "cuda", True, NCCL | LOOPBACK),
        ("cpu:gloo,cuda:plug-nccl", "cuda", False, NCCL),
        ("plug-xccl", "xpu", True, {}),
        ("xccl", "xpu", True, {}),
    ],
)
def test_variables_come_from_plugins(backend, device, one_host, expected):
    assert sharing_variables(backend, device, one_host) == expected


@needs_stand_in
def test_ranks_share_only_when_asked_and_short_of_devices(one_gpu):
    with contextlib.closing(LocalLauncher()) as launcher:

        def conform(backend, keyword=CASE, **choices):
            return judge(launcher, backend, keyword, **choices)

        alone = conform("plug-nccl")
        assert (alone.world_size, alone.sharing) == (1, None)
        assert f"2 ranks need more cuda devices than 1; {ADVICE}" in alone.shortfalls

        shared = conform("plug-nccl", f"{CASE} or {NEEDS_TWO_DEVICES}", share_device=True)
        assert (shared.world_size, outcomes(shared)) == (2, {CASE: "passed"}), shared.shortfalls
        assert (shared.to_json()["sharing"], shared.out_of_reach()) == (SHARED, [NEEDS_TWO_DEVICES])

        stock = conform("nccl", share_device=True, world_size=3)
        assert (stock.sharing.ranks_per_device, outcomes(stock)) == (3, {CASE: "passed"}), stock.shortfalls

        assert conform("plug-nccl", share_device=True, world_size=1).sharing is None
        on_cpu = conform("gloo", share_device=True)
        assert (on_cpu.world_size, on_cpu.sharing) == (4, None)


@needs_stand_in
@pytest.mark.slow
def test_under_torchrun(one_gpu, tmp_path):
    files = ["--json", tmp_path / "report.json"]
    torchrun("-m", "c10dplug", "conform", "plug-nccl", "--share-device", "-k", CASE, *files, status=1)
    report = document.load(tmp_path / "report.json")
    assert (report["sharing"], report["counts"]["passed"]) == (SHARED, 1)
    assert report["command"] == "c10dplug conform plug-nccl --world-size 2 --share-device"


@needs_stand_in
@pytest.mark.slow
def test_two_hosts_are_not_kept_on_loopback(hosts, one_gpu, tmp_path):
    """On Gloo, since the stand-in's NCCL reaches no other host."""
    conform = ["-m", "c10dplug", "conform", "gloo", "--device", "cuda", "-k", CASE, "--json", tmp_path / "report.json"]
    assert ADVICE in torchrun_on(hosts, conform, ranks_per_host=2)[0][1]
    results = torchrun_on(hosts, [*conform, "--share-device"], ranks_per_host=2)
    report = document.load(tmp_path / "report.json")
    assert (report["world_size"], report["counts"]["passed"]) == (4, 1), results
    assert report["sharing"] == SHARED | {"variables": NCCL}


@needs_stand_in
def test_bench(one_gpu, tmp_path):
    flags = ["--share-device", "--sizes", 64, "-n", 2, "--rounds", 2, "--json", tmp_path / "bench.json"]
    output = c10dplug("bench", "nccl", "plug-nccl", *flags)
    for line in "the device was simulated: ", "ranks shared a device: up to 2 on one", "plug-nccl: 0 wrong":
        assert f"# {line}" in output
    stored = json.loads((tmp_path / "bench.json").read_text())
    assert stored["sharing"] == SHARED
    assert "stand-in" in stored["simulation"]["description"]


@needs_stand_in
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["nccl", "plug-nccl"])
def test_bench_suggests_sharing(backend, one_gpu):
    assert ADVICE in c10dplug("bench", backend, status=2)
