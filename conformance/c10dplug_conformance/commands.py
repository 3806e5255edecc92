"""The commands in a report, as a user would type them."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from .variables import without_secrets

_MOST_LINES = 4


@dataclass(frozen=True)
class Start:
    """What goes before the command on one of the hosts that all have to run it."""

    host: str
    words: tuple[str, ...]


def spell(words: Sequence[str], starts: Sequence[Start] = ()) -> str:
    """With ``starts`` it has a line for each host."""
    if not starts:
        return without_secrets(shlex.join(map(without_secrets, words)))  # A name and its value may be two words.
    lines = [f"{spell([*start.words, *words])}  # on {start.host}" for start in starts[:_MOST_LINES]]
    if more := len(starts) - len(lines):
        lines.append(f"# and likewise on {more} more")
    return "\n".join(lines)
