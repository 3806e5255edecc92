"""Makes a failing program as short and as plain as it can be while it still fails."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from .steps import Step

Fails = Callable[[list[Step]], bool]


def shrink(steps: list[Step], fails: Fails, world_size: int) -> list[Step]:
    """``fails`` may say False for every program once it has run out of time."""
    while (shorter := _simplify(_drop_steps(steps, fails), fails, world_size)) != steps:
        steps = shorter
    return steps


def _drop_steps(steps: list[Step], fails: Fails) -> list[Step]:
    length = len(steps) // 2
    while length:
        for end in range(len(steps), 0, -length):
            if (rest := steps[: max(0, end - length)] + steps[end:]) and rest != steps and fails(rest):
                steps = rest
        length //= 2
    return steps


def _simplify(steps: list[Step], fails: Fails, world_size: int) -> list[Step]:
    for index in range(len(steps)):
        for change in _changes(world_size):
            tried = [*steps[:index], dataclasses.replace(steps[index], **change), *steps[index + 1 :]]
            if tried != steps and fails(tried):
                steps = tried
    return steps


def _changes(world_size: int) -> Iterator[dict[str, Any]]:
    yield {"members": tuple(range(world_size)), "group": 0}
    yield {"source": 0, "target": 1}
    for field in dataclasses.fields(Step):
        if field.name not in ("op", "members", "group", "source", "target"):
            yield {field.name: field.default}
