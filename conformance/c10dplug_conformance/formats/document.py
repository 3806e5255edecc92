"""The JSON document of a report: reading it back, and the views of it that several formats share."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from importlib import metadata, resources
from pathlib import Path
from typing import Any

from .. import revision, uses
from ..errors import UsageError
from ..migration import migrate_report
from ..model import id_order
from ..report import MISSING, SCHEMA, SIMULATED, Evidence, Outcome

#: A whole report, or one of its clauses, cases or failures, as ``report.schema.json`` describes it.
Document = dict[str, Any]

#: The outcomes in the order in which they are shown.
OUTCOMES = tuple(outcome.value for outcome in Outcome)
#: The outcomes that count against the backend.
BROKEN = tuple(outcome.value for outcome in Outcome if outcome.counts_against)

HOSTS_NAMED = 4
_CASES_NAMED = 4
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def schema_text() -> str:
    return resources.files(__package__).joinpath("report.schema.json").read_text(encoding="utf-8")


def to_json(report: Document) -> str:
    return json.dumps(report, indent=1) + "\n"


def load(path: Path) -> Document:
    import jsonschema  # Slow to import, and a run does not need it.

    try:
        report = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise UsageError(f"{path} does not fit in memory") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {str(error).partition(';')[0]}") from None
    if not isinstance(report, dict) or "schema" not in report:
        raise UsageError(f"{path} is no report of `c10dplug conform --json`")
    if report["schema"] != SCHEMA:
        raise UsageError(f"{path} has schema {report['schema']!r}, and this version of c10dplug reads {SCHEMA}")
    for mistake in jsonschema.Draft202012Validator(json.loads(schema_text())).iter_errors(report):
        raise UsageError(f"{path}: {mistake.json_path}: {mistake.message[:200]}")
    migrate_report(report)
    if contradiction := _contradiction(report):
        raise UsageError(f"{path} contradicts itself: {contradiction}")
    if is_verified(report) and (difference := _difference_from_the_suite(report)):
        raise UsageError(f"{path} is not as the suite wrote it: {difference}")
    return report


def is_verified(report: Document) -> bool:
    """Whether it is of this revision of the suite, against which ``load`` checks it."""
    return report["environment"].get("revision") == revision.revision()


def _difference_from_the_suite(report: Document) -> str | None:
    difference = revision.difference_in_cases(report, metadata.version("torch"))
    return difference or (None if report["uses"] == uses.states(report) else "its uses are not those of its cases")


def _contradiction(report: Document) -> str | None:
    levels = {clause["id"]: clause["level"] for clause in report["clauses"]}
    for case in report["cases"]:
        if levels.get(case["clause"]) != case["level"]:
            return f"{case['id']} belongs to no {case['level']} clause"
        if ("failures" in case) != (case["outcome"] in (*BROKEN, "torch-limit")):
            return f"the failures of {case['id']} do not fit its outcome, {case['outcome']}"
    if len({case["id"] for case in report["cases"]}) < len(report["cases"]):
        return "it lists a case twice"
    if counts(report["cases"]) != {outcome: count for outcome, count in report["counts"].items() if count}:
        return "its counts are not those of its cases"
    declined = {case["id"] for case in report["cases"] if case["outcome"] == "not-run" and "reason" in case}
    if unexplained := set(report["out_of_reach"]) - declined:
        return f"{min(unexplained)} is out of reach, but ran or does not say why"
    if report["missing"] and report["verdict"] == "conformant":
        return f"it lacks {report['missing'][0]}, but says conformant"
    if list(report["methods"]) != report["missing"] or not set(lacking(report).values()) <= {
        *report["methods"].values()
    }:
        return "its cases and its list of what is missing do not agree"
    if part := report.get("part"):
        judged = {case["id"] for case in report["cases"] if case["outcome"] != "not-run"}
        if part["index"] > part["count"]:
            return f"there is no part {part['index']}/{part['count']}"
        if foreign := judged.difference(part["cases"]):
            return f"{min(foreign)} has a result, but belongs to another part"
        if not report["incomplete_because"]:
            return "it is one part, but claims to be a full run"
    verdict = evidence(report, report["incomplete_because"]).verdict().value
    return None if verdict == report["verdict"] else f"it says {report['verdict']}, but its cases say {verdict}"


def evidence(report: Document, shortfalls: Sequence[str]) -> Evidence:
    must = {case["id"]: Outcome(case["outcome"]) for case in report["cases"] if case["level"] == "MUST"}
    excused = {*report["needing_more_ranks"], *report["out_of_reach"], *_beyond_simulation(report)}
    excused.update(report["needing_large"], lacking(report))
    return Evidence(must, report["world_size"], excused, shortfalls, "simulation" in report)


def lacking(report: Document) -> dict[str, str]:
    """The missing method of each case that needs one."""
    return {case["id"]: case["notes"][MISSING] for case in report["cases"] if MISSING in case.get("notes", {})}


def missing_methods(report: Document) -> dict[str, list[str]]:
    """Each with the forms that need it."""
    methods = report["methods"]
    return {method: [form for form in methods if methods[form] == method] for method in methods.values()}


def _beyond_simulation(report: Document) -> list[str]:
    return report["simulation"]["cannot_run"] if "simulation" in report else []


def by_clause(report: Document) -> list[tuple[Document, list[Document]]]:
    """Each clause with its cases, in the order of their ids."""
    cases: dict[str, list[Document]] = {clause["id"]: [] for clause in report["clauses"]}
    for case in report["cases"]:
        cases[case["clause"]].append(case)
    clauses = sorted(report["clauses"], key=lambda clause: id_order(clause["id"]))
    return [(clause, cases[clause["id"]]) for clause in clauses]


def clauses_of(report: Document, case_ids: Collection[str]) -> list[str]:
    return sorted({case["clause"] for case in report["cases"] if case["id"] in case_ids}, key=id_order)


def counts(cases: Iterable[Document]) -> dict[str, int]:
    """Of the outcomes that occur."""
    found = Counter(case["outcome"] for case in cases)
    return {outcome: found[outcome] for outcome in OUTCOMES if found[outcome]}


def broken_clauses(report: Document) -> list[str]:
    """The MUST clauses that make the backend nonconformant."""
    broken = {case["clause"] for case in report["cases"] if case["level"] == "MUST" and case["outcome"] in BROKEN}
    return sorted(broken, key=id_order)


def breaches(report: Document) -> dict[str, list[str]]:
    """The clauses that the backend fails, under what that means."""
    failed = {case["clause"] for case in report["cases"] if case["outcome"] in BROKEN}
    found: dict[str, list[str]] = {
        "breaks what torch documents, tests or relies on": [],
        "breaks a rule of torch's, or what this project adds to it": [],
        "breaks this project's rules against wrong data, crashes and hangs": [],
        "is less strict than this project recommends": [],
    }
    of_torch, extended, of_the_project, advice = found.values()
    for clause, _ in by_clause(report):
        if clause["id"] in failed and clause["level"] == "SHOULD":
            advice.append(clause["id"])
        elif clause["id"] in failed:
            basis = clause["basis"]
            kind = of_the_project if basis["kind"] == "project" else extended if basis.get("extended") else of_torch
            kind.append(clause["id"])
    return {meaning: ids for meaning, ids in found.items() if ids}


def device_of(report: Document) -> str:
    device = report["environment"].get("device") or ""
    return f"simulated {device}".strip() if "simulation" in report else device


def hosts_of(environment: Document, most: int | None = None) -> str:
    """Empty if the ranks were the command's own children."""
    hosts = environment.get("hosts", ())
    return _listed([f"{host['name']} ({host['ranks']} rank{'s' * (host['ranks'] > 1)})" for host in hosts], most)


def differences(environment: Document) -> list[str]:
    return [
        f"hosts differ in {fact}: "
        + _listed([f"{value} on {_listed(names, HOSTS_NAMED)}" for value, names in holders.items()], HOSTS_NAMED, "; ")
        for fact, holders in environment.get("differences", {}).items()
    ]


def _listed(items: Sequence[str], most: int | None, separator: str = ", ") -> str:
    shown = items[:most]
    return separator.join(shown) + (f" and {len(items) - len(shown)} more" if len(shown) < len(items) else "")


def left_out(report: Document) -> list[str]:
    """What another choice of flags would have run."""
    said = []
    if more := set(report["needing_more_ranks"]):
        clauses = ", ".join(clauses_of(report, more))
        said.append(f"{len(more)} cases need a world size above {report['world_size']}, in {clauses}")
    if large := set(report["needing_large"]):
        said.append(f"{len(large)} cases run only with --large, in {', '.join(clauses_of(report, large))}")
    return said


def caveats(report: Document) -> list[str]:
    """What every format says beside the verdict."""
    said = []
    if report["cases"] and not is_verified(report):
        said.append("unverified: it is from another revision of the suite, so its list of cases was not checked")
    if "simulation" in report:
        said.append(f"{SIMULATED}: {report['simulation']['description']}")
    if listed := set(_beyond_simulation(report)):
        said.append(f"the simulation cannot run {len(listed)} cases, in {', '.join(clauses_of(report, listed))}")
    if sharing := report.get("sharing"):
        said.append(f"ranks shared a device: up to {sharing['ranks_per_device']} on one")
    if eager := report["without_inductor"]:
        clauses = ", ".join(clauses_of(report, eager))
        said.append(f"torch.compile ran without Inductor, which cannot serve this device: {clauses} used aot_eager")
    said += differences(report["environment"]) + left_out(report)
    out_of_reach = set(report["out_of_reach"])
    by_reason: dict[str, list[str]] = {}
    for case in report["cases"]:
        if case["id"] in out_of_reach:
            by_reason.setdefault(case["reason"], []).append(case["id"])
    for reason, ids in by_reason.items():
        named = (
            ", ".join(ids) if len(ids) <= _CASES_NAMED else f"{len(ids)} cases of {', '.join(clauses_of(report, ids))}"
        )
        said.append(f"out of reach: {named}: {reason}")
    return said


def gaps(report: Document) -> list[str]:
    """Why it was no full run, but for what the caveats say already."""
    return [f"not a full run: {reason}" for reason in report["incomplete_because"] if reason != SIMULATED]


def is_refusal(case: Document) -> bool:
    """It passed because the backend cleanly turned down something optional."""
    return case["outcome"] == "passed" and "refused" in case.get("notes", {})


def describe_failure(failure: Document, in_full: bool = True) -> str:
    observed = failure["observed"] if in_full else failure["observed"].partition("\n")[0][:300]
    return f"rank {failure['rank']}: {failure['what']}: expected {failure['expected']}; observed {observed}"


def printable(text: str) -> str:
    """Spell out what would steer a terminal or is illegal in XML. A backend's errors and output can hold anything."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
