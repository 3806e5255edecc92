"""The bundled plugins across hosts, and the recipes of docs/clusters.md."""

import json
import re
import shlex

import pytest

import demo
from commands import ROOT

PAGE = (ROOT / "docs/clusters.md").read_text()
HOURS = 4 * 3600
OPEN_MPI = "mpiexec -H node1:2,node2:2 -x C10DPLUG_DRIVER -n {n}"
ON_NODE1 = {"MASTER_ADDR": "node1"}
FEW = "VAL-1[all_reduce-int64-sum-sync] or ERR-6[killed-all_reduce]"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.json"


@pytest.fixture
def flags(request, path):
    cases = request.config.getoption("--cases")
    return ["--strict", "--json", path, *(["-k", cases] if cases else [])]


def check(path, ranks, ended):
    """Nothing has failed, and only the flags keep the run from being conformant."""
    said = "\n".join(output[-6000:] for _, output in ended)
    assert path.exists(), said
    report = json.loads(path.read_text())
    assert report["counts"]["passed"] and not report["counts"]["failed"], said
    hosts = [{"name": f"node{number}", "ranks": count} for number, count in enumerate(ranks, 1)]
    assert report["environment"]["hosts"] == hosts
    if {"-k", "--quick"} & set(shlex.split(report["invocation"])):
        assert report["incomplete_because"][0].startswith(("-k ", "--quick ")), said
    else:
        assert (report["verdict"], {status for status, _ in ended}) == ("conformant", {0}), said


def test_conformant_under_torchrun(cluster, backend, flags, path):
    check(path, [2, 2], cluster.torchrun([2, 2], "-m", "c10dplug", "conform", backend, *flags, timeout=HOURS))


def test_plug_mpi_is_conformant_under_open_mpi(open_mpi, flags, path):
    conform = "c10dplug", "conform", "plug-mpi", "--launcher", OPEN_MPI, *flags
    check(path, [2, 2], [open_mpi.hosts[0].run(*conform, variables=ON_NODE1, timeout=HOURS)])


def test_sample_under_srun(slurm, backend, flags, path):
    """Ranks alternate between the hosts."""
    conform = "c10dplug", "conform", backend, "--quick", "--launcher", "srun -m cyclic -n {n}", *flags
    allocated = "salloc", "--nodelist=node1,node2", "--ntasks-per-node=2", "--nodes=2", *conform
    check(path, [2, 2], [slurm.hosts[0].run(*allocated, variables=ON_NODE1, timeout=HOURS)])


def test_sample_on_three_unequal_hosts(cluster, backend, flags, path):
    conform = "-m", "c10dplug", "conform", backend, "--quick", *flags
    check(path, [1, 3, 2], cluster.torchrun([1, 3, 2], *conform, timeout=HOURS))


@pytest.mark.parametrize("module", ["sim_cluster", "dccl_cluster"])
def test_sample_of_a_device_on_two_hosts(module, cluster, flags, path):
    demo.build()
    conform = "-m", "c10dplug", "conform", module.replace("_", "-"), "--import", module, "--quick", *flags
    variables = {"PYTHONPATH": f"{ROOT}/examples/plugins:{demo.PYTHONPATH}"}
    check(path, [2, 2], cluster.torchrun([2, 2], *conform, variables=variables, timeout=HOURS))


def test_the_page_shows_the_plugin_that_is_judged():
    assert f"# sim_cluster.py\n{(ROOT / 'examples/plugins/sim_cluster.py').read_text()}```" in PAGE


@pytest.mark.parametrize("heading", ["torchrun", "Open MPI", "sbatch"])
def test_recipe(heading, slurm, backend, path):
    (recipe,) = re.findall(rf"^### {heading}\n.*?```sh\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE)
    script = recipe.replace("plug-hybrid", backend).replace("--json", f"-k '{FEW}' --json")
    started = [
        host.start("sh", "-c", script, cwd=path.parent, variables={"NODE": str(index)})
        for index, host in enumerate(slurm.hosts[: 2 if "$NODE" in script else 1])
    ]
    check(path, [2, 2], [each.wait() for each in started])
