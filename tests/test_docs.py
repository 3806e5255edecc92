"""The docs are current, and their examples run."""

import importlib.util
import os
import re
import shlex
import site
import sys
import venv

import make_reference
import pytest

import demo
from c10dplug.bridge.version import RELEASE
from commands import MEETING, ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCES = "src", "plugins/*/src", "conformance/c10dplug_*", "stand_in", "cpp_device"

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the manual's commands are for Linux")


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def found_in_source(pattern, folders):
    paths = (path for folder in folders for path in ROOT.glob(f"{folder}/**/*") if "tests" not in path.parts[-2:])
    texts = (path.read_text(encoding="utf-8") for path in paths if path.suffix in (".py", ".c", ".cpp", ".h"))
    return {name for text in texts for name in re.findall(pattern, text)}


@pytest.mark.parametrize("name", make_reference.PAGES)
def test_generated_pages_are_current(name):
    assert page(f"reference/{name}") == make_reference.PAGES[name](), "run: python docs/make_reference.py"


def test_our_variables_are_those_in_the_reference():
    documented = re.findall(r"^\| `(C10DPLUG_\w+)`", page("reference/variables.md"), re.MULTILINE)
    assert found_in_source(r"\bC10DPLUG_[A-Z0-9_]+", SOURCES) == {*documented}


def test_the_variables_of_torch_that_we_read_are_in_the_reference():
    documented = re.findall(r"`(TORCH_\w+)`", page("reference/variables.md"))
    assert found_in_source(r'"(TORCH_[A-Z0-9_]+)"', ["src"]) <= {*documented}


def test_the_pages_that_the_source_names_exist():
    named = found_in_source(r"\bdocs/(?!source/)([\w/-]+\.md)", [*SOURCES, "benchmarks", "mutation"])
    assert named and [name for name in named if not (ROOT / "docs" / name).exists()] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(path):
    """In the repository. ``tox -e docs`` checks them in the site."""
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", path.read_text(encoding="utf-8")):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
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


def expected_status(command, shown):
    if "nonconformant" in shown:
        return 1
    return 3 if re.search(r" conform .* -k | --merge ", command) else 0


def follow(name, shell, folder, *, skip=(), prefix=""):
    """Do as a page says: save its files, run its commands, and find the output that it shows."""
    save_files(page(name), folder)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page(name), re.DOTALL):
        if "# Two more methods" in block:
            with (folder / "acme/src/c10dplug_acme/__init__.py").open("a") as plugin:
                plugin.write(f"\n{block}")
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block * (language == "console"), re.MULTILINE):
            if command not in skip:
                output = shell(prefix + command, status := expected_status(command, shown))
                assert all(line in output for line in shown.splitlines()), output
                assert status != 3 or re.search(r"^\d+ (passed|known-deviation)", output, re.MULTILINE), output


HOW_TO = "judge", "cpp-backend", "write-hooks", "debugging", "existing-programs", "serving"


def test_every_page_with_a_session_is_followed():
    followed = {"tutorial", "ci", "c-library", "sim", *HOW_TO}
    assert {path.stem for path in PAGES if "```console" in path.read_text(encoding="utf-8")} == followed


@on_linux
@pytest.mark.parametrize("in_full", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_guide_from_the_tutorial_to_ci(in_full, shell, tmp_path):
    follow("tutorial.md", shell, tmp_path, skip=() if in_full else ["c10dplug conform acme"])
    follow("how-to/ci.md", shell, tmp_path)


@on_linux
@pytest.mark.parametrize("name", HOW_TO)
def test_guide(name, shell, tmp_path):
    if name == "debugging":
        pytest.importorskip("torch.distributed.flight_recorder")
    follow(f"how-to/{name}.md", shell, tmp_path)


@on_linux
def test_guide_is_right_that_the_suite_catches_gloos_reduce(shell, tmp_path):
    save_files(page("how-to/cpp-backend.md").replace("    reduce = None", "    # reduce = None"), tmp_path)
    output = shell("c10dplug conform acme-native --import acme_native --world-size 2 --strict -k VAL-16", 1)
    assert re.search(r"[1-9] failed", output)


def test_list_imports_from_the_current_folder(tmp_path):
    save_files(page("how-to/cpp-backend.md"), tmp_path)
    assert "acme-native (registered" in run("c10dplug", "list", "--import", "acme_native", cwd=tmp_path)


def test_program_on_the_simulated_device(shell, tmp_path):
    if RELEASE < (2, 11) or not importlib.util.find_spec("c10dplug_sim"):
        pytest.skip("it needs c10dplug-sim and torch 2.11")
    follow("backends/sim.md", shell, tmp_path)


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
    follow("how-to/c-library.md", shell, tmp_path, prefix=f"{variables} LIBRARY={shlex.quote(library)}; ")
    shell(f"{variables} python -c {shlex.quote(OWN_HOOKS)}")


def test_library_example_is_the_one_that_is_checked():
    (block,) = re.findall(r"```python\n(.*?)```", page("reference/library-kit.md"), re.DOTALL)
    assert block in (ROOT / "examples/plugins/nccl_library.py").read_text()


def test_wrapping_example_is_the_one_that_is_judged():
    assert (ROOT / "cpp_device/plugins/dccl_wrapped.py").read_text(encoding="utf-8") in page("how-to/cpp-backend.md")
