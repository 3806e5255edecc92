"""Several reports on one HTML page: backends and torch releases against uses and operations."""

from __future__ import annotations

from collections.abc import Sequence

from ..model import CORE
from . import comparison, document
from .document import BROKEN, Document
from .rendering import render
from .verdicts import STYLES, by_use


def to_html(reports: Sequence[Document], names: Sequence[str]) -> str:
    verdicts = [{verdict.name: verdict for verdict in by_use(report)} for report in reports]
    forms = [_by_form(report) for report in reports]
    ops = sorted({op for each in forms for op in each}, key=lambda op: ("." in op, op))
    facts = [_facts(report) for report in reports]
    return render(
        "overview.html.jinja",
        reports=reports,
        names=names,
        styles=STYLES,
        uses={use: [column.get(use) for column in verdicts] for each in verdicts for use in each},
        facts={heading: [column[heading] for column in facts] for heading in facts[0]},
        operations={op: [column.get(op, ("", "")) for column in forms] for op in ops},
        changes=[(name, comparison.changes(reports[0], each)) for name, each in _successors(reports, names)],
        caveats=comparison.caveats(reports, names),
    )


def _successors(reports: Sequence[Document], names: Sequence[str]) -> list[tuple[str, Document]]:
    """Those to compare with the first: the other of two, or else the same backend's."""
    _, *others = zip(names, reports, strict=True)
    return [(name, each) for name, each in others if len(others) == 1 or each["backend"] == reports[0]["backend"]]


def _facts(report: Document) -> dict[str, object]:
    environment = report["environment"]
    known = {name: environment.get(name) or "" for name in ("distribution", "library", "torch")}
    return known | {"device": document.device_of(report), "world size": report["world_size"]}


def _by_form(report: Document) -> dict[str, tuple[str, str]]:
    """The style and the text of each form's cell. The core has every form but barrier."""
    cases: dict[str, list[Document]] = {}
    for case in sorted(report["cases"], key=lambda case: case["clause"] != CORE):
        op = case["params"].get("op")
        if case["level"] == "MUST" and op and (case["clause"] == CORE or op in cases):
            cases.setdefault(op, []).append(case)
    return {op: ("failed", "missing") if op in report["missing"] else _cell(own) for op, own in cases.items()}


def _cell(cases: list[Document]) -> tuple[str, str]:
    counts = document.counts(cases)
    passed, broken = counts.get("passed", 0), sum(counts.get(outcome, 0) for outcome in BROKEN)
    if broken:
        return "known-deviation" if passed else "failed", f"{broken} of {broken + passed} fail"
    return ("passed", f"{passed} pass") if passed else ("not-run", next(iter(counts)))
