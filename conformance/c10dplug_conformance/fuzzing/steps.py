"""A program is a list of steps. Any such list is a valid program, so steps can be dropped and simplified freely."""

from __future__ import annotations

import random
from dataclasses import dataclass

from ..kit.internals import CAN_REORDER_RANKS
from ..target import Target

COLLECTIVES = (
    *("all_reduce", "broadcast", "reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter"),
    *("reduce_scatter_tensor", "all_to_all", "all_to_all_single", "gather", "scatter", "barrier"),
    *("all_reduce_coalesced", "functional.all_reduce"),
)
MESSAGES = "send_recv", "batch_isend_irecv"
_STEPS = 30
_SLOTS = 5


@dataclass(frozen=True)
class Step:
    """The defaults are the simplest values, which shrinking tries."""

    op: str
    #: Global ranks, in the group's order.
    members: tuple[int, ...]
    #: Tells a group from others with the same members. 0 with all ranks in order is the default group.
    group: int = 0
    dtype: str = "float32"
    numel: int = 2
    #: Of the operands in their tensors, in elements.
    offset: int = 0
    reduction: str = "sum"
    #: A rank of the group. A message goes from it to the next.
    root: int = 0
    tag: int = 0
    #: The tensors that it reads and writes. Steps that name the same slot and dtype share one.
    source: int = 0
    target: int = 1
    #: Read what earlier steps left in the source, instead of filling it anew.
    chained: bool = False
    #: "blocking", "wait" or "future".
    way: str = "blocking"
    #: How many later steps are issued before it is waited for.
    lag: int = 0
    #: A global rank that pauses first, or -1.
    late: int = -1
    #: Destroy its group afterwards, unless that is the default group.
    destroys: bool = False


def draw_program(seed: int, target: Target) -> list[Step]:
    draw, everyone = random.Random(seed), tuple(range(target.world_size))
    groups = [everyone, everyone]
    for _ in range(2):
        drawn = draw.sample(everyone, draw.randint(1 if draw.random() < 0.2 else 2, len(everyone)))
        groups.append(tuple(drawn if CAN_REORDER_RANKS else sorted(drawn)))
    # Each program dwells on a few operations and sizes, so that what they leave behind meets the next of their kind.
    ops = draw.sample(COLLECTIVES, draw.randint(2, 6)) + list(MESSAGES if "p2p" in target.capabilities else ())
    largest = max(1, 2**22 // len(everyone) ** 2)  # A rank's model holds what each rank has for each.
    sizes = [0, *(min(largest, int(2 ** draw.uniform(0, most))) for most in (4, 4, 10, 10, 13, 16))]
    steps = []
    for _ in range(_STEPS):
        number = draw.randrange(len(groups))
        members = groups[number]
        op = draw.choice([op for op in ops if op in COLLECTIVES or len(members) > 1])
        source, target_slot = draw.sample(range(_SLOTS), 2)
        has_future = op in ("all_reduce", "broadcast", "all_gather_into_tensor")
        steps.append(
            Step(
                op=op,
                members=members,
                group=number if number > 1 else 0,
                dtype=draw.choice(("float32", "int64")),
                numel=draw.choice(sizes),
                offset=draw.choice((0, 0, 1, 3, 16)),
                reduction=draw.choice(("sum", "sum", "min", "max")),
                root=draw.randrange(len(members)),
                tag=draw.choice((0, 1, 77)) if "tags" in target.capabilities else 0,
                source=source,
                target=target_slot,
                chained=draw.random() < 0.5,
                way=draw.choice(("blocking", "wait", "future" if has_future else "wait")),
                lag=draw.choice((0, 1, 2, 5)),
                late=draw.choice(everyone) if draw.random() < 0.15 else -1,
                destroys=draw.random() < 0.04,
            )
        )
    return steps
