"""``--share-device``, for ``conform`` and ``bench``."""

import contextlib
import importlib.util
import json
import os

import pytest

from c10dplug.bridge.version import RELEASE
from c10dplug.cli.sharing import sharing_variables
from c10dplug_conformance.formats import document
from c10dplug_conformance.pool.local import LocalLauncher
from commands import ROOT, c10dplug, torchrun
from hosts import torchrun_on
from judging import judge, outcomes

CASE = "VAL-3[broadcast]"
PICKY = ["picky", "--import", "one_device"]
SHARED = {"ranks_per_device": 2, "variables": {"PICKY_HOST": "host-{rank}"}}
NCCL = {"NCCL_HOSTID": "c10dplug-rank-{rank}"}
LOOPBACK = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}
NEEDS_TWO_DEVICES = f"""
from c10dplug_conformance.catalog import all_cases

def check(rank, **params):
    if rank.is_last:
        rank.notes["not_run"] = "needs two devices"

vars(all_cases()[{CASE!r}].clause)["check"] = check
"""


@pytest.fixture
def one_device(monkeypatch):
    if RELEASE < (2, 11) or not importlib.util.find_spec("c10dplug_sim"):
        pytest.skip("the stream model needs c10dplug-sim and torch 2.11")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support"), prepend=os.pathsep)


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


def test_ranks_share_only_when_asked_and_short_of_devices(one_device, tmp_path, monkeypatch):
    (tmp_path / "two_devices.py").write_text(NEEDS_TWO_DEVICES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with contextlib.closing(LocalLauncher()) as launcher:

        def run(backend="picky", imports=("one_device",), **choices):
            sharer = "c10dplug.cli.sharing:sharing_variables"
            return judge(launcher, backend, CASE, imports=imports, sharer=sharer, **choices)

        alone = run()
        assert (alone.world_size, alone.sharing) == (1, None)
        assert "2 ranks need more sim devices than 1; --share-device lets ranks share one" in alone.shortfalls
        for asked, size in (None, 2), (3, 3):
            shared = run(share_device=True, world_size=asked)
            assert (shared.world_size, outcomes(shared)) == (size, {CASE: "passed"}), shared.shortfalls
            assert shared.to_json()["sharing"] == SHARED | {"ranks_per_device": size}
        assert run(share_device=True, world_size=1).sharing is None
        declined = run(imports=("one_device", "two_devices"), share_device=True)
        assert (outcomes(declined), declined.out_of_reach()) == ({}, [CASE])
        assert f"out of reach of this hardware: {CASE}: needs two devices" in document.caveats(declined.to_json())
        on_cpu = run("gloo", share_device=True)
        assert (on_cpu.world_size, on_cpu.sharing) == (4, None)


def test_under_torchrun(one_device, tmp_path):
    files = ["--json", tmp_path / "report.json"]
    torchrun("-m", "c10dplug", "conform", *PICKY, "--share-device", "-k", CASE, *files, status=1)
    report = document.load(tmp_path / "report.json")
    assert (report["sharing"], report["counts"]["passed"]) == (SHARED, 1)
    assert report["command"] == "c10dplug conform picky --world-size 2 --import one_device --share-device"


@pytest.mark.slow
def test_each_host_is_asked_for_its_devices(one_device, hosts, tmp_path):
    conform = ["-m", "c10dplug", "conform", *PICKY, "-k", CASE, "--json", tmp_path / "report.json"]
    assert "--share-device lets ranks share one" in torchrun_on(hosts, conform, ranks_per_host=2)[0][1]
    results = torchrun_on(hosts, [*conform, "--share-device"], ranks_per_host=2)
    report = document.load(tmp_path / "report.json")
    assert (report["world_size"], report["sharing"], report["counts"]["passed"]) == (4, SHARED, 1), results


def test_bench(one_device, tmp_path):
    (simulation := tmp_path / "simulation.toml").write_text('description = "a model"')
    bench = ["bench", *PICKY, "--sizes", 64, "-n", 2, "--rounds", 2, "--json", tmp_path / "bench.json"]
    assert "--share-device lets ranks share one" in c10dplug(*bench, status=2)
    output = c10dplug(*bench, "--share-device", C10DPLUG_SIMULATION=str(simulation))
    assert "# the device was simulated: a model\n# ranks shared a device: up to 2 on one\n# picky: 0 wrong" in output
    stored = json.loads((tmp_path / "bench.json").read_text())
    assert (stored["sharing"], stored["simulation"]) == (SHARED, {"description": "a model"})
