"""Brings the files of earlier releases to today's form as they are read. No other code knows an earlier form."""

from __future__ import annotations

import re
from typing import Any

from . import uses
from .bases import all_bases

#: Cases that the first release had, and that the rows of COMB-1 have replaced.
_RETIRED = re.compile(r"LAY-1\[(functional|managed)\..*-all_ranks\]|VAL-8\[(functional|managed)\..*", re.IGNORECASE)
_TRACEBACK_LINE = re.compile(
    r'^  File "(?P<file>.+)", line (?P<line>\d+), in (?P<function>\S+)(?:\n    (?P<code>.+))?', re.MULTILINE
)


def migrate_profile(profile: dict[str, Any]) -> None:
    """The profile has passed its schema."""
    for deviation in profile.get("deviation", ()):
        cases = deviation["cases"]
        deviation["cases"] = [
            case for case in ([cases] if isinstance(cases, str) else cases) if not _RETIRED.fullmatch(case)
        ]


def migrate_report(report: dict[str, Any]) -> None:
    """The report has passed its schema, in which all that later releases added is optional."""
    for key, value in {
        "invocation": report["command"],
        "missing": [],
        "methods": {},
        "large": False,
        "needing_large": [],
        "out_of_reach": [],
        "without_inductor": [
            case["id"] for case in report["cases"] if case.get("notes", {}).get("compiler") == "aot_eager"
        ],
    }.items():
        report.setdefault(key, value)
    if "uses" not in report:
        report["uses"] = uses.states(report)
        for use in "model-parallel", "serving":  # Such a report lacks some of their workloads.
            if report["uses"][use] == uses.WORKS:
                report["uses"][use] = uses.NOT_RUN
    for clause in report["clauses"]:
        clause.setdefault("basis", all_bases().get(clause["id"], {"kind": "project", "says": ""}))
    for case in report["cases"]:
        for failure in case.get("failures", ()):
            failure.setdefault("tracebacks", _tracebacks(failure["detail"]))
            failure.setdefault("call", {})


def _tracebacks(detail: str) -> list[list[dict[str, Any]]]:
    found = []
    for text in detail.split("Traceback (most recent call last):")[1:]:
        frames = [match.groupdict("") | {"line": int(match["line"])} for match in _TRACEBACK_LINE.finditer(text)]
        found.append(frames[::-1])
    return found
