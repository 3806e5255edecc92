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
from .model import Case

SCHEMA = 1
_SHIPPED = Path(__file__).with_name("profiles")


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
    table = toml_file.read(file, "profile", ("schema", "backend", "capabilities", "deviation"))
    if str(table.get("schema", SCHEMA)) != str(SCHEMA):
        raise UsageError(f"{path}: 'schema' is {table['schema']!r}, and this version of c10dplug reads {SCHEMA}")
    backend = table.get("backend")
    if backend is not None and not isinstance(backend, str):
        raise UsageError(f"{path}: 'backend' has to be a string")
    capabilities = [name.lower().replace("_", "-") for name in toml_file.strings(table, "capabilities", str(path))]
    for name in capabilities:
        if name not in CAPABILITIES:
            hint = toml_file.suggest(name, CAPABILITIES) or f"; there are {', '.join(CAPABILITIES)}"
            raise UsageError(f"{path}: 'capabilities': unknown capability {name!r}{hint}")
    deviations = tuple(_deviation(*entry) for entry in toml_file.entries(table, "deviation", str(path)))
    return Profile(str(path), backend, frozenset(capabilities), deviations)


def _deviation(entry: Any, where: str) -> Deviation:
    table = toml_file.table(entry, ("cases", "reason", "torch", "intermittent"), where)
    listed = toml_file.listing(table, where, "why the backend deviates")
    if not isinstance(intermittent := table.get("intermittent", False), bool):
        raise UsageError(f"{where}: 'intermittent' has to be true or false")
    return Deviation(listed.cases, listed.reason, listed.releases, intermittent)
