"""Putting the reports of a run's parts together into the report that one run would have given."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from typing import Any

from .. import uses
from ..errors import UsageError
from . import document
from .document import Document


def merge(reports: Sequence[Document], names: Sequence[str]) -> Document:
    """``names`` are for the errors, which are UsageError."""
    _check_that_they_belong_together(reports, names)
    parts = sorted(reports, key=lambda report: report["part"]["index"])
    # The command and the environment come from a part that got furthest, and had the most patience.
    base = max(parts, key=lambda part: (*_progress(part), part["environment"].get("time_scale", 1)))
    owned = {case["id"]: case for part in parts for case in _own_cases(part)}
    cases = [owned.get(case["id"], case) for case in base["cases"]]
    merged = {key: value for key, value in base.items() if key != "part"} | {
        "environment": _environment(base, [part for part in parts if part["world_size"]] or [base]),
        "seconds": round(sum(part["seconds"] for part in parts), 1),
        "counts": dict.fromkeys(document.OUTCOMES, 0) | document.counts(cases),
        "cases": cases,
        "invocation": "\n".join(dict.fromkeys(part["invocation"] for part in parts)),
    }
    for key in "out_of_reach", "without_inductor", "stale_deviations":
        listed = {case_id for part in parts for case_id in part[key]}
        merged[key] = [case["id"] for case in cases if case["id"] in listed]
    evidence = document.evidence(merged, _shortfalls(parts))
    verdict = {"verdict": evidence.verdict().value, "incomplete_because": evidence.incomplete_because()}
    return merged | verdict | {"uses": uses.states(merged)}


def _progress(report: Document) -> tuple[bool, bool, bool]:
    return bool(report["cases"]), bool(report["world_size"]), bool(report["part"]["cases"])


def _own_cases(report: Document) -> list[Document]:
    own = set(report["part"]["cases"])
    return [case for case in report["cases"] if case["id"] in own]


def _check_that_they_belong_together(reports: Sequence[Document], names: Sequence[str]) -> None:
    traits: dict[str, tuple[str, Any]] = {}
    givers: dict[int, str] = {}
    owners: dict[str, str] = {}
    for name, report in zip(names, reports, strict=True):
        if "part" not in report:
            raise UsageError(f"{name} is no report of `c10dplug conform --part`")
        for trait, value in _traits(report).items():
            other, expected = traits.setdefault(trait, (name, value))
            if value != expected:
                difference = f"{json.dumps(expected)} and {json.dumps(value)}"
                raise UsageError(f"{other} and {name} are not parts of one run: they differ in {trait}: {difference}")
        if (index := report["part"]["index"]) in givers:
            raise UsageError(f"part {index} is given twice, as {givers[index]} and {name}")
        givers[index] = name
        for case_id in report["part"]["cases"]:
            if owners.setdefault(case_id, name) != name:
                raise UsageError(f"{owners[case_id]} and {name} are not parts of one run: both hold {case_id}")


def _traits(report: Document) -> dict[str, Any]:
    """What parts must agree on. One that stopped early knows less, and has no results to mix in."""
    environment, part = report["environment"], report["part"]
    traits = {"the backend": report["backend"], "the number of parts": part["count"]}
    if report["cases"]:
        suite = [report["clauses"], [case["id"] for case in report["cases"]]]
        simulation = report.get("simulation")
        traits |= {
            "torch": environment.get("torch"),
            "the suite's version": [environment.get("suite"), environment.get("revision")],
            "the suite's cases": f"{len(report['cases'])} with checksum {_checksum(suite)}",
            "the imports": environment.get("imports"),
            "the filters": part["filters"],
            "the profile": part["profile"],
            "the simulation": simulation and simulation["description"],
            "what the simulation cannot run": simulation and f"checksum {_checksum(simulation['cannot_run'])}",
        }
    if report["world_size"]:
        traits |= {
            "the world size": report["world_size"],
            "the device": [environment.get("device"), environment.get("device_name")],
            "the sharing of devices": report.get("sharing"),
            "the ranks on each host": [host["ranks"] for host in environment.get("hosts", [])],
            "the plugin's distribution": environment.get("distribution"),
            "the library": environment.get("library"),
        }
    if part["cases"]:
        traits |= {"the capabilities": report["capabilities"], "what is missing": report["missing"]}
    return traits


def _checksum(value: object) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"


def _environment(base: Document, parts: Sequence[Document]) -> Document:
    """Hosts, and variables such as the name of an interface, may differ between parts. All their values are shown."""
    each = [part["environment"].get("variables", {}) for part in parts]
    variables = {
        name: " or ".join(dict.fromkeys(variables.get(name, "(unset)") for variables in each))
        for name in sorted(set().union(*each))
    }
    merged = base["environment"] | {"variables": variables, "parts": base["part"]["count"]}
    if "hosts" in merged:
        merged["hosts"] = [
            alike[0] | {"name": " or ".join(dict.fromkeys(host["name"] for host in alike))}
            for alike in zip(*(part["environment"]["hosts"] for part in parts), strict=True)
        ]
    differences: dict[str, dict[str, list[str]]] = {}
    for part in parts:
        for fact, holders in part["environment"].get("differences", {}).items():
            for value, names in holders.items():
                known = differences.setdefault(fact, {}).setdefault(value, [])
                known += [name for name in names if name not in known]
    return merged | {"differences": differences} if differences else merged


def _shortfalls(reports: Sequence[Document]) -> list[str]:
    parts = [report["part"] for report in reports]
    count = parts[0]["count"]
    missing = sorted(set(range(1, count + 1)) - {part["index"] for part in parts})
    return [
        *(f"part {index}/{count} is missing" for index in missing),
        *(f"part {part['index']}/{count}: {part['stopped']}" for part in parts if part["stopped"]),
        *dict.fromkeys(shortfall for part in parts for shortfall in part["shortfalls"]),
    ]
