"""Compiles the device for the installed torch, and keeps the result by content. As a script, it prints the folder."""

from __future__ import annotations

import fcntl
import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
_OLDEST_TORCH = 2, 13
_FLAGS = "-std=c++20", "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror"


class BuildError(ImportError):
    """The device cannot be built here."""


@dataclass(frozen=True)
class _Library:
    """A folder is compiled as one unit, because torch's headers take far longer than its own code."""

    folder: str
    file: str
    flags: tuple[str, ...]
    links: tuple[str, ...] = ()
    #: The other folders whose headers it includes.
    includes: tuple[str, ...] = ()
    uses_torch: bool = False

    def digest(self) -> str:
        headers = (path for folder in self.includes for path in (_ROOT / folder).glob("*.h"))
        sources = sorted([*(_ROOT / self.folder).glob("*.h"), *self.units(), *headers])
        versions = (importlib.metadata.version("torch"), sys.implementation.cache_tag) if self.uses_torch else ()
        return _digest([*_FLAGS, *self.flags, *versions, *(path.read_text() for path in sources)])

    def units(self) -> list[Path]:
        return sorted((_ROOT / self.folder).glob("*.cpp"))


_LIBRARIES = (
    _Library("runtime", "libdemo.so", ("-O2",)),
    _Library("dccl", "libdccl.so", ("-O2", "-fwrapv"), ("demo",), ("runtime",)),
    _Library("extension", "libtorch_demo.so", ("-O1",), ("demo",), ("runtime",), uses_torch=True),
    _Library("backend", "dccl_backend.so", ("-O1", "-fvisibility=hidden"), ("dccl",), ("dccl",), uses_torch=True),
)


def unavailable_reason() -> str | None:
    """Imports nothing, so that it is quick."""
    version = importlib.metadata.version("torch")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TORCH:
        return f"the demo device needs torch {'.'.join(map(str, _OLDEST_TORCH))} or later, and this is {version}"
    return None if sys.platform == "linux" and shutil.which("g++") else "the demo device needs Linux and g++"


def build() -> Path:
    """Return the folder with the libraries. Of several processes one builds, and it appears only when whole."""
    if reason := unavailable_reason():
        raise BuildError(reason)
    cache = Path(os.environ.get("DEMO_BUILD_CACHE") or Path.home() / ".cache/torch_demo").absolute()
    folder = cache / _digest([Path(__file__).read_text(), *(library.digest() for library in _LIBRARIES)])
    if folder.exists():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"torch-{importlib.metadata.version('torch')}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"Building the demo device in {folder}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                (fresh := Path(scratch, "libraries")).mkdir()
                for library in _LIBRARIES:
                    _link(library, _compile(library, cache, Path(scratch)), fresh)
                fresh.rename(folder)
    return folder


def _compile(library: _Library, cache: Path, scratch: Path) -> Path:
    kept = cache / f"{library.folder}-{library.digest()}.o"
    if not kept.exists():
        unit = scratch / f"{library.folder}.cpp"
        unit.write_text("".join(f'#include "{path.relative_to(_ROOT)}"\n' for path in library.units()))
        headers = f"-I{_ROOT}", f"-isystem{_torch_folder() / 'include'}", f"-isystem{sysconfig.get_path('include')}"
        _run_compiler(*_FLAGS, *library.flags, *headers, "-c", unit, "-o", scratch / kept.name)
        (scratch / kept.name).rename(kept)
    return kept


def _link(library: _Library, compiled: Path, folder: Path) -> None:
    links = [f"-L{folder}", "-Wl,-rpath,$ORIGIN", *(f"-l{name}" for name in library.links)]
    if library.uses_torch:
        links += f"-L{_torch_folder() / 'lib'}", "-lc10", "-ltorch_cpu"
    _run_compiler("-shared", "-pthread", compiled, *links, "-o", folder / library.file)


def _torch_folder() -> Path:
    return Path(str(importlib.metadata.distribution("torch").locate_file("torch")))


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:20]


def _run_compiler(*arguments: str | Path) -> None:
    result = subprocess.run(["g++", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise BuildError(f"g++ {' '.join(map(str, arguments))}\n{result.stderr}")


if __name__ == "__main__":
    try:
        print(build())
    except (BuildError, OSError) as error:
        sys.exit(str(error))
