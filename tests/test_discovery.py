"""Plugins are found through packaging metadata alone, and change nothing until they are named."""

import sys

import pytest
import torch
import torch.distributed as dist

from c10dplug import PluginError, backend_of
from c10dplug.bridge.version import HAS_PYTHON_BACKEND
from c10dplug.loading import catalog
from commands import c10dplug, run
from ranks import init_method, run_ranks


def install(site, distribution, entry_points, source=None):
    folder = site / f"{distribution}-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(entry_points)
    if source is not None:
        (site / f"{distribution}.py").write_text(source)


@pytest.fixture
def site(tmp_path):
    install(tmp_path, "acme", "[c10dplug]\nacme = acme\n", "from c10dplug_gloo import describe_backend\n")
    install(tmp_path, "broken", "[c10dplug]\nbroken = broken\n", "raise OSError('no driver')\n")
    install(tmp_path, "first", "[c10dplug]\ntwice = acme\n")
    install(tmp_path, "second", "[c10dplug]\ntwice = acme\n")
    return tmp_path


def all_reduce_works(group=None):
    dist.all_reduce(tensor := torch.ones(2), group=group)
    return tensor.tolist() == [dist.get_world_size(group)] * 2


def _vendor_plugins(rank, site):
    sys.path.insert(0, site)
    catalog._entry_points.cache_clear()
    with pytest.raises(PluginError, match=r"'broken' \(from broken 1.0\) failed to load.*no driver"):
        dist.init_process_group("broken", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.raises(PluginError, match=r"claimed by first 1\.0 and second 1\.0"):
        dist.init_process_group("twice", store=dist.HashStore(), rank=0, world_size=1)
    assert "acme" not in sys.modules
    dist.init_process_group("acme", init_method(), rank=rank, world_size=2)
    assert all_reduce_works()
    assert dist.get_backend() == "acme"


def test_vendor_plugins(site):
    run_ranks(_vendor_plugins, str(site), backend=None)


@pytest.mark.parametrize("first", ["torch.distributed", "c10dplug.kits"])
def test_either_import_order(first, site):
    program = f"""
import sys, {first}, torch, torch.distributed as dist
assert not {{"c10dplug_gloo", "broken", "c10dplug.runtime"}} & set(sys.modules)
dist.init_process_group("plug-gloo", store=dist.HashStore(), rank=0, world_size=1)
print(dist.get_backend())
"""
    assert "plug-gloo" in run(sys.executable, "-c", program, PYTHONPATH=str(site))


def test_list_shows_state_and_derivations(site):
    output = c10dplug("list", PYTHONPATH=str(site))
    assert "broken: plugin 'broken' (from broken 1.0)" in output
    assert "acme (acme 1.0)\n  cpu: ready" in output
    assert "native:" in output
    assert "derived:" in output


DEVICES = """
import c10dplug, c10dplug.kits

class Plugin:
    fields = {"device": "absent", "communicator": c10dplug.kits.NativeStreamCommunicator, "streams": True}

    @c10dplug.hookimpl
    def describe_backend(self):
        return c10dplug.BackendInfo(spec_version=2, blocking=False, **self.fields)

class Unimportable(Plugin):
    fields = Plugin.fields | {"rank_imports": ["no_such_device"]}
"""


def test_list_names_what_a_device_lacks_and_outlives_a_crash(tmp_path):
    install(tmp_path, "lacks", "[c10dplug]\nlacks = lacks:Plugin\nlost = lacks:Unimportable\n", DEVICES)
    install(tmp_path, "crash", "[c10dplug]\ncrash = crash\n", "import os\nos.kill(os.getpid(), 9)\n")
    output = c10dplug("list", PYTHONPATH=str(tmp_path))
    assert "absent: cannot run here: its device lacks what c10dplug needs\n    lacking:      torch.absent." in output
    assert "lacking:      importing no_such_device of rank_imports raises ModuleNotFoundError" in output
    assert "crash (crash 1.0)\n  broken: the process that loaded it: killed by SIGKILL" in output
    assert "cpu: ready" in output


def _spellings(rank):
    assert all_reduce_works()
    for backend in "PLUG-GLOO", "cpu:plug-gloo":
        assert backend_of(group := dist.new_group(backend=backend)).get_error().name == "SUCCESS"
        assert all_reduce_works(group)
    stock = dist.new_group(backend="cpu:gloo")
    assert all_reduce_works(stock)
    with pytest.raises(ValueError, match="no c10dplug plugin"):
        backend_of(stock)
    with pytest.raises(PluginError, match="does not serve the device type 'cuda'"):
        dist.new_group(backend="cuda:plug-gloo")


@pytest.mark.parametrize("default", ["gloo", "cpu:plug-gloo"])
def test_spellings(default):
    run_ranks(_spellings, backend=default)


def _stock_group_facts(rank, after_plugin):
    if after_plugin:
        dist.init_process_group("plug-gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group()
    dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    dist.all_reduce(view := torch._neg_view(torch.ones(1)))
    defaults = dict(dist.Backend.default_device_backend_map)
    return dist.get_backend(), dist.group.WORLD.name(), type(work).__module__, defaults, view.item()


def test_stock_groups_are_unchanged():
    before, after = (run_ranks(_stock_group_facts, used, size=1, backend=None) for used in (False, True))
    assert before == after


def _mixed(rank):
    if HAS_PYTHON_BACKEND:
        assert all_reduce_works(dist.new_group(backend="cpu:plug-gloo,cuda:gloo"))
        return
    with pytest.raises(PluginError, match=r"needs torch 2\.14"):
        dist.new_group(backend="cpu:plug-gloo,cuda:gloo")


def test_mixed_group_works_or_says_why():
    run_ranks(_mixed)


def test_list_names_a_module_that_cannot_be_imported():
    assert "--import absent raised ModuleNotFoundError" in c10dplug("list", "--import", "absent", status=2)
