"""Finds the clauses: every ``Clause`` defined in a module of the ``clauses`` package."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import zlib
from collections.abc import Mapping

from . import clauses as package
from .model import CORE, Case, Clause, id_order


@functools.cache
def all_clauses() -> tuple[Clause, ...]:
    """In the order in which they run."""
    found: dict[str, Clause] = {}
    for module_info in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        for value in vars(importlib.import_module(module_info.name)).values():
            if isinstance(value, Clause) and found.setdefault(value.id, value) is not value:
                raise ValueError(f"two clauses have the id {value.id}")
    return tuple(sorted(found.values(), key=_turn))


def _turn(clause: Clause) -> tuple[object, ...]:
    """What others rest on comes first. Those that preload come last, since large processes are slower to replace."""
    is_of_values = id_order(clause.id)[0] == id_order(CORE)[0]
    return len(clause.preload), not is_of_values, clause.destructive, id_order(clause.id)


@functools.cache
def all_cases() -> Mapping[str, Case]:
    cases: dict[str, Case] = {}
    for clause in all_clauses():
        for case in clause.cases():
            if cases.setdefault(case.id, case) is not case:
                raise ValueError(f"two cases have the id {case.id}")
    return cases


def quick_sample(cases: list[Case]) -> list[Case]:
    """A fixed few of one clause's cases, which between them have every value of every parameter."""
    limit = cases[0].clause.quick
    shuffled = sorted(cases, key=lambda case: zlib.crc32(case.id.encode()))
    unseen = {item for case in cases for item in _values(case)}
    sample: list[Case] = []
    while (unseen or not sample) and len(sample) != limit:
        sample.append(max(shuffled, key=lambda case: len(unseen.intersection(_values(case)))))
        unseen.difference_update(_values(sample[-1]))
    return sample


def _values(case: Case) -> list[object]:
    crossed = tuple(case.params.get(name) for name in case.clause.crossed)
    return [*case.params.items(), *([crossed] if crossed else [])]
