"""JUnit XML, for CI systems: a test suite for each clause."""

from __future__ import annotations

from xml.etree import ElementTree

from .. import bases
from .document import HOSTS_NAMED, Document, by_clause, caveats, describe_failure, hosts_of, left_out, printable


def to_junit(report: Document) -> str:
    root = ElementTree.Element("testsuites", name=printable(report["backend"]), time=str(report["seconds"]))
    hosts = {"hostname": named} if (named := hosts_of(report["environment"], HOSTS_NAMED)) else {}
    for clause, cases in by_clause(report):
        suite = _add(
            root, "testsuite", name=clause["id"], time=f"{sum(case['seconds'] for case in cases):.3f}", **hosts
        )
        for case in cases:
            _add_case(suite, report, clause, case)
    _add_verdict(root, report)
    for element in root, *root:
        for attribute, tag in ("tests", "testcase"), ("failures", "failure"), ("errors", "error"):
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    for suite in root:
        suite.set("skipped", str(len(suite.findall(".//skipped"))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _add_case(suite: ElementTree.Element, report: Document, clause: Document, case: Document) -> None:
    classname = f"{report['backend']}.{clause['id']}"
    element = _add(suite, "testcase", name=case["id"], classname=classname, time=str(case["seconds"]))
    if case["outcome"] == "failed":
        lines = [f"{clause['level']}: {clause['rule']}", f"fix: {clause['fix']}", f"rerun: {case['rerun']}"]
        lines.append(f"basis: {bases.describe(clause['basis'])}")
        lines += [f"\n{describe_failure(failure)}\n{failure['detail']}".rstrip() for failure in case["failures"]]
        lines += [f"\nrank {rank} wrote:\n{text}" for rank, text in case.get("output", {}).items()]
        message = describe_failure(case["failures"][0], in_full=False)
        _add(element, "failure", type=clause["level"], message=message).text = printable("\n".join(lines))
    elif case["outcome"] != "passed":
        _add(element, "skipped", message=f"{case['outcome']}: {case.get('reason', '')}")


def _add_verdict(root: ElementTree.Element, report: Document) -> None:
    """A run that is not conformant must not look green merely because no case failed."""
    shows = report["verdict"] == "conformant" or root.find(".//failure[@type='MUST']") is not None
    said = caveats(report)
    # What was left out cannot qualify a failure.
    if shows and said == (left_out(report) if report["verdict"] == "nonconformant" else []):
        return
    case = _add(_add(root, "testsuite", name="verdict"), "testcase", name="verdict", classname=report["backend"])
    if report["verdict"] == "incomplete":
        _add(case, "error", type="incomplete", message="; ".join(report["incomplete_because"]))
    elif report["verdict"] == "nonconformant":
        message = "MUST cases failed" if shows else "the profile lists deviations from MUST clauses"
        _add(case, "failure", type="nonconformant", message=message)
    if said:
        _add(case, "system-out").text = printable("\n".join(said))


def _add(parent: ElementTree.Element, tag: str, **attributes: str) -> ElementTree.Element:
    return ElementTree.SubElement(parent, tag, {name: printable(value) for name, value in attributes.items()})
