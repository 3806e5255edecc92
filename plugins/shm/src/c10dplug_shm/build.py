"""Compiles the core. Run as a script, it does so in place.

The package's build hook runs this file too, so it imports only the standard library.
"""

from __future__ import annotations

import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).resolve().with_name("csrc")
LIBRARY = SOURCES / "libplugshm.so"
WARNINGS = "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Wstrict-prototypes", "-Wmissing-prototypes"
_SECONDS = 600


class BuildError(Exception):
    pass


def version() -> str:
    """Return a digest of the sources, which the library that is built from them reports too."""
    digest = hashlib.sha256()
    for path in sorted(SOURCES.glob("*.[ch]")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def essential_flags() -> list[str]:
    return ["-std=c11", "-D_GNU_SOURCE", f'-DPLUGSHM_VERSION="{version()}"', "-pthread"]


def build(target: Path = LIBRARY) -> str:
    """Replace `target` by a library that ``$CC`` compiles with ``$CFLAGS`` and ``$LDFLAGS``. Return its warnings."""
    if sys.platform != "linux":
        raise BuildError("it needs Linux")
    compiler, flags, link_flags = map(_words_of, ("CC", "CFLAGS", "LDFLAGS"))
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # A running process may have the old one mapped.
            command = [
                *(compiler or ["cc"]),
                *WARNINGS,
                *flags,
                *essential_flags(),
                *("-O3", "-fno-fast-math", "-fPIC", "-shared", "-fvisibility=hidden"),
                *map(str, sorted(SOURCES.glob("*.c"))),
                *link_flags,
                *("-o", built := os.path.join(folder, target.name)),
            ]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
            if result.returncode:
                raise BuildError(f"{command[0]} ended with status {result.returncode}\n{result.stderr}".strip())
            os.replace(built, target)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(str(error)) from error
    return result.stderr


def _words_of(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(f"${variable} cannot be read: {error}") from error


def main() -> None:
    try:
        print(f"{build()}built {LIBRARY}")
    except BuildError as error:
        sys.exit(f"cannot build the core of plug-shm: {error}")


if __name__ == "__main__":
    main()
