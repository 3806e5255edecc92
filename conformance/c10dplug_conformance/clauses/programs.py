"""Whole programs, drawn at random."""

from __future__ import annotations

import linecache
from collections.abc import Callable
from typing import Any

from ..fuzzing.script import write_script
from ..fuzzing.shrinking import shrink
from ..fuzzing.steps import draw_program
from ..kit.rank import AbandonedError, Rank
from ..model import MUST, Choice, Params, clause, grid
from ..target import Target

_FILE = "<the program>"


def _shortest_script(params: Params, target: Target, fails: Callable[[Params], bool]) -> str:
    """Empty if the program does not fail by itself."""
    drawn = draw_program(int(params["program"]), target)
    if not fails({}):
        return ""
    steps = shrink(drawn, lambda steps: fails({"script": write_script(steps, target)}), target.world_size)
    return write_script(steps, target)


@clause(
    "COMB-3",
    MUST,
    rule="A program of mixed operations on several groups, with waits put off and results passed on, gives the values "
    "of local arithmetic.",
    why="A fault can need what came before it: a buffer that another size left behind, or another group's call.",
    fix="Run the script that comes with the failure. It is the shortest program that was found to fail.",
    ranks=2,
    cases=grid(program=[Choice(str(seed), large=seed >= 24) for seed in range(400)]),
    quick=2,
    shrink=_shortest_script,
)
def random_program(rank: Rank, program: str, script: str | None = None) -> None:
    script = script or write_script(draw_program(int(program), rank.target), rank.target)
    linecache.cache[_FILE] = len(script), None, script.splitlines(keepends=True), _FILE
    names: dict[str, Any] = {"__name__": "program"}
    exec(compile(script, _FILE, "exec"), names)
    try:
        names["program"](rank.index, rank.device)
    except AssertionError as error:
        rank.expect(False, str(error).partition(" is wrong")[0], "the values of its model", error)
        raise AbandonedError from None
