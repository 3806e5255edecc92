"""The docs are current, and their examples run."""

import importlib.util
import os
import re
import shlex
import site
import sys
import venv

import make_hooks
import make_patches
import pytest

import demo
from c10dplug.bridge.version import RELEASE
from c10dplug_conformance import specification
from c10dplug_conformance.torch_limits import TORCH_LIMITS
from commands import MEETING, ROOT, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_generated_pages_are_current():
    assert page("hooks.md") == make_hooks.render(make_hooks.SOURCE.read_text())
    assert page("specification.md") == specification.to_markdown()
    assert page("torch.md") == make_patches.render(page("torch.md"))


def test_every_limit_is_listed():
    for limit in TORCH_LIMITS:
        assert limit.evidence in page("torch.md")


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.fixture
def shell(tmp_path):
    """Runs commands in an empty folder, with a new environment that sees this one's packages."""
    venv.create(home := tmp_path / "environment", symlinks=True)
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "parent.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    modules = {name: name for name in ("pip", "pytest", "c10dplug")}
    modules["torchrun"] = " ".join(["torch.distributed.run", *MEETING])
    for name, module in modules.items():
        (home / "bin" / name).write_text(f'#!/bin/sh\nexec {home}/bin/python -m {module} "$@"\n')
        (home / "bin" / name).chmod(0o755)
    path = f"{home}/bin:{os.environ['PATH']}"
    return lambda command, status=0: run("sh", "-c", command, status=status, cwd=tmp_path, PATH=path)


def save_files(text, folder):
    """A block that starts with a file's name as a comment is that file."""
    for name, code in re.findall(r"```(?:python|toml)\n# (\S+\.\w+)\n(.*?)```", text, re.DOTALL):
        (folder / name).write_text(code)


@pytest.mark.skipif(sys.platform != "linux", reason="the guide is for Linux")
@pytest.mark.parametrize("in_full", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_guide(in_full, shell, tmp_path):
    save_files(page("guide.md"), tmp_path)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page("guide.md"), re.DOTALL):
        if "# Two more methods" in block:
            with (tmp_path / "acme/src/c10dplug_acme/__init__.py").open("a") as plugin:
                plugin.write(f"\n{block}")
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block * (language == "console"), re.MULTILINE):
            if command == "c10dplug conform acme" and not in_full:
                continue
            status = 1 if command.endswith('"LAY-1[all_reduce-"') else 3 if re.search(" conform .* -k ", command) else 0
            output = shell(command, status)
            assert all(line in output for line in shown.splitlines()), output
            assert status != 3 or re.search(r"^\d+ (passed|known-deviation)", output, re.MULTILINE), output


def test_from_a_report_to_a_plugin(shell):
    (block,) = re.findall(r"```console\n(.*?)```", page("wrapping.md"), re.DOTALL)
    for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
        output = shell(command, 1 if "nonconformant" in shown else 3 * (" conform " in command))
        assert shown in output
    assert re.search(r"^\d+ passed, \d+ not-run", output, re.MULTILINE), output


@pytest.mark.parametrize("name", ["runtime.md", "sim.md"])
def test_programs(name, shell, tmp_path):
    if name == "sim.md" and (RELEASE < (2, 11) or not importlib.util.find_spec("c10dplug_sim")):
        pytest.skip("it needs c10dplug-sim and torch 2.11")
    save_files(page(name), tmp_path)
    (program,) = tmp_path.glob("*.py")
    shell(f"torchrun --nproc-per-node 2 {program.name}")


OWN_HOOKS = """
import c10dplug, own_hooks, torch, torch.distributed as dist
c10dplug.register_plugin("own", own_hooks)
dist.init_process_group("own", store=dist.HashStore(), rank=0, world_size=1)
dist.broadcast(tensor := torch.ones(1, device="demo"), 0)
assert (tensor.item(), c10dplug.backend_of().status()) == (1, 0)
"""


@pytest.mark.slow
@demo.needs_demo
def test_library_kit(shell, tmp_path):
    demo.build()
    variables = f"export PYTHONPATH={shlex.quote(str(demo.FOLDER))};"
    library = shell(f"{variables} python -c 'import torch_demo; print(torch_demo.LIBDCCL)'").splitlines()[-1]
    for block in re.findall(r"```console\n(.*?)```", page("library-kit.md"), re.DOTALL):
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
            output = shell(f"{variables} LIBRARY={shlex.quote(library)}; {command}", 3 * (" conform " in command))
            assert shown in output
    assert re.search(r"^\d+ passed", output, re.MULTILINE), output
    save_files(page("library-kit.md"), tmp_path)
    shell(f"{variables} python -c {shlex.quote(OWN_HOOKS)}")


def test_library_example_is_the_one_that_is_checked():
    block, _ = re.findall(r"```python\n(.*?)```", page("library-kit.md"), re.DOTALL)
    assert block in (ROOT / "examples/plugins/nccl_library.py").read_text()


def test_wrapping_example_is_the_one_that_is_judged():
    assert (ROOT / "cpp_device/plugins/dccl_wrapped.py").read_text(encoding="utf-8") in page("wrapping.md")
