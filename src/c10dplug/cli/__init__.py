"""The ``c10dplug`` command. Each subcommand is a module with ``add_arguments`` and ``run``."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from importlib import metadata

_COMMANDS = {
    "list": ("listing", "show each backend, what it can do and whether it can run here"),
    "conform": ("conform", "judge a backend against the specification"),
    "report": ("report", "show, compare or merge conformance reports"),
    "bench": ("bench", "time collectives, and compare backends in one run"),
    "new": ("new", "write a new plugin's repository"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="c10dplug", description="Build and judge PyTorch distributed backends.")
    parser.add_argument("--version", action="version", version=f"c10dplug {metadata.version('c10dplug')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:  # Importing a command imports torch, which `--help` should not wait for.
            if os.name != "posix":
                parser.error("it needs a POSIX system, such as Linux. On Windows, use WSL")
            module = importlib.import_module(f"{__name__}.{module_name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    options = parser.parse_args(arguments, argparse.Namespace(invocation=(parser.prog, *arguments)))
    os.environ.pop("C10DPLUG_REPLACE", None)  # Or a report on one backend would be of another.
    try:
        return options.run(options)
    except BrokenPipeError:  # As under `head`. Python would flush once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
