"""A machine with an accelerator often has little else, and no way to install more."""

import os
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from c10dplug_conformance.formats import document
from commands import c10dplug, run

NEEDED = "torch", "pluggy", "pytest", "rich", "jinja2", "numpy"
WITNESS = "import importlib.util\nassert not importlib.util.find_spec('jsonschema')\n"


def with_their_requirements(names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            for distribution in metadata.distributions(name=name):
                requirements = map(Requirement, distribution.requires or [])
                waiting += [each.name for each in requirements if not each.marker or each.marker.evaluate()]
    return found


@pytest.fixture(scope="module")
def few_packages(tmp_path_factory):
    """Variables under which no process can import another package, and `--import witness` fails if it could."""
    allowed = with_their_requirements(NEEDED) | {"c10dplug"}
    owners = metadata.packages_distributions()
    blocked = [module for module, names in owners.items() if allowed.isdisjoint(map(canonicalize_name, names))]
    blocked = sorted(set(blocked) - sys.stdlib_module_names)
    folder = tmp_path_factory.mktemp("few_packages")
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({blocked}))\n")
    (folder / "witness.py").write_text(WITNESS)
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
    run(sys.executable, "-c", "import matplotlib", status=1, **variables)
    return variables


@pytest.mark.parametrize("cases", [["-k", "VAL-3 or OBJ-1"], pytest.param(["--quick"], marks=pytest.mark.slow)])
def test_conform(cases, few_packages, tmp_path):
    files = [word for name in ("json", "junit", "html") for word in (f"--{name}", tmp_path / f"report.{name}")]
    flags = ["--world-size", 2, "--import", "witness", "--share-device", "--part", "1/1"]
    c10dplug("conform", "plug-gloo", *flags, *cases, *files, status=3, **few_packages)
    report = document.load(tmp_path / "report.json")
    assert (report["part"]["stopped"], report["counts"]["failed"]) == (None, 0)
    assert report["counts"]["passed"] > 5


def test_bench(few_packages, tmp_path):
    flags = ["--import", "witness", "--sizes", 64, "-n", 2, "--rounds", 2, "--json", tmp_path / "bench.json"]
    assert "plug-gloo: 0 wrong elements" in c10dplug("bench", "gloo", "plug-gloo", *flags, **few_packages)
