"""Calls of every kind, drawn at random. They show which mutants exist, whether or not the suite reaches them."""

from __future__ import annotations

import contextlib
import random

from c10dplug_conformance.kit import oracle
from c10dplug_conformance.kit.call import Call
from c10dplug_conformance.kit.operations import EAGER_OPS
from c10dplug_conformance.kit.rank import Rank

_CALLS = 1200


def sweep(rank: Rank, excluded: list[str]) -> None:
    draw, ops = random.Random(0), [op for op in rank.claimed(EAGER_OPS) if op not in excluded]
    for _ in range(_CALLS):
        op, dtype, blocks = draw.choice(ops), draw.choice(oracle.DTYPES), draw.random() < 0.5
        reduction = draw.choice([each for each in oracle.REDUCTIONS if oracle.is_defined(each, dtype)])
        rows = int(2 ** draw.uniform(0, 19 if draw.random() < 0.15 else 12))
        layouts = {side: draw.choice(("contiguous", "contiguous", "stepped")) for side in ("input", "output")}
        if (group := rank.subgroup(draw.randint(op.ranks, rank.size))) is not None:
            choices = {"input_layout": layouts["input"], "output_layout": layouts["output"]}
            call = Call(rank, op, group=group, dtype=dtype, reduction=reduction, shape=(rows, 2), **choices)  # type: ignore[arg-type]
            with contextlib.suppress(RuntimeError):  # The raw backend refuses many.
                call.run() if blocks else call.wait(call.start())
