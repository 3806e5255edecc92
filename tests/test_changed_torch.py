"""A torch that has renamed what c10dplug relies on still imports, runs its own backends, and refuses plugins."""

import sys
from pathlib import Path

import pytest
import torch

from commands import run

# torch's modules are rewritten as they load, so it is consistent in itself and the name is absent when it autoloads.
REWRITE = """
import importlib.machinery, re, warnings

def get_code(self, name, stock=importlib.machinery.SourceFileLoader.get_code):
    if name.startswith(("torch.distributed", "torch.version")):
        source = self.get_source(name)
        if (changed := re.sub({old!r}, {new!r}, source)) != source:
            rewritten.append(name)
            return compile(changed, self.path, "exec")
    return stock(self, name)

rewritten = []
importlib.machinery.SourceFileLoader.get_code = get_code
warnings.filterwarnings("ignore", "Failed to initialize NumPy")
import torch, torch.distributed as dist
assert rewritten
print("imported", flush=True)
"""
HELPERS = """
from c10dplug import *

def init(backend):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

def refused(create, missing):
    try:
        create()
    except PluginError as error:
        assert f"torch {torch.__version__}" in str(error) and missing in str(error), error
    else:
        raise AssertionError(f"no error without {missing}")
"""
REFUSES = """
import c10dplug_gloo
register_plugin("mine", c10dplug_gloo)
names = "plug-gloo", "cpu:plug-gloo", "PLUG-GLOO", "mine"
for name in names:
    refused(lambda: init(name), {missing!r})
for stock in "gloo", "cpu:gloo", *([] if torch.accelerator.current_accelerator() else [None]):
    init(stock)
    for name in names:
        refused(lambda: dist.new_group(backend=name), {missing!r})
        refused(lambda: dist.new_group(None, None, name), {missing!r})
    dist.all_reduce(torch.ones(1), group=dist.new_group())
    dist.destroy_process_group()
"""
# With no patch in place, the error for a plugin's name is torch's own.
UNKNOWN = """
refused(lambda: create_group("plug-gloo", dist.HashStore(), 0, 1), {missing!r})
for stock in "gloo", "cpu:gloo", *([] if torch.accelerator.current_accelerator() else [None]):
    init(stock)
    dist.all_reduce(torch.ones(1), group=dist.new_group())
    dist.destroy_process_group()
try:
    init("plug-gloo")
except (AssertionError, ValueError, UserWarning) as error:
    assert "plug-gloo" in str(error).lower(), error
else:
    raise SystemExit("no error")
"""
WORKS = """
init("plug-gloo")
backend_of(dist.new_group(backend="cpu:plug-gloo"))
dist.all_reduce(torch.ones(1))
"""
HELPER = r"(?s)(def _new_process_group_helper\(.*?)\bbackend\b(.*?\n\)[^\n]*:\n)"


def python(old, new, program, **variables):
    """Return what was printed during `import torch`, and after it."""
    source = REWRITE.format(old=old, new=new) + HELPERS + program
    output = run(sys.executable, "-c", source, **variables)
    # torch's own warnings give its path, which may lie in a folder with this project's name.
    return output.replace(str(Path(torch.__file__).parent), "torch").split("imported\n")


@pytest.mark.parametrize(
    ("old", "new", "missing", "warnings"),
    [
        ("_new_process_group_helper", "_renamed", "_new_process_group_helper", ""),
        ("_new_process_group_helper", "_renamed", "_new_process_group_helper", "error"),
        (HELPER, r"\1renamed\2    backend = renamed\n", "parameter 'backend'", ""),
        (r"\bbackend_list\b", "renamed", "Backend.backend_list", ""),
        ("default_device_backend_map", "renamed", "Backend.default_device_backend_map", ""),
        (r"(?m)^__version__ = .*", "__version__ = 'nightly'", "version number", ""),
    ],
    ids=["helper", "fatal-warnings", "signature", "backend_list", "defaults", "version"],
)
def test_what_autoloading_reads(old, new, missing, warnings):
    during, after = python(old, new, UNKNOWN.format(missing=missing), PYTHONWARNINGS=warnings)
    assert "RuntimeWarning: c10dplug" in during
    assert missing in during
    assert "c10dplug" not in after


@pytest.mark.parametrize(
    ("old", "new", "missing"),
    [
        (r"\b_coalescing_manager\b", "_renamed", "_coalescing_manager"),
        (r"\Z(?<=\n)", "\nif __name__ == 'torch.distributed': del torch._C._distributed_c10d.WorkResult", "WorkResult"),
    ],
    ids=["target", "import"],
)
def test_what_the_first_group_reads(old, new, missing):
    python(old, new, REFUSES.format(missing=missing))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r"\Z(?<=\n)", "\nif __name__ == 'torch.distributed': del torch._C._get_accelerator"),
        (
            r"(?s)(def _new_process_group_helper\()(.*?)\n(def destroy_process_group)",
            r"\1*args, **kwargs): return _wrapped(*args, **kwargs)\ndef _wrapped(\2\n\3",
        ),
    ],
    ids=["accelerator", "wrapped-by-another-library"],
)
def test_changes_that_do_no_harm(old, new):
    assert "c10dplug" not in python(old, new, WORKS)[0]


LACKS_A_PACKAGE = """
import sys, pytest, torch.distributed as dist
from c10dplug import PluginError
sys.modules["numpy"] = None
with pytest.raises(PluginError, match="cannot run here: the module numpy is missing"):
    dist.init_process_group("plug-gloo", store=dist.HashStore(), rank=0, world_size=1)
"""


def test_a_missing_package_is_not_blamed_on_torch():
    run(sys.executable, "-c", LACKS_A_PACKAGE)


EACH_NAME = """
import os, sys, traceback, torch, torch.distributed as dist
from c10dplug.bridge import applying, patching, probing, table

def without(path):
    owner, _, name = path.rpartition(".")
    owner = probing.find(owner)
    owner = owner if name in vars(owner) else type(owner)
    stock = vars(owner)[name]
    delattr(owner, name)
    refused(lambda: init("plug-gloo"), name)
    setattr(owner, name, stock)
    assert [probing.find(target) for target in targets] == unpatched

rows = applying.due(table.PATCHES, patching.When.FIRST_GROUP, "cpu")
targets = [path for row in rows for path in row.target.paths if probing.exists(path)]
unpatched = [probing.find(target) for target in targets]
needs = {*targets, *table.NEEDS, *(path for row in rows for path in row.needs)}
# Operators come back when they are asked for. torch cannot make a group without the others.
needs = {path for path in needs if not path.startswith("torch.ops.") and not path.endswith(".register_backend")}
assert len(needs) > 20
for path in sorted(needs):
    if (child := os.fork()) == 0:
        try:
            without(path)
        except BaseException:
            print(path, traceback.format_exc(), flush=True)
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def test_each_later_name_is_missed_before_anything_is_patched():
    run(sys.executable, "-c", HELPERS + EACH_NAME)


def test_autoloading_imports_little():
    program = "import sys, torch; print(*sorted(name for name in sys.modules if name.startswith('c10dplug')))"
    modules = run(sys.executable, "-c", program).splitlines()[-1].replace("c10dplug.", "").split()
    bridge = ["bridge", "bridge.applying", "bridge.autoload", "bridge.patches", "bridge.patching", "bridge.probing"]
    assert modules == ["c10dplug", *bridge, "discovery"]
