"""Who says so: the basis of each clause, from ``bases.toml``."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .toml_file import tomllib

#: ``kind`` and ``says``; ``source`` unless the kind is ``project``; and perhaps ``guards``, ``extended`` and
#: ``torch_causes_it``.
Basis = Mapping[str, Any]

KINDS = {
    "documentation": "torch's documentation",
    "test": "one of torch's tests",
    "code": "code in torch that relies on it",
    "project": "this project's own rule",
}
HARMS = {"corruption": "silently wrong data", "crash": "a crash", "hang": "a hang"}


@functools.cache
def all_bases() -> Mapping[str, Basis]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def label(basis: Basis) -> str:
    source = KINDS[basis["kind"]] + (", extended by this project" if basis.get("extended") else "")
    return source + (f", against {HARMS[basis['guards']]}" if "guards" in basis else "")


def describe(basis: Basis) -> str:
    return f"{label(basis)}{' (' + basis['source'] + ')' if 'source' in basis else ''}. {basis['says']}"
