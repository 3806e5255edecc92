"""One HTML page that needs no other file and runs no script."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import jinja2

from . import document
from .document import BROKEN, Document


@dataclass(frozen=True)
class Cell:
    """The MUST cases of one operation on one dtype."""

    style: str
    mark: str
    summary: str


def to_html(report: Document) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    clauses = document.by_clause(report)
    page = environment.get_template("page.html.jinja").render(
        report=report,
        document=document,
        clauses=clauses,
        troubled=_troubled(clauses),
        facts=_facts(report),
        matrix=_matrix(report),
        reasons=lambda cases: Counter(case["reason"] for case in cases if "reason" in case),
    )
    return document.printable(page)


def _troubled(clauses: list[tuple[Document, list[Document]]]) -> list[tuple[Document, list[Document]]]:
    """The cases that count against the backend: new failures before known ones, and MUST before SHOULD."""
    return [
        (clause, chosen)
        for outcome in BROKEN
        for level in ("MUST", "SHOULD")
        for clause, cases in clauses
        if clause["level"] == level and (chosen := [case for case in cases if case["outcome"] == outcome])
    ]


def _facts(report: Document) -> dict[str, str]:
    environment = report["environment"]
    device, device_name = document.device_of(report), environment.get("device_name")
    facts = {
        "Distribution": environment.get("distribution"),
        "torch": environment.get("torch"),
        "Python": environment.get("python"),
        "Suite": environment.get("suite"),
        "Device": f"{device} ({device_name})" if device_name else device,
        "Platform": environment.get("platform"),
        "CPUs": environment.get("cpus"),
        "Hosts": ", ".join(f"{host['name']} ({host['ranks']} ranks)" for host in environment.get("hosts", [])),
        "Started": environment.get("started"),
        "Claims": ", ".join(["core", *report["capabilities"]]),
        "Variables": _assignments(environment.get("variables", {})),
        "Set for sharing": _assignments(report.get("sharing", {}).get("variables", {})),
        "Merged from": f"{environment['parts']} parts" if "parts" in environment else None,
        "Command": report["command"],
    }
    return {name: str(value) for name, value in facts.items() if value}


def _assignments(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in variables.items())


def _matrix(report: Document) -> tuple[list[str], dict[str, dict[str, Cell]]]:
    """The dtypes, and a row of cells for each operation that has cases for more than the core's two."""
    grouped: dict[str, dict[str, list[Document]]] = {}
    for case in report["cases"]:
        params = case["params"]
        if case["level"] == "MUST" and "op" in params and "dtype" in params:
            grouped.setdefault(str(params["op"]), {}).setdefault(str(params["dtype"]), []).append(case)
    rows = {op: {dtype: _cell(cases) for dtype, cases in row.items()} for op, row in grouped.items() if len(row) > 2}
    return list(dict.fromkeys(dtype for row in rows.values() for dtype in row)), rows


def _cell(cases: list[Document]) -> Cell:
    counts = Counter("refused" if document.is_refusal(case) else case["outcome"] for case in cases)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    if counts["failed"] or counts["known-deviation"]:
        return Cell("failed" if counts["failed"] else "known-deviation", "✗", summary)
    if counts["passed"] == len(cases):
        return Cell("passed", "✓", summary)
    if counts["passed"]:
        return Cell("partly", f"{counts['passed']}/{len(cases)}", summary)
    return Cell("refused", "no", summary) if counts["refused"] else Cell("not-run", "·", summary)
