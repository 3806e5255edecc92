"""``c10dplug list``."""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import sys
from typing import Any

import torch

from c10dplug.bridge import version
from c10dplug.cli.backends import describe_variant, known_names
from c10dplug.devices import can_assert, current_device, lacking
from c10dplug.errors import PluginError
from c10dplug.hookspec import BackendInfo
from c10dplug.kits import LibraryCommunicator
from c10dplug.kits.library_placement import native_stream
from c10dplug.loading import catalog
from c10dplug.loading.checks import doubts
from c10dplug.loading.plugin import Variant
from c10dplug.operations import COLLECTIVES, OPERATIONS
from c10dplug_conformance.pool.job import describe_exit
from c10dplug_conformance.status import ExitStatus

_SECONDS = 300  # A device's module may compile itself.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import it first, and show the plugins that it registers, if any",
    )


def run(options: argparse.Namespace) -> int:
    installed = catalog.names()
    if options.imports:  # The ranks of the other commands look here too.
        sys.path.insert(0, os.getcwd())
    for module in options.imports:
        try:
            importlib.import_module(module)
        except Exception as error:
            print(f"c10dplug list: error: --import {module} raised {error!r}", file=sys.stderr)
            return ExitStatus.USAGE_ERROR
    # The system libraries of macOS, which torch has loaded, do not survive a fork.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    for name in sorted({*catalog.names()} - {*installed}) or installed:
        print(f"{name} ({catalog.distribution_of(name)})", flush=True)
        # Each in a process of its own, since one can have only one PrivateUse1 device.
        child = context.Process(target=_show_plugin, args=(name, options.imports), daemon=True)
        child.start()
        child.join(_SECONDS)
        if child.exitcode != 0:
            end = f"no answer in {_SECONDS} s" if child.exitcode is None else describe_exit(child.exitcode)
            print(f"  broken: the process that loaded it: {end}")
        child.kill()
        print()
    print("torch's own:", ", ".join(name for name in known_names() if name not in catalog.names()))
    if version.UNTESTED:
        print(f"warning: {version.UNTESTED}")
    return ExitStatus.OK


def _show_plugin(name: str, imports: list[str]) -> None:
    for module in imports:
        importlib.import_module(module)
    try:
        for variant in catalog.load(name).variants:
            _show(variant)
    except PluginError as error:
        print(f"  broken: {error}")
    except BrokenPipeError:  # The parent finds that out too.
        os._exit(0)


def _lacking(variant: Variant) -> list[str]:
    for module in variant.info.rank_imports:
        try:
            importlib.import_module(module)
        except Exception as error:
            return [f"importing {module} of rank_imports raises {error!r}"]
    if not (info := variant.info).streams:
        return []
    if not (lacks := lacking(info.device)) and getattr(info.communicator, "stream", None) is LibraryCommunicator.stream:
        try:
            native_stream(current_device(info.device))
        except RuntimeError as error:
            return [str(error)]
    return lacks


def _warnings_of_device(info: BackendInfo) -> list[str]:
    module, names = getattr(torch, info.device, None), ("Stream", "Event", "current_stream", "stream")
    missing = [name for name in names if module is not None and not hasattr(module, name)]
    warnings = [f"torch's FSDP2 needs {', '.join(missing)} in torch.{info.device}"] if missing else []
    if info.streams and not can_assert(info.device):
        warnings.append("with no kernel for aten::_assert_async.msg, ranks that disagree are stopped about 50 ms late")
    return warnings


def _show(variant: Variant) -> None:
    description = describe_variant(variant)
    lacks = [] if description.unavailable else _lacking(variant)
    reason = description.unavailable or (lacks and "its device lacks what c10dplug needs")
    print(f"  {description.device}: {f'cannot run here: {reason}' if reason else 'ready'}")
    for lack in lacks:
        print(f"    {'lacking:':14}{lack}")
    if variant.info.note:
        print(f"    {'note:':14}{variant.info.note}")
    for warning in (*doubts(variant.info, variant.hooks), *([] if reason else _warnings_of_device(variant.info))):
        print(f"    {'warning:':14}{warning}")
    rows = {
        "native": [op for op in OPERATIONS if op in variant.hooks],
        "derived": [op for op in COLLECTIVES if op not in variant.hooks],
        "unclaimed": [op for op in ("send", "recv") if op not in variant.hooks],
        "capabilities": sorted(description.capabilities),
    }
    for title, items in rows.items():
        if items:
            print(f"    {title + ':':14}{', '.join(items)}")
