"""Reading the TOML files that people write for the suite, with errors that name the place."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .errors import UsageError
from .model import Case
from .patterns import compiled

if sys.version_info >= (3, 11):
    import tomllib as tomllib
else:
    import tomli as tomllib

#: A JSON schema. Its ``title`` says, in an error, what was expected.
Schema = dict[str, Any]

TEXT: Schema = {"title": "a text", "type": "string", "pattern": r"\S"}
_RELEASE: Schema = {"title": 'a release in quotes, such as "2.13"', "type": "string", "pattern": r"^\d+\.\d+$"}


@dataclass(frozen=True)
class Listing:
    """A table that names cases, and gives a reason."""

    cases: tuple[str, ...]
    reason: str
    #: The torch releases on which it holds; all of them if empty.
    releases: tuple[str, ...] = ()


L = TypeVar("L", bound=Listing)


def table_of(keys: dict[str, Schema], required: Sequence[str] = ()) -> Schema:
    return {"type": "object", "properties": keys, "propertyNames": {"enum": list(keys)}, "required": list(required)}


def list_of(item: Schema, least: int = 0) -> Schema:
    """One item may stand for a list of one."""
    return {"if": {"type": "array"}, "then": {"items": item, "minItems": least}, "else": item}


def listings_of(**more_keys: Schema) -> Schema:
    keys = {"cases": list_of(TEXT, least=1), "reason": TEXT, "torch": list_of(_RELEASE), **more_keys}
    return {"title": "tables in [[double brackets]]", "type": "array", "items": table_of(keys, ["cases", "reason"])}


def read(path: Path, kind: str, schema: Schema) -> dict[str, Any]:
    import jsonschema  # Slow to import, and most runs read no such file.

    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read the {kind} {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {error}") from None
    for mistake in jsonschema.Draft202012Validator(schema).iter_errors(document):
        place = "".join(f" {step + 1}" if isinstance(step, int) else f": {step}" for step in mistake.absolute_path)
        broken: Any = mistake.schema
        problem = f"expected {broken['title']}, not {mistake.instance!r}" if "title" in broken else mistake.message
        raise UsageError(f"{path}{place}: {problem:.200}")
    return document


def strings(table: dict[str, Any], key: str) -> tuple[str, ...]:
    value = table.get(key, [])
    return tuple(item.strip() for item in ([value] if isinstance(value, str) else value))


def listing(table: dict[str, Any]) -> Listing:
    return Listing(strings(table, "cases"), table["reason"].strip(), strings(table, "torch"))


def listings_by_case(listings: Sequence[L], cases: Collection[Case], release: str, where: str) -> dict[str, L]:
    """The first listing that names each case. A pattern that names none is a mistake."""
    by_name: dict[str, list[str]] = {}
    for case in cases:
        for name in {case.id, case.clause.id}:
            by_name.setdefault(name.lower(), []).append(case.id)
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
