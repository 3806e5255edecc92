"""Profiles: the capabilities of a backend that is no plugin, and the known deviations of any backend."""

from __future__ import annotations

import codecs
import difflib
import re
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .capabilities import CAPABILITIES
from .errors import UsageError
from .model import Case
from .patterns import matches

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SCHEMA = 1
_SHIPPED = Path(__file__).with_name("profiles")


@dataclass(frozen=True)
class Deviation:
    cases: tuple[str, ...]
    reason: str
    #: The torch releases on which it occurs; all of them if empty.
    releases: tuple[str, ...] = ()
    #: Some of the cases may pass, as with a race.
    intermittent: bool = False


@dataclass(frozen=True)
class Profile:
    source: str = ""
    backend: str | None = None
    capabilities: frozenset[str] = frozenset()
    deviations: tuple[Deviation, ...] = ()

    def deviations_by_case(self, cases: Collection[Case], release: str) -> dict[str, Deviation]:
        """The first deviation that names each case. A pattern that names none is a mistake."""
        found: dict[str, Deviation] = {}
        for number, deviation in enumerate(self.deviations, 1):
            if deviation.releases and release not in deviation.releases:
                continue
            for pattern in deviation.cases:
                named = [case.id for case in cases if matches(pattern, case)]
                if not named:
                    hint = _suggest(pattern, [case.id if "[" in pattern else case.clause.id for case in cases])
                    raise UsageError(f"{self.source}: deviation {number}: no clause or case is {pattern!r}{hint}")
                found = dict.fromkeys(named, deviation) | found
        return found


def load_profile(path: Path) -> Profile:
    """A bare name that is no file, such as ``gloo``, stands for a profile that ships with the suite."""
    shipped = _SHIPPED / f"{path.name.lower()}.toml"
    try:
        raw = (shipped if str(path) == path.name and not path.is_file() and shipped.is_file() else path).read_bytes()
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        document = tomllib.loads(raw.decode("utf-16" if utf16 else "utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read the profile {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}: line {line} is not UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: {error}") from None

    table = _table(document, ("schema", "backend", "capabilities", "deviation"), str(path))
    if str(table.get("schema", SCHEMA)) != str(SCHEMA):
        raise UsageError(f"{path}: 'schema' is {table['schema']!r}, and this version of c10dplug reads {SCHEMA}")
    backend = table.get("backend")
    if backend is not None and not isinstance(backend, str):
        raise UsageError(f"{path}: 'backend' has to be a string")
    capabilities = [name.lower().replace("_", "-") for name in _strings(table, "capabilities", str(path))]
    for name in capabilities:
        if name not in CAPABILITIES:
            hint = _suggest(name, CAPABILITIES) or f"; there are {', '.join(CAPABILITIES)}"
            raise UsageError(f"{path}: 'capabilities': unknown capability {name!r}{hint}")
    entries = table.get("deviation", [])
    if not isinstance(entries, list):
        raise UsageError(f"{path}: 'deviation' has to be written as [[deviation]] tables")
    deviations = tuple(_deviation(entry, f"{path}: deviation {number}") for number, entry in enumerate(entries, 1))
    return Profile(str(path), backend, frozenset(capabilities), deviations)


def _deviation(entry: Any, where: str) -> Deviation:
    table = _table(entry, ("cases", "reason", "torch", "intermittent"), where)
    cases, releases = _strings(table, "cases", where), _strings(table, "torch", where)
    reason, intermittent = table.get("reason"), table.get("intermittent", False)
    if not cases:
        raise UsageError(f"{where}: 'cases' has to name a clause or a case")
    if not isinstance(reason, str) or not reason.strip():
        raise UsageError(f"{where}: 'reason' has to say why the backend deviates")
    if not isinstance(intermittent, bool):
        raise UsageError(f"{where}: 'intermittent' has to be true or false")
    for release in releases:
        if not re.fullmatch(r"\d+\.\d+", release):
            raise UsageError(f"{where}: 'torch' takes releases such as \"2.13\", not {release!r}")
    return Deviation(cases, reason.strip(), releases, intermittent)


def _table(value: Any, keys: tuple[str, ...], where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{where}: expected a table with the keys {', '.join(keys)}")
    table: dict[str, Any] = {}
    for key, item in value.items():
        if key.lower() not in keys:
            hint = _suggest(key, keys) or f"; the keys are {', '.join(keys)}"
            raise UsageError(f"{where}: unknown key {key!r}{hint}")
        if key.lower() in table:
            raise UsageError(f"{where}: the key {key!r} is given twice, in different letter case")
        table[key.lower()] = item
    return table


def _strings(table: dict[str, Any], key: str, where: str) -> tuple[str, ...]:
    value = table.get(key, [])
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, list) or not all(isinstance(item, str) for item in values):
        raise UsageError(f"{where}: {key!r} has to be a string or a list of strings")
    return tuple(item.strip() for item in values)


def _suggest(word: str, known: Iterable[str]) -> str:
    spellings = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f"; did you mean {spellings[close[0]]!r}?" if close else ""
