"""What `conform` and `bench` say and write when their ranks are on other hosts."""

import json
import re
import time

import pytest

from c10dplug_conformance.formats import document

CASE = "VAL-1[all_reduce-int64-sum-sync]"
ON_NODE1 = {"MASTER_ADDR": "node1"}
OTHER_TORCH = """
import socket, torch
if socket.gethostname() == "node3":
    torch.__version__ = torch.torch_version.TorchVersion(f"{torch.__version__}.other")
"""


def mpiexec(hosts, *more):
    return " ".join(["mpiexec -n {n} -x C10DPLUG_DRIVER -H", hosts, *more])


@pytest.mark.parametrize("command", ["conform", "bench"])
def test_a_rank_that_cannot_reach_the_command_is_reported_at_once(command, slurm):
    began = time.monotonic()
    status, output = slurm.hosts[0].run("c10dplug", command, "plug-gloo", "--launcher", "srun -N2 -n {n}")
    assert status and time.monotonic() - began < 60
    assert re.search("a rank cannot start on node2: .* set MASTER_ADDR", output)


def test_a_host_that_lacks_the_python_is_reported_at_once(slurm):
    launcher = """srun -N2 -n {n} sh -c '[ $(hostname) = node1 ] || set /no/python; exec "$@"' sh"""
    conform = "c10dplug", "conform", "plug-gloo", "--launcher", launcher
    output = slurm.hosts[0].run(*conform, variables=ON_NODE1, timeout=60).output
    assert "could not start all its ranks" in output and "/no/python" in output


def test_plain_srun_is_told_of_pmix(slurm):
    conform = "c10dplug", "conform", "plug-mpi", "--launcher", "srun -N2 -n {n}"
    output = slurm.hosts[0].run(*conform, variables=ON_NODE1).output
    assert re.search("plug-mpi cannot run on node.: no MPI launcher .* use srun --mpi=pmix", output)


def test_rerun_under_torchrun_fails_again(cluster):
    """plug-shm passes on one host."""
    first = cluster.torchrun([1, 2], "-m", "c10dplug", "conform", "plug-shm", "-k", CASE)[0].output
    verdict = "plug-shm at world size 3 on node1 (1 rank), node2 (2 ranks): nonconformant"
    assert "hosts: node1 (1 rank), node2 (2 ranks)" in first and verdict in first
    lines = re.findall(r"rerun: (.*# on (\w+))", first)
    assert [name for _, name in lines] == ["node1", "node2"]
    again = [host.start("sh", "-c", line) for host, (line, _) in zip(cluster.hosts, lines, strict=False)]
    assert verdict in again[0].wait().output


def test_rerun_under_a_launcher_fails_again(open_mpi):
    conform = "c10dplug", "conform", "plug-shm", "--world-size=2", "--launcher", mpiexec("node1,node2"), "-k", CASE
    (line,) = re.findall("rerun: (.*)", open_mpi.hosts[0].run(*conform, variables=ON_NODE1).output)
    status, output = open_mpi.hosts[0].run("sh", "-c", line)
    assert status == 1 and "plug-shm needs all ranks on one host" in output


def test_report_says_where_hosts_differ_and_holds_no_secret(open_mpi, tmp_path):
    (tmp_path / "other.py").write_text(OTHER_TORCH)
    launcher = mpiexec("node2,node3", "-x UCX_TOKEN=s3cret sh -c 'UCX_HOST=$(hostname) exec \"$@\"' sh")
    flags = "--world-size=2", "--import=other", "-k", CASE, "--json=a.json", "--html=a.html", "--junit=a.xml"
    conform = "c10dplug", "conform", "plug-mpi", "--launcher", launcher, *flags
    output = open_mpi.hosts[0].run(*conform, cwd=tmp_path, variables=ON_NODE1).output
    assert "1 passed" in output, output
    report = document.load(tmp_path / "a.json")
    environment = report["environment"]
    assert environment["differences"] == {
        "torch": {environment["torch"]: ["node2"], f"{environment['torch']}.other": ["node3"]},
        "UCX_HOST": {"node2": ["node2"], "node3": ["node3"]},
    }
    assert (environment["variables"]["UCX_HOST"], environment["variables"]["UCX_TOKEN"]) == ("node2", "(hidden)")
    for text in output, *((tmp_path / name).read_text() for name in ("a.html", "a.xml")):
        assert f"hosts differ in torch: {environment['torch']} on node2; {environment['torch']}.other on node3" in text
        assert "node2 (1 rank), node3 (1 rank)" in text
    for text in output, *(file.read_text() for file in tmp_path.glob("a.*")):
        assert "s3cret" not in text and "OMPI_MCA_orte_" not in text


def test_bench_writes_where_it_was_started(open_mpi):
    login = open_mpi.hosts[0]
    flags = "--sizes=64", "-n2", "--rounds=1", "--json=/tmp/own/bench.json", "--plot=/tmp/own/bench.svg"
    bench = "c10dplug", "bench", "gloo", "plug-mpi", "--launcher", mpiexec("node2,node3"), *flags
    status, output = login.run(*bench, variables=ON_NODE1)
    assert status == 0 and "# ranks: 1 on node2, 1 on node3" in output, output
    assert "<svg" in login.path("/tmp/own/bench.svg").read_text()
    environment = json.loads(login.path("/tmp/own/bench.json").read_text())["environment"]
    assert [(host["name"], host["ranks"]) for host in environment["hosts"]] == [("node2", 1), ("node3", 1)]
    assert environment["libraries"]["plug-mpi"].startswith("Open MPI")
    assert not open_mpi.hosts[1].path("/tmp/own").exists()
