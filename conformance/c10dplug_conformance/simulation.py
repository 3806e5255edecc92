"""What a stand-in for a device says of itself, in the file that ``C10DPLUG_SIMULATION`` names."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from . import toml_file
from .model import Case

VARIABLE = "C10DPLUG_SIMULATION"
_FORM = toml_file.table_of({"description": toml_file.TEXT, "cannot_run": toml_file.listings_of()}, ["description"])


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
    table = toml_file.read(Path(path), f"file of {VARIABLE},", _FORM)
    return Simulation(path, table["description"].strip(), tuple(map(toml_file.listing, table.get("cannot_run", ()))))
