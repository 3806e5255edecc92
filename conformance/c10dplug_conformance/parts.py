"""Dealing the cases of a run out to parts, which ``formats/merging.py`` puts together again."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Sequence

from .model import Case


def deal(cases: Sequence[Case], count: int, runs: Callable[[Case], bool]) -> dict[str, int]:
    """The part of each case, from 1. It depends on no timing, so every part arrives at the same answer.

    Cases of one clause cost about the same, so each clause goes round the parts. So do, across clauses, the dear
    cases that need new ranks. A clause is shuffled first, or a parameter with ``count`` values would pick the part.
    """
    position = {clause: index for index, clause in enumerate(dict.fromkeys(case.clause for case in cases))}
    dealt: Counter[tuple[bool, bool, bool]] = Counter()
    parts = {}
    for case in sorted(cases, key=lambda case: (position[case.clause], zlib.crc32(case.id.encode()))):
        cost = runs(case), case.clause.destructive, bool(case.clause.preload)
        parts[case.id] = dealt[cost] % count + 1
        dealt[cost] += 1
    return parts
