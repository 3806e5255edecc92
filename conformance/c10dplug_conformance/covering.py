"""Extends the covering array in ``clauses/combinations.csv``: ``python -m c10dplug_conformance.covering``.

The rows are stored, and new ones are only appended, so that no release of torch or of covertable changes a case's id.
Run it on torch 2.14 or later, which has all the operations.
"""

from __future__ import annotations

import csv
import itertools
from collections.abc import Callable, Iterator, Mapping

from .clauses.combinations import TABLE, stored_rows
from .kit import oracle
from .kit.arranging import ALIASINGS, can_alias
from .kit.modes import MODES
from .kit.operations import BASIC_OPS, DATA_OPS, OPERATIONS
from .kit.waiting import WAYS, can_wait

Row = Mapping[str, str]

_STRIDED = [f"{side}_{layout}" for side in ("input", "output") for layout in ("transposed", "stepped", "columns")]
#: The first value of each factor is the cheapest, and fills a row that has nothing left to cover there.
FACTORS: dict[str, list[str]] = {
    "op": [str(op) for op in DATA_OPS],
    "form": ["alone", "batched", "uneven"],
    "dtype": ["float32", *sorted({*oracle.COMMON_DTYPES, "int16", "float8_e4m3fn", "complex64"} - {"float32"})],
    "reduction": ["copy", "sum", "min", "max", "product", "avg", "bxor", "premul_sum"],
    "size": ["small", "tiny", "medium", "large"],
    "layout": ["contiguous", *_STRIDED, "one_rank_transposed"],
    "alignment": ["aligned", "input_unaligned", "output_unaligned", "one_rank_unaligned"],
    "aliasing": list(ALIASINGS),
    "group": ["world", "subgroup", "reordered", "pair"],
    "way": list(WAYS),
    "mode": list(MODES),
    "late": ["together", "late_source", "late_receiver", "late_producer"],
    "then": ["more", "overwrite", "destroy", "exit"],
}
#: Every three values of these meet too, since a library picks its algorithm by size.
TRIPLES = (
    ("op", "size", "aliasing"),
    ("op", "size", "group"),
    ("dtype", "size", "alignment"),
    ("dtype", "size", "reduction"),
    ("layout", "size", "way"),
)
_BATCHED = "all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "broadcast", "reduce", "send_recv"


def _has_side(op: str, value: str) -> bool:
    side = value.partition("_")[0]
    return side not in ("input", "output") or side in OPERATIONS[op].takes


def _takes_reduction(op: str, reduction: str) -> bool:
    is_unnamed = reduction == "premul_sum" and op.startswith("functional")  # Those take a name, and no factor.
    return OPERATIONS[op].reduces == (reduction != "copy") and not is_unnamed


_RULES: dict[tuple[str, str], Callable[[str, str], bool]] = {
    ("op", "form"): lambda op, form: {"batched": op in _BATCHED, "uneven": "all_to_all_single" in op}.get(form, True),
    ("op", "reduction"): _takes_reduction,
    ("op", "layout"): _has_side,
    ("op", "alignment"): _has_side,
    ("op", "aliasing"): can_alias,
    ("op", "way"): lambda op, way: way == "blocking" or can_wait(op, way),
    ("op", "then"): lambda op, then: then != "exit" or op in BASIC_OPS,  # Each such row costs new processes.
    ("dtype", "reduction"): lambda dtype, reduction: reduction == "copy" or oracle.is_defined(reduction, dtype),
    # torch cannot close a batch in which a call was refused.
    ("form", "layout"): lambda form, layout: form != "batched" or layout == "contiguous",
    ("form", "alignment"): lambda form, alignment: form != "batched" or alignment == "aligned",
    ("form", "aliasing"): lambda form, aliasing: form == "alone" or aliasing == "separate",
    ("form", "way"): lambda form, way: form != "batched" or way in ("blocking", "wait"),
    # What a rank does next matters only while its data is still on the way.
    ("late", "then"): lambda late, then: then == "more" or late == "late_receiver",
}


def is_allowed(row: Row) -> bool:
    return all(rule(row[one], row[other]) for (one, other), rule in _RULES.items() if one in row and other in row)


def _can_complete(row: Row) -> bool:
    open_factor = next((name for pair in _RULES for name in pair if name not in row), None)
    if open_factor is None or not is_allowed(row):
        return is_allowed(row)
    return any(_can_complete({**row, open_factor: value}) for value in FACTORS[open_factor])


def uncovered(rows: list[Row]) -> Iterator[Row]:
    """The pairs and triples that can meet, and do so in none of the rows."""
    for names in *itertools.combinations(FACTORS, 2), *TRIPLES:
        covered = {tuple(row[name] for name in names) for row in rows}
        for values in itertools.product(*(FACTORS[name] for name in names)):
            if values not in covered and _can_complete(wanted := dict(zip(names, values, strict=True))):
                yield wanted


def extend() -> None:
    import covertable

    rows = stored_rows()
    constraints = [{"operator": "fn", "requires": list(pair), "evaluate": _pair_rule(pair)} for pair in _RULES]
    triples = [{"fields": list(names), "strength": 3} for names in TRIPLES]
    made = covertable.make(
        FACTORS, presets=rows, constraints=constraints, sub_models=triples, criterion=covertable.criteria.simple
    )
    with TABLE.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(FACTORS), lineterminator="\n")
        writer.writeheader()
        writer.writerows([*rows, *(row for row in made if row not in rows)])


def _pair_rule(pair: tuple[str, str]) -> Callable[[Row], bool]:
    return lambda row: _RULES[pair](row[pair[0]], row[pair[1]])


if __name__ == "__main__":
    extend()
