"""Drafting a profile: try each capability, then write down what a run with those that work has found."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json

from .catalog import all_cases
from .formats.document import printable
from .model import id_order
from .pool.launcher import Launcher
from .pool.pool import CannotJoinError, Pool
from .profile import SCHEMA
from .report import Outcome, Report, Result
from .target import Target

#: The simplest case that needs each capability. One comes after those that its case needs too.
PROBES = {
    "p2p": "P2P-1[world]",
    "concurrent-p2p": "P2P-6[send-size600000]",
    "tags": "P2P-3[size3-small]",
    "any-source": "P2P-5[recv-world]",
    "coalescing": "COAL-2[all_reduce-sync]",
    "abort": "ABORT-1[all_reduce-wait]",
    "errors": "ERR-4",
    "agreement": "ERR-13[reduction]",
    "mem-allocator": "MEM-1[float32-size5-all_ranks]",
    "sparse": "VAL-22[overlapping-sync]",
    "allgather-coalesced": "VAL-1[all_gather_coalesced-float32-sync]",
    "gather-single": "VAL-3[gather_single]",
    "split": "GRP-7[whole]",
    "reconfigure": "ELASTIC-1",
    "shrink": "ELASTIC-5[default-killed-abort]",
    "symmetric-memory": "SYMM-1[empty]",
    "completion-hooks": "HOOK-1",
    "monitored-barrier": "ERR-10[first]",
}


def probe(launcher: Launcher, target: Target) -> frozenset[str]:
    found = {"stream-order", "streams"} if target.has_streams else set()
    for capability, case_id in PROBES.items():
        case, claims = all_cases().get(case_id), frozenset({*found, capability})
        if case and case.needs <= claims and case.ranks <= target.world_size:
            with contextlib.closing(Pool(launcher, dataclasses.replace(target, capabilities=claims))) as pool:
                try:
                    pool.prepare_for(case)
                except CannotJoinError:  # The run will say so.
                    break
                if not pool.run(case).failures:
                    found.add(capability)
    return frozenset(found)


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
    return "\n".join(lines) + "\n"


def _deviation(clause_id: str, results: list[Result]) -> list[str]:
    failed = [result for result in results if result.outcome is Outcome.FAILED]
    if not failed:
        return []
    names = [clause_id] if len(failed) == len(results) else [result.case.id for result in failed]
    first = failed[0].failures[0]
    reason = f"{first.what}: expected {first.expected}; observed {first.observed}".partition("\n")[0][:200]
    cases = [f"    {_string(name)}," for name in names]
    return ["", "[[deviation]]", "cases = [", *cases, "]", f"reason = {_string(reason)}"]


def _string(text: str) -> str:
    """JSON's escapes are TOML's too, for printable text."""
    return json.dumps(printable(text), ensure_ascii=False)
