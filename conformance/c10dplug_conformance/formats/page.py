"""One HTML page that needs no other file and runs no script."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from .. import bases
from ..families import COLLECTIVES
from . import document
from .causes import causes_of, is_derived
from .document import Document
from .rendering import render
from .verdicts import STYLES, by_use, wrapping_command

_OPERATIONS = *COLLECTIVES, "barrier"


@dataclass(frozen=True)
class Cell:
    """The MUST cases of one operation on one dtype."""

    style: str
    mark: str
    summary: str
    is_derived: bool


def to_html(report: Document) -> str:
    clauses = document.by_clause(report)
    return render(
        "page.html.jinja",
        report=report,
        document=document,
        clauses=clauses,
        clause_of={clause["id"]: clause for clause, _ in clauses},
        bases=bases,
        uses=by_use(report),
        styles=STYLES,
        wrapping=wrapping_command(report, "report.json"),
        causes=causes_of(report),
        known=_known(clauses),
        facts=_facts(report),
        matrix=_matrix(report),
        reasons=lambda cases: Counter(case["reason"] for case in cases if "reason" in case),
    )


def _known(clauses: list[tuple[Document, list[Document]]]) -> list[tuple[Document, list[Document]]]:
    """The known deviations, MUST before SHOULD."""
    return [
        (clause, chosen)
        for level in ("MUST", "SHOULD")
        for clause, cases in clauses
        if clause["level"] == level and (chosen := [case for case in cases if case["outcome"] == "known-deviation"])
    ]


def _facts(report: Document) -> dict[str, str]:
    environment = report["environment"]
    device, device_name = document.device_of(report), environment.get("device_name")
    hooks = environment.get("plugin", {}).get("hooks")
    facts = {
        "Distribution": environment.get("distribution"),
        "Library": environment.get("library"),
        "Driver": environment.get("driver"),
        "torch": environment.get("torch"),
        "Python": environment.get("python"),
        "Suite": ", revision ".join(filter(None, map(environment.get, ("suite", "revision")))),
        "Device": f"{device} ({device_name})" if device_name else device,
        "Platform": environment.get("platform"),
        "CPUs": environment.get("cpus"),
        "Hosts": document.hosts_of(environment),
        "Started": environment.get("started"),
        "Claims": ", ".join(["core", *report["capabilities"]]),
        "Tried in vain": "\n".join(f"{name}: {why}" for name, why in environment.get("unanswered", {}).items()),
        "Native": hooks and ", ".join(name for name in (*_OPERATIONS, "send", "recv") if name in hooks),
        "Derived": hooks and ", ".join(name for name in _OPERATIONS if name not in hooks),
        "Warnings": "; ".join(environment.get("plugin", {}).get("warnings", ())),
        "Variables": _assignments(environment.get("variables", {})),
        "Set for sharing": _assignments(report.get("sharing", {}).get("variables", {})),
        "Merged from": f"{environment['parts']} parts" if "parts" in environment else None,
        "Large cases": "included" if report["large"] else None,
        "Command": report["invocation"],
    }
    return {name: str(value) for name, value in facts.items() if value}


def _assignments(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in variables.items())


def _matrix(report: Document) -> tuple[list[str], dict[str, dict[str, Cell]]]:
    """The dtypes, and a row of cells for each operation that has cases for more than a few."""
    grouped: dict[str, dict[str, list[Document]]] = {}
    for case in report["cases"]:
        params = case["params"]
        if case["level"] == "MUST" and not case["clause"].startswith("COMB") and "op" in params and "dtype" in params:
            grouped.setdefault(str(params["op"]), {}).setdefault(str(params["dtype"]), []).append(case)
    plugin = report["environment"].get("plugin")
    rows = {
        op: {dtype: Cell(*_look(cases), bool(plugin and is_derived(op, dtype, plugin))) for dtype, cases in row.items()}
        for op, row in grouped.items()
        if len(row) > 3
    }
    return list(dict.fromkeys(dtype for row in rows.values() for dtype in row)), rows


def _look(cases: list[Document]) -> tuple[str, str, str]:
    counts = Counter("refused" if document.is_refusal(case) else case["outcome"] for case in cases)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    if counts["failed"] or counts["known-deviation"]:
        return "failed" if counts["failed"] else "known-deviation", "✗", summary
    if counts["passed"] == len(cases):
        return "passed", "✓", summary
    if counts["passed"]:
        return "partly", f"{counts['passed']}/{len(cases)}", summary
    return ("refused", "no", summary) if counts["refused"] else ("not-run", "·", summary)
