"""Clauses, which are the rules of the specification, and cases, which are a clause with parameters."""

from __future__ import annotations

import enum
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .capabilities import CAPABILITIES
from .target import Target

Params = Mapping[str, Any]
#: Takes a failed case's parameters, the target, and a function that runs the check with more parameters and says
#: whether it fails again. Returns a script that shows the failure.
Shrinker = Callable[[Params, Target, Callable[[Params], bool]], str]


class Level(enum.Enum):
    MUST = "MUST"
    SHOULD = "SHOULD"


MUST, SHOULD = Level.MUST, Level.SHOULD
#: The clause that every operation is right in its plainest form. Most others rest on it.
CORE = "VAL-1"
_LARGE_SECONDS = 900
#: The capabilities whose cases make a group fail.
_OF_FAILURES = frozenset({"abort", "errors", "reconfigure", "shrink"})


class Choice(str):
    """A parameter value that asks more of the backend, the world size or the machine than its clause does."""

    needs: frozenset[str]
    ranks: int
    large: bool

    def __new__(cls, name: str, needs: Iterable[str] = (), ranks: int = 1, large: bool = False) -> Choice:
        choice = super().__new__(cls, name)
        choice.needs, choice.ranks, choice.large = frozenset(needs), ranks, large
        return choice


@dataclass(frozen=True, eq=False)
class Clause:
    """One rule and the code that checks it. See ``clause`` for the fields."""

    id: str
    level: Level
    rule: str
    why: str
    fix: str
    check: Callable[..., None]
    needs: frozenset[str]
    ranks: int
    variants: tuple[Params, ...]
    quick: int | None
    crossed: tuple[str, ...]
    deadline: float
    preload: tuple[str, ...]
    destructive: bool
    bare: bool
    exits: bool
    fatal: bool
    large: bool
    shrink: Shrinker | None

    def cases(self) -> list[Case]:
        return [Case(self, params) for params in self.variants]


@dataclass(frozen=True, eq=False)
class Case:
    clause: Clause
    params: Params

    @functools.cached_property
    def id(self) -> str:
        words = [value if isinstance(value, str) else f"{name}{value}" for name, value in self.params.items()]
        return f"{self.clause.id}[{'-'.join(words)}]" if words else self.clause.id

    @property
    def needs(self) -> frozenset[str]:
        return self.clause.needs.union(*(choice.needs for choice in self._choices()))

    @property
    def handles_failures(self) -> bool:
        """Its ranks expect to outlive a failure. Those of any other case have a backend's default settings."""
        return bool(self.needs & _OF_FAILURES) and not self.clause.fatal

    @property
    def ranks(self) -> int:
        """The smallest world that can run this case."""
        return max(self.clause.ranks, self.params.get("ranks", 1), *(choice.ranks for choice in self._choices()))

    @property
    def large(self) -> bool:
        return self.clause.large or any(choice.large for choice in self._choices())

    @property
    def deadline(self) -> float:
        return _LARGE_SECONDS if self.large and not self.clause.shrink else self.clause.deadline

    def _choices(self) -> list[Choice]:
        return [value for value in self.params.values() if isinstance(value, Choice)]


def clause(
    id: str,
    level: Level,
    *,
    rule: str,
    why: str,
    fix: str,
    needs: Iterable[str] = (),
    ranks: int = 1,
    cases: Iterable[Params] = ({},),
    quick: int | None = None,
    crossed: Sequence[str] = (),
    deadline: float = 30,
    preload: Sequence[str] = (),
    destructive: bool = False,
    bare: bool = False,
    exits: bool = False,
    fatal: bool = False,
    large: bool = False,
    shrink: Shrinker | None = None,
) -> Callable[[Callable[..., None]], Clause]:
    """Turn ``check(rank, **params)``, which every rank runs, into a clause.

    :param id: permanent, such as ``REG-3``.
    :param rule: one sentence. ``why`` says what breaks without it, and ``fix`` what to change in a backend that fails.
    :param needs: the capabilities without which the clause does not apply.
    :param ranks: the smallest world that can show the rule. A parameter named ``ranks`` raises it for one case.
    :param cases: the parameters of each case, as strings and integers. See ``grid`` and ``Choice``.
    :param quick: the most cases that ``--quick`` runs. By default it runs every value of every parameter once.
    :param crossed: parameters whose values ``--quick`` also runs in every combination that a case has.
    :param deadline: seconds after its start, or ``rank.made_progress``, at which a case counts as hung.
    :param preload: slow modules of torch that the check imports, so that one import can serve all ranks.
    :param destructive: the ranks are unfit for another case afterwards, unless it says ``rank.will_break``.
    :param bare: the check gets new processes with no default group, and calls ``rank.init_process_group``.
    :param exits: after the check each process leaves through the interpreter's shutdown, and its status has to be 0.
    :param fatal: the check provokes a failure that it does not offer to handle, so the backend may end its ranks.
    :param large: it needs much memory or time, and runs only with ``--large``.
    :param shrink: turns a failure into a script.
    """
    if not re.fullmatch(r"[A-Z][A-Z0-9]*-[1-9][0-9]*", id):
        raise ValueError(f"clause id {id!r} does not look like REG-3")

    def define(check: Callable[..., None]) -> Clause:
        defined = Clause(
            id=id,
            level=level,
            rule=rule,
            why=why,
            fix=fix,
            check=check,
            needs=frozenset(needs),
            ranks=ranks,
            variants=tuple(cases),
            quick=quick,
            crossed=tuple(crossed),
            deadline=deadline,
            preload=tuple(preload),
            destructive=destructive or bare or exits or fatal,
            bare=bare,
            exits=exits,
            fatal=fatal,
            large=large,
            shrink=shrink,
        )
        for case in defined.cases():
            if unknown := case.needs - CAPABILITIES.keys():
                raise ValueError(f"{case.id} needs unknown capabilities: {', '.join(sorted(unknown))}")
        return defined

    return define


def id_order(clause_id: str) -> tuple[str, int]:
    section, number = clause_id.split("-")
    return section, int(number)


def grid(where: Callable[..., bool] | None = None, /, **axes: Iterable[Any]) -> list[Params]:
    """Every combination of the axes that ``where(**params)`` accepts."""
    combinations = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return [params for params in combinations if where is None or where(**params)]
