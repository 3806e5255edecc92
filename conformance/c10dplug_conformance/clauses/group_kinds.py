"""Every form of every operation, in every kind of group."""

from __future__ import annotations

import datetime

import torch.distributed as dist

from ..kit import internals, oracle
from ..kit.call import Call, expect_usable, verify_or_refuse
from ..kit.operations import DATA_OPS
from ..kit.rank import Rank
from ..model import MUST, Choice, clause, grid

#: A dtype, a reduction, and the elements of a rank's share: a few, or just too many for 16 KiB or for 128 KiB.
_NUMBERS = {
    "float32_sum": ("float32", "sum", 15),
    "int64_max": ("int64", "max", 2049),
    "float32_avg": ("float32", "avg", 32_769),
    "bfloat16_avg": ("bfloat16", "avg", 8193),
}
_ODD_NAME = "tp:0/a b.c-\N{GREEK SMALL LETTER ALPHA}" + "x" * 300


def _verify_every_form(rank: Rank, group: dist.ProcessGroup, numbers: str) -> None:
    dtype, reduction, numel = _NUMBERS[numbers]
    for seed, op in enumerate(op for op in rank.claimed(DATA_OPS) if op.ranks <= group.size()):
        call = Call(rank, op, group=group, dtype=dtype, reduction=reduction, shape=(numel,), seed=seed, uneven="filled")
        if oracle.is_core(dtype, reduction):
            call.verify()
        else:
            verify_or_refuse(call)


@clause(
    "GRP-13",
    MUST,
    rule="In a group of one, and in one with other numbering, every form is right in the core, and outside it is right "
    "or refused.",
    why="A group of one has code of its own. In one library its AVG left the last elements unwritten, above 16 KiB.",
    fix="With one rank, still write every element of the output. Roots and peers are ranks of the group.",
    cases=grid(group=("one", Choice("renumbered", ranks=2)), numbers=_NUMBERS),
    quick=2,
    deadline=120,
)
def small_and_renumbered(rank: Rank, group: str, numbers: str) -> None:
    if (chosen := rank.subgroup(1) if group == "one" else rank.renumbered()) is not None:
        _verify_every_form(rank, chosen, numbers)


@clause(
    "GRP-14",
    MUST,
    rule="Every form is right in a group however it was made and whatever its name, also in a process that has "
    "destroyed a default group before.",
    why="Names end up in paths and keys, and what a first life has left behind has crashed a split in the second.",
    fix="Take a name as any text. Keep nothing of a group in the process once it is destroyed.",
    ranks=2,
    cases=grid(made_by=("new_group", "name", Choice("split", ["split"])), life=("first", "second"))[1:],
    bare=True,
    quick=1,
    deadline=120,
)
def however_made(rank: Rank, made_by: str, life: str) -> None:
    is_bound = made_by == "split" and rank.device.type != "cpu"
    if life == "second":
        rank.init_process_group()
        expect_usable(rank, rank.make_group(range(rank.size)))
        rank.meet()
        dist.destroy_process_group()
    rank.init_process_group(device_id=rank.device if is_bound else None)
    everyone = list(range(rank.size))
    if made_by == "new_group":
        group = rank.new_world()
    elif made_by == "name":
        rank.keep(store := rank.new_store())
        place = store, rank.index, rank.size, datetime.timedelta(minutes=10)
        group = internals.group_from_store(rank.backend, _ODD_NAME, *place, rank.group_options().get("pg_options"))
    else:
        with rank.promptly("splitting the world", seconds=15):
            group = dist.split_group(split_ranks=[everyone]) if is_bound else internals.listed_split(everyone)
    for each in group, rank.world:
        _verify_every_form(rank, each, "float32_sum")
    rank.meet()
