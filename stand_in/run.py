"""Run a command, and all its children, on a stand-in for CUDA and NCCL. See docs/stand-in.md."""

from __future__ import annotations

import argparse
import os
import sys

from build import HERE, Installation, UnavailableError, build

_MOST_GPUS = 64


def _environment(options: argparse.Namespace) -> dict[str, str]:
    installation = Installation.find()
    libraries = build(installation)
    if {" ", ":"} & set(str(libraries.device)):
        raise UnavailableError(f"LD_PRELOAD cannot name {libraries.device}: set XDG_CACHE_HOME to a plainer path")
    paths = {"LD_PRELOAD": libraries.device, "LD_LIBRARY_PATH": libraries.device.parent, "PYTHONPATH": HERE / "python"}
    return {
        **os.environ,
        **{name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)])) for name, path in paths.items()},
        "C10DPLUG_SIMULATION": str(HERE / "simulation.toml"),
        "C10DPLUG_STAND_IN_GPUS": str(options.gpus),
        "C10DPLUG_STAND_IN_MULTICAST": str(int(options.multicast)),
        "C10DPLUG_STAND_IN_SILENT_PEERS": str(int(options.silent_peers)),
        "C10DPLUG_STAND_IN_LAZY_LOADING": str(int(options.lazy_loading)),
        "STAND_IN_KERNELS": str(libraries.kernels),
        "STAND_IN_TORCH": str(installation.torch / "lib/libtorch_cuda.so"),
        "TORCH_DISABLE_NATIVE_JIT": "1",  # Otherwise torch compiles a few eager operators with Triton.
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--gpus", type=int, default=2, metavar="N", help="how many devices there are (default: 2)")
    parser.add_argument("--multicast", action="store_true", help="the devices support multicast, as with NVSwitch")
    parser.add_argument("--silent-peers", action="store_true", help="a dead peer is a hang, not a network error")
    parser.add_argument("--lazy-loading", action="store_true", help="a kernel's first launch waits for the device")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    options = parser.parse_args()
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("give a command to run")
    if not 0 <= options.gpus <= _MOST_GPUS:
        parser.error(f"--gpus must be from 0 to {_MOST_GPUS}")
    try:
        environment = _environment(options)
    except (UnavailableError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        sys.exit(f"{parser.prog}: cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
