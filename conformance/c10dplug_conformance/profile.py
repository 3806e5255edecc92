"""Profiles: the capabilities of a backend that is no plugin, and the known deviations of any backend."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import toml_file
from .capabilities import CAPABILITIES
from .errors import UsageError
from .migration import migrate_profile
from .model import Case

SCHEMA = 1
_SHIPPED = Path(__file__).with_name("profiles")
_FORM = toml_file.table_of(
    {
        "schema": {"title": f"{SCHEMA}, which this version of c10dplug reads", "enum": [SCHEMA, str(SCHEMA)]},
        "backend": toml_file.TEXT,
        "capabilities": toml_file.list_of(toml_file.TEXT),
        "deviation": toml_file.listings_of(intermittent={"title": "true or false", "type": "boolean"}),
    }
)


@dataclass(frozen=True)
class Deviation(toml_file.Listing):
    #: Some of the cases may pass, as with a race.
    intermittent: bool = False


@dataclass(frozen=True)
class Profile:
    source: str = ""
    backend: str | None = None
    capabilities: frozenset[str] = frozenset()
    deviations: tuple[Deviation, ...] = ()

    def deviations_by_case(self, cases: Collection[Case], release: str) -> dict[str, Deviation]:
        return toml_file.listings_by_case(self.deviations, cases, release, f"{self.source}: deviation")

    def fingerprint(self) -> str | None:
        """The same for profiles that say the same, wherever their files are. None if it says nothing."""
        if not self.capabilities and not self.deviations:
            return None
        return hashlib.sha256(ascii((sorted(self.capabilities), self.deviations)).encode()).hexdigest()[:16]


def load_profile(path: Path) -> Profile:
    """A bare name that is no file, such as ``gloo``, stands for a profile that ships with the suite."""
    shipped = _SHIPPED / f"{path.name.lower()}.toml"
    file = shipped if str(path) == path.name and not path.is_file() and shipped.is_file() else path
    table = toml_file.read(file, "profile", _FORM)
    migrate_profile(table)
    capabilities = [name.lower().replace("_", "-") for name in toml_file.strings(table, "capabilities")]
    for name in capabilities:
        if name not in CAPABILITIES:
            hint = toml_file.suggest(name, CAPABILITIES) or f"; there are {', '.join(CAPABILITIES)}"
            raise UsageError(f"{path}: capabilities: unknown capability {name!r}{hint}")
    deviations = tuple(map(_deviation, table.get("deviation", ())))
    return Profile(str(path), table.get("backend"), frozenset(capabilities), deviations)


def _deviation(table: dict[str, Any]) -> Deviation:
    listed = toml_file.listing(table)
    return Deviation(listed.cases, listed.reason, listed.releases, table.get("intermittent", False))
