"""Reading the TOML files that people write for the suite, with errors that name the place."""

from __future__ import annotations

import codecs
import difflib
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .errors import UsageError
from .model import Case
from .patterns import compiled
from .reading import MOST_DEPTH, check_values, read_bytes, too_deep

if sys.version_info >= (3, 11):
    import tomllib as tomllib
else:
    import tomli as tomllib

_MOST_MIB = 4
_MOST_WILDCARDS = 2000
_LONGEST_PATTERN = 300
#: The parser takes quadratic time over a key of many dotted parts.
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*(?:[\w-]+|\"[^\"\n]*\"|'[^'\n]*')[ \t]*){{{MOST_DEPTH}}}")


@dataclass(frozen=True)
class Listing:
    """A table that names cases, and gives a reason."""

    cases: tuple[str, ...]
    reason: str
    #: The torch releases on which it holds; all of them if empty.
    releases: tuple[str, ...] = ()


L = TypeVar("L", bound=Listing)


def read(path: Path, kind: str, keys: tuple[str, ...]) -> dict[str, Any]:
    try:
        raw = read_bytes(path, _MOST_MIB)
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if _DEEP_KEY.search(content := raw.decode("utf-16" if utf16 else "utf-8-sig")):
            raise too_deep(path)
        check_values(path, document := tomllib.loads(content))
        return table(document, keys, str(path))
    except RecursionError:
        raise too_deep(path) from None
    except OSError as error:
        raise UsageError(f"cannot read the {kind} {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}: line {line} is not UTF-8") from None
    except ValueError as error:
        raise UsageError(f"{path}: {str(error).partition(';')[0]}") from None


def table(value: Any, keys: tuple[str, ...], where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{where}: expected a table with the keys {', '.join(keys)}")
    found: dict[str, Any] = {}
    for key, item in value.items():
        if key.lower() not in keys:
            hint = suggest(key, keys) or f"; the keys are {', '.join(keys)}"
            raise UsageError(f"{where}: unknown key {key!r}{hint}")
        if key.lower() in found:
            raise UsageError(f"{where}: the key {key!r} is given twice, in different letter case")
        found[key.lower()] = item
    return found


def entries(parent: dict[str, Any], key: str, where: str) -> list[tuple[Any, str]]:
    """Each ``[[key]]`` table, with its place for messages."""
    found = parent.get(key, [])
    if not isinstance(found, list):
        raise UsageError(f"{where}: {key!r} has to be written as [[{key}]] tables")
    return [(entry, f"{where}: {key} {number}") for number, entry in enumerate(found, 1)]


def strings(parent: dict[str, Any], key: str, where: str) -> tuple[str, ...]:
    value = parent.get(key, [])
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, list) or not all(isinstance(item, str) for item in values):
        raise UsageError(f"{where}: {key!r} has to be a string or a list of strings")
    return tuple(item.strip() for item in values)


def text(parent: dict[str, Any], key: str, where: str, purpose: str) -> str:
    value = parent.get(key)
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{where}: {key!r} has to say {purpose}")
    return value.strip()


def listing(entry: dict[str, Any], where: str, purpose: str) -> Listing:
    cases, releases = strings(entry, "cases", where), strings(entry, "torch", where)
    if not cases:
        raise UsageError(f"{where}: 'cases' has to name a clause or a case")
    if max(map(len, cases)) > _LONGEST_PATTERN:
        raise UsageError(f"{where}: 'cases' has an entry of more than {_LONGEST_PATTERN} characters")
    for release in releases:
        if not re.fullmatch(r"\d+\.\d+", release):
            raise UsageError(f"{where}: 'torch' takes releases such as \"2.13\", not {release!r}")
    return Listing(cases, text(entry, "reason", where, purpose), releases)


def listings_by_case(listings: Sequence[L], cases: Collection[Case], release: str, where: str) -> dict[str, L]:
    """The first listing that names each case. A pattern that names none, not even a retired one, is a mistake."""
    retired = [case for clause in dict.fromkeys(case.clause for case in cases) for case in clause.retired_cases()]
    by_name: dict[str, list[str]] = {case.id.lower(): [] for case in retired}
    for case in cases:
        for name in {case.id, case.clause.id}:
            by_name.setdefault(name.lower(), []).append(case.id)
    if sum("*" in pattern for listed in listings for pattern in listed.cases) > _MOST_WILDCARDS:
        raise UsageError(f"{where}: more than {_MOST_WILDCARDS} patterns have a *")
    found: dict[str, L] = {}
    for number, listed in enumerate(listings, 1):
        if listed.releases and release not in listed.releases:
            continue
        for pattern in dict.fromkeys(listed.cases):
            names = list(filter(compiled(pattern).match, by_name)) if "*" in pattern else [pattern.lower()]
            if not names or names[0] not in by_name:
                hint = suggest(pattern, [case.id if "[" in pattern else case.clause.id for case in cases])
                raise UsageError(f"{where} {number}: no clause or case is {pattern!r}{hint}")
            for case_id in (case_id for name in names for case_id in by_name[name]):
                found.setdefault(case_id, listed)
    return found


def suggest(word: str, known: Iterable[str]) -> str:
    spellings = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f"; did you mean {spellings[close[0]]!r}?" if close else ""
