"""Keeps one cause of hanging from costing a deadline in each of hundreds of cases."""

from __future__ import annotations

import itertools
from collections import Counter

from .families import family_of
from .kit.rank import PATIENCE
from .model import MUST, Case
from .report import Outcome, Result

Trait = tuple[tuple[str, str], ...]

_ENOUGH = 2


class Hangs:
    """A trait is one or two of a case's conditions. One is suspect once it has hung twice and never passed."""

    def __init__(self, time_scale: float) -> None:
        self._patience = PATIENCE * time_scale
        self._hung: Counter[Trait] = Counter()
        self._passed: set[Trait] = set()
        #: The MUST cases that have hung since one last passed.
        self.in_a_row = 0

    def note(self, result: Result) -> None:
        if result.outcome is Outcome.PASSED:
            self._passed.update(_traits(result.case))
            self.in_a_row = 0
        elif result.outcome is Outcome.FAILED and self._has_waited(result):
            is_must = result.case.clause.level is MUST
            self.in_a_row += is_must
            # A SHOULD decides no verdict, so it may spare only cases of its own clause.
            self._hung.update(trait for trait in _traits(result.case) if is_must or trait[0][0] == "clause")

    def _has_waited(self, result: Result) -> bool:
        """A check that gives up on something by itself reports a mismatch."""
        is_slow = result.waited >= self._patience and not result.case.clause.preload
        return is_slow or any(failure.kind == "hang" for failure in result.failures)

    def reason_to_skip(self, case: Case) -> str | None:
        for trait in _traits(case) if self._hung else ():
            if self._hung[trait] >= _ENOUGH and trait not in self._passed:
                return f"other cases with {' and '.join(map(' '.join, trait))} hang"
        return None


def _traits(case: Case) -> list[Trait]:
    conditions = [("clause", case.clause.id)]
    for name, value in case.params.items():
        conditions.append((name, (family_of(value) or value) if name == "op" else str(value)))
    return [*((each,) for each in conditions), *itertools.combinations(conditions, 2)]
