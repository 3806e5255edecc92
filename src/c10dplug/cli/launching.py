"""The flags with which ``conform`` and ``bench`` start their ranks."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping

from c10dplug_conformance.pool.command import CommandLauncher
from c10dplug_conformance.pool.launcher import Launcher
from c10dplug_conformance.pool.local import LocalLauncher
from c10dplug_conformance.pool.placement import remark_on_copies
from c10dplug_conformance.pool.processes import ONE_THREAD


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--launcher", metavar="COMMAND", help="start the ranks with this, such as 'mpiexec -n {n}'")
    parser.add_argument(
        "--pg-options",
        metavar="MODULE:FUNCTION",
        help="each rank calls it with a backend's name, for the pg_options of that backend's groups",
    )


def open_launcher(
    options: argparse.Namespace, default_size: int, live: bool, variables: Mapping[str, str] = ONE_THREAD
) -> Launcher:
    if remark := remark_on_copies(options.command):
        print(remark, file=sys.stderr)
    if options.launcher is None:
        return LocalLauncher(live=live, variables=variables)
    time_scale = getattr(options, "time_scale", 1.0)
    return CommandLauncher(options.launcher, options.world_size, default_size, live, variables, time_scale)
