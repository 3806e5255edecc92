"""The C driver in driver/: under the sanitizers, and for Arm. Warnings are errors."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from c10dplug_shm import build
from commands import run

DRIVER = Path(__file__).with_name("driver")
# ThreadSanitizer of GCC 12 cannot find room for its shadow among the randomised addresses of recent kernels.
FIXED_ADDRESSES = ["setarch", platform.machine(), "--addr-no-randomize"]
WAYS = {
    "threads": (["cc", "-O1", "-fsanitize=thread"], FIXED_ADDRESSES),
    "addresses": (["cc", "-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], FIXED_ADDRESSES),
    "aarch64": (["aarch64-linux-gnu-gcc", "-O3", "-static"], ["qemu-aarch64"]),
}


def require(compiler, runner, folder):
    """Skip unless an empty program can be built and run that way."""
    if missing := [tool for tool in (compiler[0], runner[0]) if not shutil.which(tool)]:
        pytest.skip(f"it needs {' and '.join(missing)}")
    (source := folder / "empty.c").write_text("int main(void) { return 0; }")
    for command in [*compiler, source, "-o", folder / "empty"], [*runner, folder / "empty"]:
        if (result := subprocess.run(command, capture_output=True, text=True, timeout=120)).returncode:
            pytest.skip(f"{command[0]} cannot do that here: {result.stderr.strip()}")


@pytest.mark.parametrize("way", WAYS)
def test_driver(way, tmp_path):
    compiler, runner = WAYS[way]
    require(compiler, runner, tmp_path)
    flags = [*build.essential_flags(), *build.WARNINGS, "-Werror", "-g1", f"-I{build.SOURCES}"]
    sources = [*build.SOURCES.glob("*.c"), *DRIVER.glob("*.c")]
    run(*compiler, *flags, *sources, "-Wl,--wrap=mmap,--wrap=munmap", "-lm", "-o", tmp_path / "driver")
    assert run(*runner, tmp_path / "driver", TSAN_OPTIONS="halt_on_error=1") == "all passed\n"
