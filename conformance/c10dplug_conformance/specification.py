"""The clauses as text. ``python -m c10dplug_conformance.specification`` prints docs/reference/clauses.md."""

from __future__ import annotations

import difflib
import itertools
import textwrap
from collections.abc import Iterable

from . import bases
from .capabilities import CAPABILITIES
from .catalog import all_clauses
from .errors import UsageError
from .formats.comparison import markdown_text
from .model import Clause, id_order
from .uses import PLAIN, USES

_SECTIONS = {
    "VAL": "Values",
    "LAY": "Memory layouts",
    "ARG": "Bad arguments",
    "NUM": "Numerics",
    "LIM": "Limits",
    "COMB": "Combinations",
    "OBJ": "Objects",
    "WORK": "Works and futures",
    "REG": "wait_tensor and the work registry",
    "LIFE": "Tensor lifetime",
    "HOOK": "Completion hooks",
    "P2P": "Point to point",
    "COAL": "Coalescing",
    "CONC": "Concurrency",
    "PROC": "The process",
    "GRP": "Groups",
    "MIX": "Mixed groups",
    "STORE": "Stores",
    "END": "Shutdown",
    "ABORT": "Abort",
    "ERR": "Timeouts and errors",
    "ELASTIC": "Groups whose members change",
    "MEM": "Allocators",
    "SYMM": "Symmetric memory",
    "STREAM": "Streams",
    "MODE": "Modes",
    "DDP": "DistributedDataParallel",
    "FSDP": "FSDP2",
    "DTENSOR": "DTensor and tensor parallelism",
    "MESH": "Two-dimensional meshes",
    "PIPE": "Pipelines",
    "EXPERT": "Expert parallelism",
    "SERVE": "Serving",
    "CKPT": "Checkpoints",
    "GRAD": "Autograd",
    "COMP": "torch.compile",
}
_INTRODUCTION = """\
# Clauses of the specification

<!-- Generated from the clauses. After a change, run: python docs/make_reference.py -->

These are the rules that `c10dplug conform` checks, on any backend. A backend is conformant if it keeps every MUST that
applies to it. A clause that needs a capability applies only to backends that claim it, but `stream-order` comes
with the device. Ids are permanent.
[Judge a backend](../how-to/judge.md) explains how to run them.

Each clause states its basis: torch's documentation, one of torch's tests, code in torch that relies on it, or this
project's own rule. A source is a path in torch's repository and a name in that file. A MUST has one of the first three,
or guards against silently wrong data, a crash or a hang. Every clause that guards against those is a MUST, unless torch
itself does the harm. A SHOULD is advice, and does not change the verdict.

## Capabilities
"""
_ABOUT_USES = f"""\
## Uses

A use is the MUST cases that one kind of program relies on. Beside the cases that it lists, it has those for each of its
forms in {", ".join(PLAIN)}, but for the ones that poll, or wait through a future or a thread.
"""


def explain(name: str) -> str:
    """``name`` is the id of a clause, or of one of its cases."""
    clauses = {clause.id: clause for clause in all_clauses()}
    wanted = name.partition("[")[0].strip().upper()
    if wanted not in clauses:
        close = difflib.get_close_matches(wanted, clauses, n=3)
        raise UsageError(f"no clause has the id {name!r}" + (f"; did you mean {', '.join(close)}?" if close else ""))
    clause = clauses[wanted]
    paragraphs = [f"{clause.id} {clause.level.value}: {clause.rule}", f"Why: {clause.why}", f"Fix: {clause.fix}"]
    paragraphs.append(f"Basis: {bases.describe(bases.all_bases()[clause.id])}")
    paragraphs.append(f"Needs: {_needs(clause) or 'nothing'}. It has {len(clause.variants)} cases on this torch.")
    return "\n\n".join(textwrap.fill(paragraph, 100) for paragraph in paragraphs)


def to_markdown() -> str:
    def section_of(clause: Clause) -> str:
        return id_order(clause.id)[0]

    rows = "".join(f"| `{name}` | {meaning} |\n" for name, meaning in CAPABILITIES.items())
    parts = [_INTRODUCTION, f"| Capability | Meaning |\n|---|---|\n{rows}"]
    parts += [_ABOUT_USES, _table_of_uses()]
    order = list(_SECTIONS)
    clauses = sorted(all_clauses(), key=lambda clause: (order.index(section_of(clause)), id_order(clause.id)))
    for section, members in itertools.groupby(clauses, section_of):
        parts.append(f"## {_SECTIONS[section]}\n")
        for clause in members:
            needs = f" (needs {_needs(clause)})" if _needs(clause) else ""
            rule, why, fix = map(markdown_text, (clause.rule, clause.why, clause.fix))
            basis = markdown_text(bases.describe(bases.all_bases()[clause.id]))
            notes = f"- Why: {why}\n- Fix: {fix}\n- Basis: {basis}\n"
            parts.append(f"### {clause.id}\n\n**{clause.level.value}**{needs}: {rule}\n\n{notes}")
    return "\n".join(parts)


def _table_of_uses() -> str:
    def code(names: Iterable[str]) -> str:
        return ", ".join(f"`{name}`" for name in names)

    rows = (
        f"| `{name}` | {use.meaning} | {code(sorted(use.needs))} | {code(use.cases)} | {code(use.forms)} |\n"
        for name, use in USES.items()
    )
    return f"| Use | Is | Needs | Cases | Forms |\n|---|---|---|---|---|\n{''.join(rows)}"


def _needs(clause: Clause) -> str:
    return ", ".join(
        [*sorted(clause.needs), *([f"{clause.ranks} ranks"] if clause.ranks > 2 else []), *["--large"] * clause.large]
    )


if __name__ == "__main__":
    print(to_markdown(), end="")
