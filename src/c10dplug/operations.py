"""The operations that move data, one row each."""

from __future__ import annotations

import enum
import inspect
from typing import NamedTuple

from c10dplug.hookspec import GroupHooks


class Kind(enum.Enum):
    COLLECTIVE = enum.auto()
    UNEVEN = enum.auto()  # A form of a collective, for which a plugin may have a hook of its own.
    MESSAGE = enum.auto()


class Row(NamedTuple):
    kind: Kind
    parameters: tuple[str, ...]


def _row(name: str, kind: Kind) -> tuple[str, Row]:
    return name, Row(kind, tuple(inspect.signature(getattr(GroupHooks, name)).parameters)[1:])


OPERATIONS = dict(
    [
        _row("all_reduce", Kind.COLLECTIVE),
        _row("broadcast", Kind.COLLECTIVE),
        _row("reduce", Kind.COLLECTIVE),
        _row("all_gather", Kind.COLLECTIVE),
        _row("reduce_scatter", Kind.COLLECTIVE),
        _row("all_to_all", Kind.COLLECTIVE),
        _row("gather", Kind.COLLECTIVE),
        _row("scatter", Kind.COLLECTIVE),
        _row("barrier", Kind.COLLECTIVE),
        _row("all_gather_uneven", Kind.UNEVEN),
        _row("reduce_scatter_uneven", Kind.UNEVEN),
        _row("send", Kind.MESSAGE),
        _row("recv", Kind.MESSAGE),
    ]
)
COLLECTIVES = tuple(name for name, row in OPERATIONS.items() if row.kind is Kind.COLLECTIVE)
