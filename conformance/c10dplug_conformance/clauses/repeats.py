"""Calls that are equal to an earlier one, or nearly so. A backend that keeps a plan for each call must tell which."""

from __future__ import annotations

from typing import Any

from ..kit.arranging import ArrangedCall, Memory, can_alias
from ..kit.call import Call, verify_or_refuse
from ..kit.operations import BASIC_OPS, DATA_OPS, OPERATIONS, REDUCING_OPS, ROOTED_OPS
from ..kit.rank import Rank
from ..model import MUST, clause, grid

_OTHER_FORMS = "managed.all_reduce", "functional.all_reduce_", "functional.all_gather_into_tensor"
_LAYOUTS = [f"{side}_{layout}" for side in ("input", "output") for layout in ("transposed", "conjugate")]
_ALIASINGS = "in_place", "adjacent"
#: Which calls of a series have the change. Each kind comes twice, since a plan may be kept only from its second use.
_SERIES = (False, False, True, True), (True, True, False, False)


def _can_change(op: str, change: str) -> bool:
    if change.endswith("conjugate") and op.startswith("functional"):
        return False  # torch hands the backend a resolved copy, and copies that back before the operation has ended.
    if change in _LAYOUTS:
        return change.partition("_")[0] in OPERATIONS[op].takes
    if change in _ALIASINGS:
        return can_alias(op, change)
    return op in {"dtype": DATA_OPS, "reduction": REDUCING_OPS, "root": ROOTED_OPS}[change]


@clause(
    "VAL-27",
    MUST,
    rule="An operation is right, or refused, after one of the same shape that had another dtype, reduction, root, "
    "strides, conjugate bit or aliasing.",
    why="A backend that keeps a plan for each shape runs the earlier call again, with no error.",
    fix="Put all that a plan depends on into its key. Check for overlap on every call, since addresses change.",
    ranks=2,
    cases=grid(
        _can_change,
        op=(*BASIC_OPS, *_OTHER_FORMS),
        change=("dtype", "reduction", "root", *_LAYOUTS, *_ALIASINGS),
    ),
)
def same_shape(rank: Rank, op: str, change: str) -> None:
    dtype = "complex64" if change.endswith("conjugate") else "float32"
    if dtype == "complex64" and not verify_or_refuse(Call(rank, op, dtype=dtype)):
        return
    for number, series in enumerate(_SERIES):
        # The shape is new to the group, or a plan from an earlier case would be the one that is kept.
        shape, root = (2 + number, 100 + rank.seed % 400), rank.size - 1 - number
        for seed, is_changed in enumerate(series):
            choices: dict[str, Any] = {"dtype": dtype, "shape": shape, "root": root, "seed": seed}
            # A rank that is refused has sent nothing, and its peers may be waiting.
            if not (is_changed and _changed(rank, op, change, choices).attempt()):
                Call(rank, op, **choices).verify_once()


def _changed(rank: Rank, op: str, change: str, choices: dict[str, Any]) -> Call:
    if change in _ALIASINGS:
        return ArrangedCall(rank, op, change, Memory(), Memory(), repeats=False, **choices)
    if change in _LAYOUTS:  # On one rank, since ignoring a layout that all share can give the right result.
        side, _, layout = change.partition("_")
        other: dict[str, Any] = {f"{side}_layout": layout} if rank.index == choices["root"] else {}
    else:
        other = {change: {"dtype": "int32", "reduction": "max", "root": (choices["root"] + 1) % rank.size}[change]}
    return Call(rank, op, **choices | other)
