"""`c10dplug new`. test_docs.py installs and runs what it writes."""

import ast
import json
import re
import runpy
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from c10dplug.cli import main, new
from c10dplug.cli.origin import find_origin


@pytest.fixture(autouse=True)
def in_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_writes_a_small_repository(device, tmp_path):
    assert main(["new", "acme-net", "--device", device]) == 0
    folder = tmp_path / "acme-net"
    sources = [path.read_text() for path in folder.glob("src/c10dplug_acme_net/*.py")]
    assert len(list(map(ast.parse, sources))) == 2
    assert sum(source.count("\n") for source in sources) < 100
    project = (folder / "pyproject.toml").read_text()
    assert 'acme-net = "c10dplug_acme_net"' in project
    assert ("c10dplug.defaults" in project) == (device != "cpu")
    assert "c10dplug conform acme-net" in (folder / "tox.ini").read_text()
    assert (folder / ".github/workflows/ci.yml").is_file()


@pytest.mark.parametrize(("running", "chosen"), [(10, "3.11"), (12, "3.12"), (14, "3.13")])
def test_ci_has_a_python_on_which_every_torch_of_its_matrix_installs(running, chosen, tmp_path, monkeypatch):
    """torch 2.16 has no wheel for Python 3.10, and torch 2.8 has none for 3.14."""
    monkeypatch.setattr(new, "sys", SimpleNamespace(version_info=(3, running, 0)))
    assert main(["new", "acme"]) == 0
    workflow = (tmp_path / "acme/.github/workflows/ci.yml").read_text()
    assert '"2.8.0"' in workflow and '"2.16.0"' in workflow
    assert set(re.findall(r'python-version: "(.*)"', workflow)) == {chosen}


@pytest.mark.parametrize(("name", "message"), [("gloo", "taken"), ("plug-shm", "taken"), ("full", "not empty")])
def test_refusals_write_nothing(name, message, tmp_path, capsys):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/mine").write_text("")
    assert main(["new", name]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["full", "mine"]


ODD = """lib "o'dd" \\ $name \N{GRINNING FACE}\n.so"""


@pytest.fixture
def library(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    names = "GetUniqueId", "CommInitRank", "CommDestroy", "Allgather", "AlltoAllv"
    source = "".join(f"int {prefix}{name}(void) {{ return 0; }}" for name in names for prefix in ("pacme", "acme"))
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", ODD, "-"], input=source, text=True, check=True)
    return tmp_path / ODD


def test_a_plugin_over_a_library(library, tmp_path):
    assert main(["new", "acme", "--library", ODD, "--prefix", "acme", "--device", "cpu", "--import", "json"]) == 0
    (source,) = tmp_path.glob("acme/src/*/*")
    plugin = runpy.run_path(source)["plugin"]
    assert (plugin.path, plugin.streams, plugin.rank_imports) == (str(library), False, ["json"])
    assert (plugin.spellings, plugin.unavailable_reason()) == ({"AllGather": "Allgather"}, None)
    assert 'acme = "c10dplug_acme:plugin"' in (tmp_path / "acme/pyproject.toml").read_text()
    assert "transport" not in (tmp_path / "acme/README.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--library", "./absent.so", "--prefix", "acme"], "absent.so is no file"),
        (["--library", ".", "--prefix", "acme"], "is no file"),
        (["--library", "libabsent.so", "--prefix", "acme"], "cannot load libabsent.so"),
        (["--library", __file__, "--prefix", "acme"], "cannot load"),
        (["--library", ODD, "--prefix", "ACME"], "ACMECommDestroy, ACMEAllGather; did you mean --prefix acme?"),
        (["--library", ODD, "--prefix", "acme", "--import", "absent"], "cannot import absent"),
        (["--library", ODD], "--library needs --prefix"),
        (["--prefix", "acme"], "--prefix needs --library"),
    ],
)
def test_a_wrong_library_writes_nothing(arguments, message, library, tmp_path, capsys):
    assert main(["new", "acme", "--device", "cpu", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [library]


@pytest.mark.parametrize("name", ["Acme", "../up", "a b", "9lives", 'a"b'])
def test_invalid_names(name, capsys):
    with pytest.raises(SystemExit):
        main(["new", name])
    assert "is no backend name" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "requirement"),
    [
        ({"url": "file:///a%20b", "dir_info": {}}, "c10dplug @ file:///a%20b"),
        (
            {"url": "https://secret@example.org/x.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "c10dplug @ git+https://example.org/x.git@abc",
        ),
        (None, "c10dplug==1.0"),
    ],
)
def test_c10dplug_comes_from_where_this_copy_did(record, requirement):
    distribution = SimpleNamespace(name="c10dplug", version="1.0", read_text=lambda _: record and json.dumps(record))
    assert find_origin(distribution).requirement == requirement
