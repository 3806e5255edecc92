"""Which suite a report comes from, and whether the report has all of that suite's cases."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path
from typing import Any

from .catalog import all_cases
from .model import Case
from .patterns import matches, release_of

#: What decides which cases there are, and what they ask.
_SOURCES = "clauses/*.py", "clauses/*.csv", "kit/*.py", "fuzzing/*.py", "model.py", "uses.py"
#: The cases that only some torch releases have.
_OF_SOME_RELEASES = (
    *("ELASTIC-*", "P2P-9", "*gather_single*"),
    *("*functional.all_gather_into_tensor_out*", "*functional.reduce_scatter_tensor_out*"),
)


@functools.cache
def revision() -> str:
    files = sorted(file for pattern in _SOURCES for file in Path(__file__).parent.glob(pattern))
    return hashlib.sha256("\0".join(file.read_text(encoding="utf-8") for file in files).encode()).hexdigest()[:12]


def difference_in_cases(report: dict[str, Any], torch_version: str) -> str | None:
    """For a report of this revision. ``torch_version`` is this process's."""
    is_same_release = release_of(report["environment"].get("torch", "")) == release_of(torch_version)

    def is_due(case: Case) -> bool:
        return is_same_release or not any(matches(pattern, case) for pattern in _OF_SOME_RELEASES)

    levels = {case["id"]: case["level"] for case in report["cases"]}
    if absent := [case.id for case in all_cases().values() if case.id not in levels and is_due(case)]:
        return f"it lacks {len(absent)} of the suite's cases, such as {absent[0]}"
    for case in all_cases().values():
        if levels.get(case.id, case.clause.level.value) != case.clause.level.value:
            return f"it gives {case.id} another level than the suite does"
    return _false_excuse(report)


def _false_excuse(report: dict[str, Any]) -> str | None:
    """An excused case counts for nothing, so excusing one cuts it out too."""
    more_ranks, large, claimed = (set(report[key]) for key in ("needing_more_ranks", "needing_large", "capabilities"))
    for stored in report["cases"]:
        if not (case := all_cases().get(stored["id"])):
            continue
        if (stored["clause"], stored["params"]) != (case.clause.id, case.params):
            return f"it gives {case.id} another clause or other parameters than the suite does"
        if (
            (case.id in more_ranks and case.ranks <= report["world_size"])
            or (case.id in large and not case.large)
            or (stored["outcome"] == "not-claimed" and case.needs <= claimed)
        ):
            return f"it excuses {case.id}, which applies to this run"
    return None
