"""What a stand-in for a device says of itself, in the file that ``C10DPLUG_SIMULATION`` names."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from . import toml_file
from .model import Case

VARIABLE = "C10DPLUG_SIMULATION"


@dataclass(frozen=True)
class Simulation:
    source: str
    description: str
    cannot_run: tuple[toml_file.Listing, ...]

    def reasons_by_case(self, cases: Collection[Case], release: str) -> dict[str, str]:
        found = toml_file.listings_by_case(self.cannot_run, cases, release, f"{self.source}: cannot_run")
        return {case.id: found[case.id].reason for case in cases if case.id in found}


def current_simulation() -> Simulation | None:
    """None on real hardware."""
    if not (path := os.environ.get(VARIABLE)):
        return None
    table = toml_file.read(Path(path), f"file of {VARIABLE},", ("description", "cannot_run"))
    listings = tuple(
        toml_file.listing(toml_file.table(entry, ("cases", "reason", "torch"), where), where, "what is not simulated")
        for entry, where in toml_file.entries(table, "cannot_run", path)
    )
    return Simulation(path, toml_file.text(table, "description", path, "what stands in for the device"), listings)
