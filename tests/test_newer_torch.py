"""On a torch that is newer than any tested, plugins run, and the user is told once."""

import sys

import pytest
import torch

from c10dplug.bridge import probing
from commands import c10dplug, run

# With another version number, the bridge would look for what this torch lacks.
PRETEND = """
import torch, c10dplug.bridge.probing as probing
probing.NEWEST_TESTED = probing.release()[0], probing.release()[1] - 1
"""
NAMES_PLUGINS = """
import c10dplug, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print("stock", flush=True)
for create in {creators}:
    create().allreduce([torch.ones(1)]).wait()
"""
CREATORS = (
    'lambda: dist.new_group(backend="plug-gloo")',
    'lambda: c10dplug.create_group("plug-gloo", dist.HashStore(), 0, 1)',
)


@pytest.mark.parametrize(("order", "warnings"), [(1, "always"), (-1, "error")])
def test_naming_a_plugin_says_so_once(order, warnings):
    program = PRETEND + NAMES_PLUGINS.format(creators=", ".join(CREATORS[::order]))
    before, after = run(sys.executable, "-c", program, PYTHONWARNINGS=f"{warnings}::RuntimeWarning").split("stock\n")
    assert "is newer than" not in before
    assert after.count(f"RuntimeWarning: torch {torch.__version__} is newer than") == 1


def test_the_commands_say_so_once(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PRETEND)
    assert c10dplug("list", PYTHONPATH=str(tmp_path)).count("is newer than") == 1
    output = c10dplug("conform", "plug-gloo", "--world-size", 2, "-k", "OBJ-1", status=3, PYTHONPATH=str(tmp_path))
    assert output.count("is newer than") == 1


@pytest.mark.parametrize(("later", "rest", "is_newer"), [(0, ".9+cpu", False), (1, ".0a0+git1234567", True)])
def test_a_patch_release_is_not_newer_and_a_nightly_is(later, rest, is_newer, monkeypatch):
    major, minor = probing.NEWEST_TESTED
    monkeypatch.setattr(torch, "__version__", f"{major}.{minor + later}{rest}")
    assert (probing.untested() is not None) == is_newer
