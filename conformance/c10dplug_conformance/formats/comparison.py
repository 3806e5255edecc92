"""Several reports side by side, and what changed from the first to each of the others."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from .. import uses
from ..model import id_order
from . import document
from .document import BROKEN, Document


@dataclass(frozen=True)
class Change:
    case: Document
    before: str
    after: str


@dataclass(frozen=True)
class Changes:
    #: Cases that worked and no longer do: they fail, are refused, or need a capability that is no longer claimed.
    regressions: list[Change]
    improvements: list[Change]
    #: How many cases have a result in only one of the two, and so say nothing either way.
    uncompared: int


def changes(baseline: Document, other: Document) -> Changes:
    before, after = _states(baseline), _states(other)
    changed = [
        Change(case, before[case["id"]], after[case["id"]])
        for case in sorted(other["cases"], key=lambda case: id_order(case["clause"]))
        if case["id"] in before and case["id"] in after
    ]
    return Changes(
        [change for change in changed if _merit(change.after) < _merit(change.before)],
        [change for change in changed if _merit(change.after) > _merit(change.before)],
        len(before.keys() ^ after.keys()),
    )


def _states(report: Document) -> dict[str, str]:
    ran = (case for case in report["cases"] if case["outcome"] != "not-run")
    states = {case["id"]: "refused" if document.is_refusal(case) else case["outcome"] for case in ran}
    return states | dict.fromkeys(document.lacking(report), "missing")


def _merit(state: str) -> int:
    return 2 if state == "passed" else 0 if state in (*BROKEN, "missing") else 1


def labels(reports: Sequence[Document], files: Sequence[str]) -> list[str]:
    """The shortest kind of name that tells the reports apart."""
    backends = [report["backend"] for report in reports]
    versions = [f"{report['backend']}, torch {report['environment'].get('torch', '?')}" for report in reports]
    return next((names for names in (backends, versions) if len(set(names)) == len(names)), list(files))


def overview(reports: Sequence[Document]) -> list[list[str]]:
    """Rows that each hold a heading, and a value for every report."""
    columns = [
        {
            **{use: report["uses"].get(use, "") for use in uses.USES},
            "verdict": report["verdict"],
            "torch": report["environment"].get("torch", ""),
            "device": document.device_of(report),
            "world size": str(report["world_size"]),
            **{outcome: str(report["counts"].get(outcome, 0)) for outcome in document.OUTCOMES},
            "passes that are refusals": str(sum(map(document.is_refusal, report["cases"]))),
            "MUST clauses broken": str(len(document.broken_clauses(report))),
            "seconds": f"{report['seconds']:.0f}",
        }
        for report in reports
    ]
    return [[heading, *(column[heading] for column in columns)] for heading in columns[0]]


def caveats(reports: Sequence[Document], names: Sequence[str]) -> list[str]:
    holders: dict[str, list[str]] = {}
    for name, report in zip(names, reports, strict=True):
        for caveat in *document.caveats(report), *document.gaps(report):
            holders.setdefault(caveat, []).append(name)
    return [f"{'; '.join(its)}: {caveat}" for caveat, its in holders.items()]


def troubled_clauses(reports: Sequence[Document]) -> list[list[str]]:
    """For each clause that some report breaks: its id, its level and basis, a result for every report, and its rule."""
    tables = [{clause["id"]: cases for clause, cases in document.by_clause(report)} for report in reports]
    clauses = {clause["id"]: clause for report in reports for clause in report["clauses"]}
    troubled = {case["clause"] for report in reports for case in report["cases"] if case["outcome"] in BROKEN}
    return [
        [name, _standing(clauses[name]), *(_result(table.get(name, [])) for table in tables), clauses[name]["rule"]]
        for name in sorted(troubled, key=id_order)
    ]


def _standing(clause: Document) -> str:
    return f"{clause['level']} ({clause['basis']['kind']})"


def _result(cases: list[Document]) -> str:
    counts = document.counts(cases)
    broken = sum(counts.get(outcome, 0) for outcome in BROKEN)
    if broken:
        return f"{broken} of {broken + counts.get('passed', 0)} fail"
    return f"{counts['passed']} pass" if "passed" in counts else next(iter(counts), "absent")


def to_markdown(reports: Sequence[Document], names: Sequence[str]) -> str:
    blocks = [markdown_table([["", *names], *overview(reports)])]
    if said := caveats(reports, names):
        blocks.append("".join(f"- {markdown_text(caveat)}\n" for caveat in said))
    if rows := troubled_clauses(reports):
        blocks.append(markdown_table([["Clause", "Level (basis)", *names, "Rule"], *rows]))
    return "\n".join(blocks)


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(markdown_text, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:], ""])


def markdown_text(text: str) -> str:
    """An underscore inside a word is plain already."""
    return re.sub(r"[\\|<>&*`\[\]]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(document.printable(text).split()))
