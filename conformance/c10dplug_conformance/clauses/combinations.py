"""Many conditions at once. In the rows of ``combinations.csv``, every two that can meet do; see ``covering.py``."""

from __future__ import annotations

import csv
import functools
import random
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..kit import internals, oracle
from ..kit.arranging import ArrangedCall, Memory
from ..kit.call import Call, expect_usable, verify_or_refuse
from ..kit.modes import MODES, making_tensors
from ..kit.operations import OPERATIONS, ROOTED_OPS
from ..kit.rank import Rank
from ..kit.streams import produce_late
from ..kit.waiting import complete, stay_away
from ..model import MUST, Choice, Params, clause

TABLE = Path(__file__).with_suffix(".csv")

#: The bytes of one rank's share.
_SIZES = {"tiny": (4, 16), "small": (100, 2000), "medium": (8000, 60_000), "large": (270_000, 330_000)}
#: How long a late receiver waits to hear that its sender has finished, and then for it to take its next step.
_SENDER_SECONDS = 0.01
_NEXT_STEP_SECONDS = {"more": 0, "overwrite": 0, "destroy": 0.05, "exit": 0.5}
_FIX = "Find the two conditions that the failing cases share: the fault is on the path that both select."


def stored_rows() -> list[Mapping[str, str]]:
    with TABLE.open(newline="") as file:
        return list(csv.DictReader(file))


def _cases(leaves: bool) -> list[Params]:
    rows = (row for row in stored_rows() if row["op"] in OPERATIONS and (row["then"] == "exit") == leaves)
    return [{**row, "op": OPERATIONS[row["op"]].name, "late": _late(row["late"])} for row in rows]


def _late(name: str) -> Choice:
    return Choice(name, ["stream-order"] if name == "late_producer" else [])


@clause(
    "COMB-1",
    MUST,
    rule="Every operation is right, or cleanly refused, however its form, dtype, reduction, size, layout, alignment, "
    "aliasing, group, way of waiting and mode combine, and whatever its rank does next.",
    why="Libraries pick a path by several of these at once, so a fault can hide where two meet.",
    fix=_FIX,
    ranks=2,
    cases=_cases(leaves=False),
)
def combined(rank: Rank, **row: str) -> None:
    _check(rank, row)


@clause(
    "COMB-2",
    MUST,
    rule="An operation that has been waited for reaches its peers, also if its process exits straight afterwards.",
    why="A library that returns once it has buffered a message loses it, and the receiver hangs.",
    fix="Flush what is buffered when the process exits. A peer that has left in order is no error.",
    ranks=2,
    cases=_cases(leaves=True),
    quick=1,
    destructive=True,
)
def then_exit(rank: Rank, **row: str) -> None:
    _check(rank, row)
    rank.leaves = True


def _check(rank: Rank, row: Mapping[str, str]) -> None:
    members = _members(rank, row["group"])
    group = rank.make_group(members) if row["then"] == "destroy" else rank.lasting_group(members)
    if group is None:
        return
    op, draw = row["op"], random.Random(rank.seed)
    choices: dict[str, Any] = {"group": group, "root": draw.randrange(len(members)) if op in ROOTED_OPS else None}
    choices["uneven"] = row["form"] == "uneven"
    choices |= _supported_arithmetic(rank, row, choices)
    columns, itemsize = draw.randrange(2, 6), getattr(torch, choices["dtype"]).itemsize
    choices["shape"] = max(2, draw.randrange(*_SIZES[row["size"]]) // itemsize // columns), columns
    call, was_accepted = _attempt_in_turn(rank, row, choices)
    if row["then"] == "overwrite":
        with making_tensors(row["mode"]):
            for buffer in call.inputs + call.outputs:
                buffer.tensor.zero_()
    rank.post("finished")
    if row["then"] == "more" and row["size"] in ("tiny", "small") and was_accepted:
        with making_tensors(row["mode"]):
            repeat = call.again()
        repeat.check(_finish(repeat, {**row, "late": "together"}))
    if row["then"] == "destroy":
        dist.destroy_process_group(group)
    elif row["then"] != "exit":
        expect_usable(rank, group)


def _members(rank: Rank, group: str) -> list[int]:
    everyone = list(range(rank.size))
    if group == "reordered" and internals.CAN_REORDER_RANKS:
        return [*everyone[1:], 0]
    return {"world": everyone, "pair": [0, rank.size - 1]}.get(group, everyone[-max(2, rank.size - 1) :])


def _supported_arithmetic(rank: Rank, row: Mapping[str, str], choices: Mapping[str, Any]) -> dict[str, str]:
    """The row's dtype and reduction. What is refused gives way to the core's, so that the rest of the row counts."""
    dtype, reduction = row["dtype"], row["reduction"].replace("copy", "sum")
    for wish in dict.fromkeys([(dtype, reduction), (dtype, "sum"), ("float32", reduction)]):
        arithmetic: dict[str, Any] = {"dtype": wish[0], "reduction": wish[1]}
        if oracle.is_core(*wish):
            return arithmetic
        if not oracle.is_defined(wish[1], wish[0]):
            continue
        if verify_or_refuse(Call(rank, row["op"], **choices, **arithmetic), once=True):
            return arithmetic
    return {"dtype": "float32", "reduction": "sum"}


def _attempt_in_turn(rank: Rank, row: Mapping[str, str], choices: Mapping[str, Any]) -> tuple[Call, bool]:
    """A rank that is refused has sent nothing, and its peers are waiting. So it tries again with plainer memory."""
    me = dist.get_rank(choices["group"])
    is_the_one = me == (choices["group"].size() - 1 if choices["root"] is None else choices["root"])

    def memory(side: str) -> Memory:
        (layout_of, _, layout), (alignment_of, _, _) = (row[name].rpartition("_") for name in ("layout", "alignment"))
        here = (side, "one_rank") if is_the_one else (side,)
        return Memory(layout if layout_of in here else "contiguous", alignment_of in here)

    wishes = memory("input"), memory("output")
    dense = Memory(unaligned=wishes[0].unaligned), Memory(unaligned=wishes[1].unaligned)
    plain = "separate", Memory(), Memory()
    for arrangement in dict.fromkeys([(row["aliasing"], *wishes), (row["aliasing"], *dense), plain]):
        with making_tensors(row["mode"]):
            call = ArrangedCall(rank, row["op"], *arrangement, repeats=row["aliasing"] == "repeated_input", **choices)
        finish = functools.partial(_finish, call, row)
        if arrangement == plain and oracle.is_core(choices["dtype"], choices["reduction"]):
            call.check(finish())
            return call, True
        if call.attempt(finish):
            return call, True
    if row["form"] != "batched":  # A dtype or a size may be refused, but not a mode or a way of waiting.
        error = rank.notes["refused"]
        is_refused = not Call(rank, row["op"], **choices).attempt()
        rank.expect(is_refused, f"{row['op']}, which works as a blocking call in no special mode", "no error", error)
    expect_usable(rank, call.group)  # Or else it was a failure, and no refusal.
    return call, False


def _finish(call: Call, row: Mapping[str, str]) -> list[torch.Tensor]:
    rank, is_batched = call.rank, row["form"] == "batched" and "coalescing" in call.rank.capabilities
    siblings = [_sibling_of(call)] if is_batched and (call.inputs or call.outputs) else []
    if call.me == (call.receiver if row["late"] == "late_receiver" else call.awaited) and row["late"] != "together":
        _be_late(call, row, siblings)
    with MODES[row["mode"]](rank.device):
        if not siblings:
            return complete(call, row["way"], functools.partial(rank.post, "waiting"))
        rank.post("waiting")
        with internals.coalescing_manager(call.group, rank.device, row["way"] == "wait") as manager:
            for member in *siblings, call:
                member.join_batch()
        manager.wait()
    snapshot = call.snapshot()
    siblings[0].check()
    return snapshot


def _sibling_of(call: Call) -> Call:
    dtype = str(call.dtype).removeprefix("torch.")
    return Call(call.rank, call.name, group=call.group, dtype=dtype, reduction=call.reduction, root=call.root, seed=1)


def _be_late(call: Call, row: Mapping[str, str], siblings: list[Call]) -> None:
    stay_away(call, "waiting")
    if row["late"] == "late_producer":
        with making_tensors(row["mode"]):
            produce_late(call, *siblings)
    elif row["late"] == "late_receiver" and call.rank.has_posted(
        [call.members[call.awaited]], "finished", _SENDER_SECONDS
    ):
        time.sleep(_NEXT_STEP_SECONDS[row["then"]])
