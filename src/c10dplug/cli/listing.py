"""``c10dplug list``."""

from __future__ import annotations

import argparse

from c10dplug.cli.backends import describe_variant, known_names
from c10dplug.errors import PluginError
from c10dplug.loading import catalog
from c10dplug.loading.checks import doubts
from c10dplug.loading.plugin import Variant
from c10dplug.operations import COLLECTIVES, OPERATIONS
from c10dplug_conformance.status import ExitStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    for name in catalog.names():
        print(f"{name} ({catalog.distribution_of(name)})")
        try:
            for variant in catalog.load(name).variants:
                _show(variant)
        except PluginError as error:
            print(f"  broken: {error}")
        print()
    print("torch's own:", ", ".join(name for name in known_names() if name not in catalog.names()))
    return ExitStatus.OK


def _show(variant: Variant) -> None:
    description = describe_variant(variant)
    state = f"cannot run here: {description.unavailable}" if description.unavailable else "ready"
    print(f"  {description.device}: {state}")
    if variant.info.note:
        print(f"    {'note:':14}{variant.info.note}")
    for warning in doubts(variant.info, variant.hooks):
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
