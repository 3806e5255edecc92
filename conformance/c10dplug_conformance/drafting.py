"""Writing down, as a profile, what a run has found."""

from __future__ import annotations

import itertools
import json

from .formats.document import printable
from .missing import CASE_OF_FUTURES
from .model import id_order
from .profile import SCHEMA
from .report import MISSING, Outcome, Report, Result


def draft_profile(report: Report) -> str:
    lines = [
        f"# A draft, from one run on torch {report.environment['torch']} at world size {report.world_size}.",
        "# Replace each reason with the cause, and mark races with `intermittent = true`.",
        *(f"# Not a full run: {printable(reason).splitlines()[0]}" for reason in report.incomplete_because()),
        f"schema = {SCHEMA}",
        *([f"backend = {_string(report.backend)}"] if ":" not in report.backend else []),
        f"capabilities = [{', '.join(map(_string, sorted(report.capabilities)))}]",
    ]
    results = sorted(report.results, key=lambda result: id_order(result.case.clause.id))
    for clause_id, group in itertools.groupby(results, lambda result: result.case.clause.id):
        lines += _deviation(clause_id, list(group))
    for result in results:  # In a part or under -k, another case would be the first to need futures.
        if result.case.id == CASE_OF_FUTURES and result.outcome is Outcome.NOT_RUN and MISSING in result.notes:
            lines += _entry([result.case.id], result.reason)
    return "\n".join(lines) + "\n"


def _deviation(clause_id: str, results: list[Result]) -> list[str]:
    failed = [result for result in results if result.outcome is Outcome.FAILED]
    if not failed:
        return []
    names = [clause_id] if len(failed) == len(results) else [result.case.id for result in failed]
    first = failed[0].failures[0]
    reason = f"{first.what}: expected {first.expected}; observed {first.observed}".partition("\n")[0][:200]
    return _entry(names, reason)


def _entry(names: list[str], reason: str) -> list[str]:
    cases = [f"    {_string(name)}," for name in names]
    return ["", "[[deviation]]", "cases = [", *cases, "]", f"reason = {_string(reason)}"]


def _string(text: str) -> str:
    """JSON's escapes are TOML's too, for printable text."""
    return json.dumps(printable(text), ensure_ascii=False)
