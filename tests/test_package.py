"""The package as a user gets it. The slow tests need a package index, for the tools that build and check it."""

import importlib.metadata
import json
import re
import shutil
import sys
import venv
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from commands import MEETING, ROOT, run

VERSION = WheelBuilder(str(ROOT)).metadata.version
WHERE = """
import c10dplug, importlib.util, sys
assert c10dplug.__file__.startswith(sys.prefix), c10dplug.__file__
assert not importlib.util.find_spec("c10dplug_faults")
"""
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the bundled plugins need Linux")


def test_the_wheel_has_the_product_and_none_of_our_own_tools():
    builder = WheelBuilder(str(ROOT))
    files = {file.distribution_path for file in builder.recurse_included_files()}
    plugins = set(builder.metadata.core.entry_points["c10dplug"].values())
    assert {file.partition("/")[0] for file in files} == {"c10dplug", "c10dplug_conformance", *plugins}
    assert "c10dplug_conformance/covering.py" not in files
    assert "c10dplug_shm/csrc/libplugshm.so" not in files  # The build hook makes the wheel's own.


def test_the_changelog_has_this_version():
    assert VERSION in re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    venv.create(folder := tmp_path_factory.mktemp("tools"), symlinks=True, with_pip=True)
    wanted = "pip>=22.3", "auditwheel>=6.4", "build", "patchelf", "twine"
    run(python := folder / "bin/python", "-m", "pip", "install", "-q", "--no-compile", *wanted)
    return python


@pytest.fixture(scope="module")
def built(tools, tmp_path_factory):
    run(tools, "-m", "releases.package", "--outdir", folder := tmp_path_factory.mktemp("dist"), cwd=ROOT)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist}


@pytest.mark.slow
@needs_linux
def test_both_files_can_be_published(tools, built):
    assert run(tools, "-m", "twine", "check", "--strict", *built.values()).count("PASSED") == 2
    # PyPI refuses a tag such as linux_x86_64, and twine does not look.
    assert re.match(rf"c10dplug-{VERSION}-py3-none-(many|musl)linux", built["wheel"].name)


@pytest.mark.slow
def test_no_wheel_without_the_core_is_left_to_publish(tools, tmp_path):
    output = run(tools, "-m", "releases.package", "--outdir", tmp_path, cwd=ROOT, status=1, CC="false")
    assert "the wheel lacks the core of plug-shm" in output
    assert not list(tmp_path.iterdir())


def with_our_dependencies(folder):
    """Make an environment that sees what this one has installed, except c10dplug. torch is gigabytes large."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (borrowed := folder / "borrowed").mkdir()
    for entry in Path(importlib.metadata.distribution("torch").locate_file("")).iterdir():
        if not entry.name.startswith("c10dplug"):
            (borrowed / entry.name).symlink_to(entry)
    (packages / "borrowed.pth").write_text(f"{borrowed}\n")
    return folder / "bin"


@pytest.mark.slow
@needs_linux
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_installed_it_judges_a_backend_and_trains(source, tools, built, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is no clone")
    programs = with_our_dependencies(tmp_path / "environment")
    outside = {"cwd": tmp_path, "PYTHONPATH": ""}
    requirement = built.get(source, f"git+{ROOT.as_uri()}")
    run(tools, "-m", "pip", "--python", programs / "python", "install", "-q", "--no-deps", requirement, **outside)
    run(programs / "python", "-c", WHERE, **outside)

    flags = ["--world-size", 2, "-k", "VAL-3 or OBJ-1", "--json", "report.json", "--html", "report.html"]
    run(programs / "c10dplug", "conform", "plug-shm", *flags, status=3, **outside)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["environment"]["suite"], report["counts"]["failed"]) == (VERSION, 0)
    assert report["counts"]["passed"] > 5

    torchrun = programs / "python", "-m", "torch.distributed.run", *MEETING, "--nproc-per-node=2"
    output = run(*torchrun, shutil.copy(ROOT / "examples/train.py", tmp_path), **outside)
    assert output.count("on plug-gloo with 2 ranks matches a single process") == 2
