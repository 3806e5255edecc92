"""Ranks that make different calls."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
from typing import Any

from ..kit.call import Call, verify_or_refuse
from ..kit.failing import await_failure, call_to_break
from ..kit.rank import Rank
from ..model import MUST, clause, grid

#: What the last rank calls, and what the others do. Messages have the same size on all, or a library would notice.
_PROGRAMS: dict[str, tuple[list[dict[str, Any]], list[dict[str, Any]]]] = {
    "swapped": ([{"op": "broadcast"}, {"op": "all_reduce"}], [{"op": "all_reduce"}, {"op": "broadcast"}]),
    "other_kind": ([{"op": "all_gather_into_tensor"}], [{"op": "reduce_scatter_tensor"}]),
    "empty": ([{"op": "all_reduce", "shape": (0,)}, {"op": "all_reduce"}], [{"op": "all_reduce"}]),
    "reduction": ([{"op": "all_reduce", "reduction": "avg"}], [{"op": "all_reduce"}]),
    "dtype": ([{"op": "all_reduce", "dtype": "int32"}], [{"op": "all_reduce"}]),
}
#: Ranks that have not returned by then have noticed too, in their way. A correct backend passes with any value.
_STUCK_SECONDS = 3


@clause(
    "ERR-13",
    MUST,
    rule="Ranks that disagree do not all return as if nothing were wrong: on the order of two collectives, on their "
    "kind, reduction or dtype, or on whether a tensor is empty.",
    why="A branch that one rank takes is the commonest mistake of all, and the ranks would swap unrelated data.",
    fix="Send a description of the call with its data, and compare. Let an empty tensor take its turn like any other.",
    needs=["agreement"],
    ranks=2,
    cases=grid(about=_PROGRAMS) + grid(about=("swapped", "reduction"), call_is=("repeated",)),
    quick=1,
    destructive=True,
)
def noticed(rank: Rank, about: str, call_is: str = "new") -> None:
    group = call_to_break(rank, "all_reduce", "blocking").group
    if call_is == "repeated":
        for arguments in itertools.chain(*_PROGRAMS[about]):
            verify_or_refuse(Call(rank, group=group, **arguments))
    calls = [Call(rank, group=group, **arguments) for arguments in _PROGRAMS[about][not rank.is_last]]

    def run() -> bool:
        with contextlib.suppress(RuntimeError, ValueError):
            for call in calls:
                call.run()
            await_failure(rank, group)
            return True
        return False

    rank.meet()
    running = rank.in_thread(run)
    has_returned = False
    with contextlib.suppress(concurrent.futures.TimeoutError):
        has_returned = running.result(rank.scaled(_STUCK_SECONDS))
    rank.expect(not all(rank.exchange(has_returned)), "which ranks' calls returned with no error", "not all", "all")
