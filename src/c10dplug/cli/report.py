"""``c10dplug report``: show, convert, compare and merge the JSON reports of ``c10dplug conform``."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table

from c10dplug_conformance.errors import UsageError
from c10dplug_conformance.formats import comparison, document, files, merging, overview
from c10dplug_conformance.status import ExitStatus
from c10dplug_conformance.terminal import Terminal

_SHOWN = 3  # Cases of one clause.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0, or 1 if a case is worse than in the first report, or 2 for a usage error. "
        "With --merge it is that of `c10dplug conform`."
    )
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="JSON reports; the others are compared with the first")
    add("--merge", action="store_true", help="put the reports of `conform --part` together, and give one verdict")
    add("--only-new-failures", action="store_true", help="with --merge, do not exit 1 for known deviations")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add("--json", type=Path, metavar="FILE", help="write the merged report as JSON")
    add("--html", type=Path, metavar="FILE", help="write one HTML page, for one report or for several")
    add("--junit", type=Path, metavar="FILE", help="write one report as JUnit XML")
    add("--badge", type=Path, metavar="FILE", help="write one report as an SVG badge")
    add("--schema", action="store_true", help="print the JSON schema of a report")


def run(options: argparse.Namespace) -> int:
    if options.schema:
        print(document.schema_text(), end="")
        return ExitStatus.OK
    try:
        reports = _load_and_convert(options)
    except UsageError as error:
        print(f"c10dplug report: error: {document.printable(str(error))}", file=sys.stderr)
        return ExitStatus.USAGE_ERROR
    return _judge(reports[0], options) if options.merge else _compare(reports, options)


def _load_and_convert(options: argparse.Namespace) -> list[document.Document]:
    outputs = {name: path for name in ("json", "html", "junit", "badge") if (path := getattr(options, name))}
    if not options.files:
        raise UsageError("name a report that `c10dplug conform --json` wrote")
    if not options.merge and (options.json or options.only_new_failures):
        raise UsageError("--json and --only-new-failures go with --merge")
    if not options.merge and (options.junit or options.badge) and len(options.files) > 1:
        raise UsageError("--junit and --badge take one report, or --merge")
    reports = [document.load(path) for path in options.files]
    if options.merge:
        reports = [merging.merge(reports, [str(path) for path in options.files])]
    inputs = {f"the report {path}": path for path in options.files}
    files.check_destinations({f"--{name}": path for name, path in outputs.items()}, inputs)
    if len(reports) == 1:
        files.write_reports(reports[0], outputs)
    elif options.html:
        names = comparison.labels(reports, [str(path) for path in options.files])
        files.write(options.html, overview.to_html(reports, names).encode())
    return reports


def _judge(report: document.Document, options: argparse.Namespace) -> ExitStatus:
    if options.markdown:
        print(comparison.to_markdown([report], [report["backend"]]), end="")
    else:
        Terminal().summarise(report, options.json)
    evidence = document.evidence(report, report["incomplete_because"])
    return evidence.exit_status(bool(report["stale_deviations"]), options.only_new_failures)


def _compare(reports: Sequence[document.Document], options: argparse.Namespace) -> ExitStatus:
    names = comparison.labels(reports, [str(path) for path in options.files])
    changes = [comparison.changes(reports[0], other) for other in reports[1:]]
    if options.markdown:
        print(comparison.to_markdown(reports, names), end="")
    else:
        _print_table(["", *names], comparison.overview(reports))
        if caveats := comparison.caveats(reports, names):
            print(document.printable("\n".join(caveats)), end="\n\n")
        _print_table(["clause", "level", *names, "rule"], comparison.troubled_clauses(reports))
        for name, found in zip(names[1:], changes, strict=True):
            _print_changes(f"{names[0]} -> {name}", found)
    return ExitStatus.FAILED if any(found.regressions for found in changes) else ExitStatus.OK


def _print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if not rows:
        return
    table = Table(*map(document.printable, headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(document.printable, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 120).print(table, "")


def _print_changes(title: str, found: comparison.Changes) -> None:
    lines = [f"{title}: {len(found.regressions)} regressions, {len(found.improvements)} improvements"]
    if found.uncompared:
        lines[0] += f", {found.uncompared} cases that ran in only one"
    for clause, group in itertools.groupby(found.regressions, lambda change: change.case["clause"]):
        regressions = list(group)
        lines += [f"  regression: {c.case['id']}: {c.before} -> {c.after}" for c in regressions[:_SHOWN]]
        if len(regressions) > _SHOWN:
            lines.append(f"  and {len(regressions) - _SHOWN} more of {clause}")
    print(document.printable("\n".join(lines)))
