"""The package with its core, without it, and with a stale one."""

import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch.distributed as dist

from c10dplug_shm import build, library, unavailable_reason
from commands import ROOT, c10dplug, run
from ranks import init_method, run_ranks

IN_WHEEL = "c10dplug_shm/csrc/libplugshm.so"
QUICK_CC = "sh -c 'exec cc \"$@\" -O0' cc"


def package(kind, source, folder, **variables):
    """Build as pip does, and return the file and the output."""
    output = run(
        sys.executable, "-c", f"import hatchling.build as b; b.build_{kind}({str(folder)!r})", cwd=source, **variables
    )
    (made,) = folder.iterdir()
    return made, output


def unpack(wheel):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder := wheel.with_name("site"))
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """An unpacked sdist."""
    pytest.importorskip("hatchling")
    sdist, _ = package("sdist", ROOT, folder := tmp_path_factory.mktemp("sdist"))
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith(".so")]
    run("tar", "-xf", sdist, cwd=folder)
    return folder / sdist.name.removesuffix(".tar.gz")


def test_wheel_has_a_core_that_compiles_without_warnings(source, tmp_path):
    wheel, _ = package("wheel", source, tmp_path, CFLAGS="-Werror")
    assert "-py3-none-linux_" in wheel.name
    assert (unpack(wheel) / IN_WHEEL).exists()
    listing = c10dplug("list", PYTHONPATH=str(wheel.with_name("site"))).partition("\nplug-shm")[2].partition("\n\n")[0]
    assert "cpu: ready" in listing and "derived" not in listing


def test_wheel_without_a_compiler_says_so(source, tmp_path):
    (source / "plugins/shm/src" / IN_WHEEL).write_text("left over")
    wheel, output = package("wheel", source, tmp_path, CC=str(tmp_path / "no-compiler"))
    assert "plug-shm will be unavailable" in output and "no-compiler" in output
    assert wheel.name.endswith("-py3-none-any.whl")
    listing = c10dplug("list", PYTHONPATH=str(unpack(wheel))).partition("\nplug-shm")[2].partition("\n\n")[0]
    assert "ready" not in listing and "its native core is not built" in listing and " -m c10dplug_shm" in listing


def test_unreadable_flags_are_a_failed_build(monkeypatch, tmp_path):
    monkeypatch.setenv("CFLAGS", '-DX="a')
    with pytest.raises(build.BuildError, match="CFLAGS"):
        build.build(tmp_path / "core.so")


def test_editable_install_builds_in_place(source, tmp_path):
    pytest.importorskip("editables")
    core = source / "plugins/shm/src" / IN_WHEEL
    package("editable", source, tmp_path / "with", CC=QUICK_CC)
    assert build.version().encode() in core.read_bytes()
    package("editable", source, tmp_path / "without", CC="false")
    assert not core.exists()


@pytest.mark.parametrize(("stale", "words"), [("sources", "built from other sources"), ("library", "cannot be loaded")])
def test_unusable_core_is_a_clear_error(stale, words, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    if stale == "sources":
        monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "csrc"))
        assert unavailable_reason() is None
        (build.SOURCES / "table.h").write_text("/* Edited. */")
    else:
        monkeypatch.setattr(build, "LIBRARY", tmp_path / "libplugshm.so")
        build.LIBRARY.write_text("for another processor")
    assert words in unavailable_reason() and unavailable_reason().endswith(" -m c10dplug_shm")


def _without_core(rank):
    build.LIBRARY = Path("/nonexistent")
    library.load.cache_clear()
    with pytest.raises(RuntimeError, match=r"its native core is not built.* -m c10dplug_shm"):
        dist.init_process_group("plug-shm", init_method(), rank=rank, world_size=2)


def test_a_group_without_the_core_says_how_to_build_it():
    run_ranks(_without_core, backend=None)


def _mixed(rank):
    if rank == 1:
        library.load()
        library.version = lambda loaded: "another"
    with pytest.raises(dist.DistBackendError, match="the same native core on all ranks, and rank 1 has another where"):
        dist.init_process_group("plug-shm", init_method(), rank=rank, world_size=3)


def test_ranks_with_different_cores_all_fail():
    run_ranks(_mixed, size=3, backend=None)
