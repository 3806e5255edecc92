"""How profiles and the table of torch limits name cases and torch releases."""

from __future__ import annotations

import fnmatch
import functools
import re

from .model import Case


def matches(pattern: str, case: Case) -> bool:
    """A pattern is a clause id, or a case id in which ``*`` stands for any text. Letter case does not matter."""
    expression = compiled(pattern)
    return bool(expression.match(case.clause.id) or expression.match(case.id))


@functools.cache
def compiled(pattern: str) -> re.Pattern[str]:
    """fnmatch's expressions take linear time, however many stars they have."""
    return re.compile(fnmatch.translate(re.sub(r"[\[?]", r"[\g<0>]", pattern)), re.IGNORECASE)


def release_of(version: str) -> str:
    """``2.13.0+cpu`` is release ``2.13``."""
    return ".".join(version.split(".")[:2])
