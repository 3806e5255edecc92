"""Build the sdist and a wheel that PyPI accepts, and check both. It needs build, auditwheel, patchelf and twine."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m releases.package", description=__doc__)
    parser.add_argument("--outdir", type=Path, default=ROOT / "dist", help="where the two files go (default: dist)")
    folder = parser.parse_args().outdir
    with tempfile.TemporaryDirectory() as scratch:
        files = _build(Path(scratch))
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            print(shutil.copy(file, folder))


def _build(scratch: Path) -> tuple[Path, Path]:
    _run("build", "--outdir", scratch, ROOT)
    (sdist,), (local,) = scratch.glob("*.tar.gz"), scratch.glob("*.whl")
    if local.name.endswith("-any.whl"):  # pip would prefer it to the sdist on every machine.
        sys.exit("the wheel lacks the core of plug-shm: build it on Linux, with a C compiler")
    # The build's own tag, such as linux_x86_64, does not say which glibc the core needs. auditwheel finds that out.
    _run("auditwheel", "repair", "--wheel-dir", scratch / "portable", local)
    (wheel,) = scratch.glob("portable/*.whl")
    _run("twine", "check", "--strict", sdist, wheel)
    return sdist, wheel


def _run(tool: str, *arguments: str | Path) -> None:
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])  # For patchelf.
    if status := subprocess.call([sys.executable, "-m", tool, *arguments], env=os.environ | {"PATH": path}):
        sys.exit(f"{tool} ended with status {status}")


if __name__ == "__main__":
    main()
