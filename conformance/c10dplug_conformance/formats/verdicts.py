"""The verdict on each use, and what stands in its way."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from dataclasses import dataclass

from .. import uses
from . import document
from .causes import causes_of
from .document import Document

_MOST_REASONS = 3
#: The outcome whose colour each state has.
STYLES = {uses.WORKS: "passed", uses.FAILS: "failed", uses.NOT_CLAIMED: "not-claimed", uses.NOT_RUN: "not-run"}


@dataclass(frozen=True)
class UseVerdict:
    name: str
    meaning: str
    state: str
    #: Why it does not work, weightiest first.
    reasons: list[str]


def by_use(report: Document) -> list[UseVerdict]:
    """A report of a later revision may have uses that this one does not know."""
    blame = {case["id"]: cause.headline for cause in causes_of(report) for case in cause.cases}
    blame |= {case_id: f"{method} is missing" for case_id, method in document.lacking(report).items()}
    return [
        UseVerdict(name, uses.USES[name].meaning.replace("`", ""), state, _reasons(name, state, report, blame))
        if name in uses.USES
        else UseVerdict(name, "", state, [])
        for name, state in report["uses"].items()
    ]


def _reasons(name: str, state: str, report: Document, blame: dict[str, str]) -> list[str]:
    cases = uses.cases_of(name, report)
    if state == uses.NOT_CLAIMED:
        return [f"it needs {', '.join(sorted(uses.USES[name].needs.difference(report['capabilities'])))}"]
    if state == uses.FAILS:
        found = Counter(blame.get(case["id"]) or case.get("reason", "") for case in cases if uses.blocks(case))
        more = [f"and {len(found) - _MOST_REASONS} more"] if len(found) > _MOST_REASONS else []
        return [reason for reason, _ in found.most_common(_MOST_REASONS)] + more
    if state == uses.WORKS:
        return ["without Inductor"] if any(case["id"] in report["without_inductor"] for case in cases) else []
    others = [case for case in cases if case["outcome"] != "passed"]
    if not 0 < len(others) < len(cases):
        return []
    return [
        f"{len(cases) - len(others)} of {len(cases)} cases passed; {others[0]['id']}: {others[0].get('reason', '')}"
    ]


def wrapping_command(report: Document, stored_at: str) -> str | None:
    """For a backend that is no plugin, runs, and is not conformant."""
    environment = report["environment"]
    has_run = report["counts"].get("passed")
    if report["verdict"] != "nonconformant" or "plugin" in environment or not has_run or "," in report["backend"]:
        return None
    backend = report["backend"].rpartition(":")[2].lower()
    imports = [word for module in environment.get("imports", ()) for word in ("--import", module)]
    name = "-".join([*re.findall("[a-z][a-z0-9]*", backend[:40]), "plug"])
    return shlex.join(["c10dplug", "new", name, "--wrap", backend, *imports, "--from-report", stored_at])
