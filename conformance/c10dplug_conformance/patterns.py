"""How profiles and the table of torch limits name cases and torch releases."""

from __future__ import annotations

import functools
import re

from .model import Case


def matches(pattern: str, case: Case) -> bool:
    """A pattern is a clause id, or a case id in which ``*`` stands for any text. Letter case does not matter."""
    expression = _compile(pattern)
    return bool(expression.fullmatch(case.clause.id) or expression.fullmatch(case.id))


@functools.cache
def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, pattern.split("*"))), re.IGNORECASE)


def release_of(version: str) -> str:
    """``2.13.0+cpu`` is release ``2.13``."""
    return ".".join(version.split(".")[:2])
