"""Compiles the stand-in against the headers of the installed torch, and keeps the result by content."""

from __future__ import annotations

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
RELEASES = (2, 11), (2, 16)
_FLAGS = ("-std=c++20", "-O1", "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror")
#: These need no driver, so the real runtime can answer.
_LEFT_TO_THE_RUNTIME = {"cudaGetErrorName", "cudaGetErrorString"}


class UnavailableError(Exception):
    """The stand-in cannot be built here."""


@dataclass(frozen=True)
class Installation:
    """Where the parts of torch's wheels are."""

    version: str
    torch: Path
    cuda: Path
    nccl: Path
    #: The runtime's headers include ``crt/``, which only Triton's wheel has.
    triton: Path

    @classmethod
    def find(cls) -> Installation:
        """Imports nothing, so that it is quick."""
        if sys.platform != "linux" or not shutil.which("g++"):
            raise UnavailableError("the stand-in needs Linux and g++")
        torch = _package_folder("torch", "lib")
        version = importlib.metadata.version("torch")
        release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        if not (torch / "lib/libtorch_cuda.so").exists() or not RELEASES[0] <= release <= RELEASES[1]:
            first, last = (".".join(map(str, end)) for end in RELEASES)
            raise UnavailableError(f"the stand-in needs a CUDA 13 build of torch {first} to {last}; this is {version}")
        cuda, nccl = _package_folder("nvidia", "cu13/include") / "cu13", _package_folder("nvidia", "nccl") / "nccl"
        return cls(version, torch, cuda, nccl, _package_folder("triton", "backends/nvidia/include/crt"))

    def include_flags(self) -> list[str]:
        folders = self.cuda, self.nccl, self.torch, HERE, self.triton / "backends/nvidia"
        return [f"-isystem{folder / 'include'}" for folder in folders]

    def identity(self) -> list[Path]:
        """Files that differ whenever the headers do."""
        headers = self.cuda / "include/cuda_runtime_api.h", self.nccl / "include/nccl.h", HERE / "include/nv/target"
        return [self.torch / "version.py", *headers]


@dataclass(frozen=True)
class Libraries:
    #: The runtime, the driver, NVML and NCCL. Its folder has it under each of their names.
    device: Path
    kernels: Path


def build(installation: Installation) -> Libraries:
    """Several processes may call this at once: one builds, and a folder appears only when it is whole."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "c10dplug", "stand-in")
    sources = sorted(path for part in ("cuda", "nccl", "kernels") for path in (HERE / part).iterdir())
    folder = cache / _digest([*installation.identity(), *sources, Path(__file__)])
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / f"{installation.version}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                print(f"Building the CUDA stand-in for torch {installation.version} in {folder}", file=sys.stderr)
                with tempfile.TemporaryDirectory(dir=cache) as scratch:
                    _Builder(installation, cache, Path(scratch)).build().rename(folder)
    return Libraries(folder / "libnccl.so.2", folder / "kernels.so")


@dataclass(frozen=True)
class _Builder:
    installation: Installation
    cache: Path
    scratch: Path

    def build(self) -> Path:
        sources = [HERE / "kernels/registration.cpp", *HERE.glob("cuda/*.cpp"), *HERE.glob("nccl/*.cpp")]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            kernels, *device = pool.map(self._compile, [*sources, self._write_stubs()])
        folder = self.scratch / "libraries"
        folder.mkdir()
        # With NCCL's own name, it is also what a program gets that loads libnccl.so.2 itself.
        _run("g++", "-shared", "-pthread", "-Wl,-soname,libnccl.so.2", *device, "-o", folder / "libnccl.so.2")
        for name in "libcuda.so.1", "libnvidia-ml.so.1":
            (folder / name).symlink_to("libnccl.so.2")
        torch = f"-L{self.installation.torch / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"
        _run("g++", "-shared", kernels, *torch, "-o", folder / "kernels.so")
        return folder

    def _compile(self, source: Path) -> Path:
        """Objects are kept too, so that an edit compiles only what it touches."""
        kept = self.cache / f"{_digest([*self.installation.identity(), *_with_includes(source)])}.o"
        if not kept.exists():
            fresh = self.scratch / kept.name
            _run("g++", *_FLAGS, *self.installation.include_flags(), "-c", source, "-o", fresh)
            fresh.rename(kept)
        return kept

    def _write_stubs(self) -> Path:
        """Each function of the real libraries gets a weak definition that fails by name, so none is ever reached."""
        real = {
            "cuda": self.installation.cuda / "lib/libcudart.so.13",
            "nccl": self.installation.nccl / "lib/libnccl.so.2",
        }
        lines = []
        for prefix, library in real.items():
            lines.append(f"int stand_in_unmodelled_{prefix}(const char*);")
            exported = set(re.findall(rf" [TW] (p?{prefix}\w+)", _run("nm", "-D", "--defined-only", library)))
            for name in sorted(exported - _LEFT_TO_THE_RUNTIME):
                lines.append(f'[[gnu::weak]] int {name}() {{ return stand_in_unmodelled_{prefix}("{name}"); }}')
        source = self.scratch / "unmodelled.cpp"
        source.write_text("\n".join(['extern "C" {', *lines, "}"]))
        return source


def _package_folder(package: str, having: str) -> Path:
    spec = importlib.util.find_spec(package)
    for folder in map(Path, (spec and spec.submodule_search_locations) or ()):
        if (folder / having).exists():
            return folder
    raise UnavailableError(
        f"the stand-in needs a CUDA 13 build of torch with its wheels; {package}/{having} is missing"
    )


def _with_includes(source: Path) -> list[Path]:
    included = re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE)
    return [source, *(path for name in included for path in _with_includes(source.parent / name))]


def _digest(parts: Iterable[Path]) -> str:
    digest = hashlib.sha256(repr(_FLAGS).encode())
    for part in parts:
        digest.update(hashlib.sha256(part.read_bytes()).digest())
    return digest.hexdigest()[:20]


def _run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise UnavailableError(f"{' '.join(map(str, command))}\n{result.stderr}")
    return result.stdout
