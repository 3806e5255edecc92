"""What the user sees: each cause when it first shows, then a summary by clause, the uses, and the verdict."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from . import bases, uses
from .formats import document
from .formats.causes import Cause, Causes, causes_of
from .formats.document import Document
from .formats.verdicts import STYLES, by_use, wrapping_command
from .model import Case
from .report import Outcome, Report, Result, Verdict, case_to_json, clause_to_json

_COLOURS = {
    Outcome.PASSED: "green",
    Outcome.FAILED: "red",
    Outcome.KNOWN_DEVIATION: "yellow",
    Outcome.TORCH_LIMIT: "yellow",
    Outcome.NOT_CLAIMED: "dim",
    Outcome.NOT_RUN: "dim",
}
_VERDICT_COLOURS = {Verdict.CONFORMANT: "green", Verdict.NONCONFORMANT: "red", Verdict.INCOMPLETE: "yellow"}
_CASES_OF_A_CAUSE = 4
_LINES_OF_OUTPUT = 6


class _Stdout:
    """When nobody reads any more, the run goes on to write its reports."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stdout, name)

    def write(self, text: str) -> None:
        try:
            sys.stdout.write(text)
            sys.stdout.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())


class Terminal:
    def __init__(self, shares_screen: bool = False) -> None:
        """``shares_screen``: the ranks write to it too."""
        stdout: Any = _Stdout()
        width = None if sys.stdout.isatty() else 120
        self._console = Console(file=stdout, highlight=False, markup=False, emoji=False, width=width)
        columns = TextColumn("{task.description:<9}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        self._progress = Progress(
            *columns,
            TextColumn("[red]{task.fields[failed]}"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._progress.add_task("starting", failed="")
        self._shares_screen, self._has_bar = shares_screen, False
        self._selected = self._judged = self._failed = 0
        self._report: Report | None = None
        self._causes: Causes

    def started(self, report: Report, selected: int) -> None:
        environment = report.environment
        source = f" ({environment['distribution']})" if environment["distribution"] else ""
        device = f"simulated {environment['device']}" if report.simulation else environment["device"]
        self._line(
            f"{report.backend}{source} on {device}, world size {report.world_size}, "
            f"torch {environment['torch']}, Python {environment['python']}",
            "bold",
        )
        if hosts := document.hosts_of(environment, document.HOSTS_NAMED):
            self._line(f"hosts: {hosts}")
        for difference in document.differences(environment):
            self._line(difference, "yellow")
        if environment.get("library"):
            self._line(f"library: {environment['library']}")
        self._line(f"claims: {', '.join(['core', *sorted(report.capabilities)])}")
        if report.missing:
            self._line(f"lacks: {', '.join(report.missing)}")
        if environment["variables"]:
            self._line(" ".join(f"{name}={value}" for name, value in environment["variables"].items()))
        if report.sharing:
            variables = " ".join(f"{name}={value}" for name, value in report.sharing.variables.items())
            self._line(f"ranks share a device{', with ' if variables else ''}{variables}")
        for warning in environment.get("plugin", {}).get("warnings", ()):
            self._line(f"warning: {warning}", "yellow")
        self._report, self._causes, self._selected = report, Causes(environment), selected
        self._progress.reset(self._task, total=selected, failed="")
        self._has_bar = self._console.is_terminal and selected > 1 and not self._shares_screen  # One may be debugged.
        if self._has_bar:
            self._progress.start()

    def judged(self, result: Result) -> None:
        self._judged += 1
        if result.outcome is Outcome.FAILED:
            self._failed += 1
            self._show_failure(result)
        failed = f"{self._failed} failed" if self._failed else ""
        self._progress.update(self._task, completed=self._judged, description=result.case.clause.id, failed=failed)
        if not self._has_bar and self._judged % 250 == 0:
            self._line(f"{self._judged}/{self._selected} {failed}".strip())

    def _show_failure(self, result: Result) -> None:
        assert self._report is not None
        cause = self._causes.add(case_to_json(result, self._report.command, self._report.starts))
        if len(cause.cases) == 1:
            self._console.print()
            for style, line in describe_cause(cause, clause_to_json(result.case.clause)):
                self._line(line, style)
        elif len(cause.cases) <= _CASES_OF_A_CAUSE:
            more = ", and more that are not listed" if len(cause.cases) == _CASES_OF_A_CAUSE else ""
            self._line(f"also {result.case.id}{more}: {cause.headline[:80]}", "dim")

    def shrunk(self, result: Result) -> None:
        self._line(f"\nThe shortest program that was found to fail like {result.case.id}:\n", "bold")
        self._line(result.notes["script"])

    def heard(self, case: Case, rank: int, text: str) -> None:
        self._line(f"rank {rank} wrote this in {case.id}, which passed; -s shows all that the ranks write:", "yellow")
        self._line("\n".join(f"  {line}" for line in text.splitlines()[:_LINES_OF_OUTPUT]))

    def close(self) -> None:
        if self._has_bar:
            self._progress.stop()

    def summarise(self, report: Document, stored_at: Path | None = None) -> None:
        by_clause, causes = document.by_clause(report), causes_of(report)
        clauses = {clause["id"]: clause for clause in report["clauses"]}
        for cause in causes if self._report is None else ():  # A run has shown them already.
            self._console.print()
            for style, line in describe_cause(cause, clauses[cause.cases[0]["clause"]]):
                self._line(line, style)
        self._table(by_clause)
        self._console.print()
        self._uses(report)
        self._causes_in_short(causes, report)
        self._verdict(report)
        if command := wrapping_command(report, str(stored_at or "report.json")):
            first = "" if stored_at else ", after a run with --json report.json"
            self._line(f"A plugin round it derives what it lacks or gets wrong. To write one{first}:\n  {command}")

    def _table(self, by_clause: list[tuple[Document, list[Document]]]) -> None:
        table = Table(box=None, pad_edge=False, expand=True)
        for heading in "clause", "level", "cases":
            table.add_column(heading, no_wrap=True)
        table.add_column("rule", no_wrap=True, overflow="ellipsis", ratio=1)
        for clause, cases in by_clause:
            if any(case["outcome"] != "not-run" for case in cases):
                table.add_row(clause["id"], clause["level"], _counts(cases), clause["rule"])
        if len(table.rows) > 1:
            self._console.print()
            self._console.print(table)

    def _uses(self, report: Document) -> None:
        for use in by_use(report):
            if use.state != uses.NOT_RUN or (use.reasons and not _is_chosen(report)):
                self._line(f"{use.name}: {use.state}", _COLOURS[Outcome(STYLES[use.state])])
                for reason in use.reasons:
                    self._line(f"  {reason}")
        for method, forms in document.missing_methods(report).items():
            self._line(f"missing: {method}, for {', '.join(forms)}", "red")

    def _causes_in_short(self, causes: list[Cause], report: Document) -> None:
        for cause in causes if sum(len(cause.cases) for cause in causes) > 1 else ():
            only = f", only with {conditions}" if (conditions := cause.conditions(report)) else ""
            where = f"{len(cause.cases)} case{'s' * (len(cause.cases) > 1)} of {', '.join(cause.clauses)}{only}"
            self._line(f"cause: {cause.headline} ({where})", "red" if cause.cases[0]["level"] == "MUST" else "yellow")

    def _verdict(self, report: Document) -> None:
        self._console.print((_counts(report["cases"]) or "no case") + f" in {report['seconds']:.0f} s")
        if skipped := sum(case["outcome"] == "not-run" and uses.blocks(case) for case in report["cases"]):
            self._line(f"{skipped} of those that did not run need something that is missing")
        if refused := sum(map(document.is_refusal, report["cases"])):
            self._line(f"{refused} of the passes are clean refusals of something optional")
        unclaimed = (case.get("reason", "") for case in report["cases"] if case["outcome"] == "not-claimed")
        if names := sorted({name for reason in unclaimed for name in reason.removeprefix("needs ").split(", ")}):
            self._line(f"not claimed: {', '.join(names)}")
        for caveat in *document.caveats(report), *document.gaps(report):
            if not (_is_chosen(report) and caveat in document.left_out(report)):
                self._line(caveat, "yellow")
        for case_id in report["stale_deviations"]:
            self._line(f"error: {case_id} passed, but the profile lists it as a deviation", "red")
        if broken := document.broken_clauses(report):
            self._line(f"MUST clauses broken: {', '.join(broken)}", "red")
        for meaning, ids in document.breaches(report).items():
            self._line(f"{meaning}: {', '.join(ids)}")
        size = f" at world size {report['world_size']}" if report["world_size"] else ""
        if len(report["environment"].get("hosts", ())) > 1:
            size += f" on {document.hosts_of(report['environment'], document.HOSTS_NAMED)}"
        colour = _VERDICT_COLOURS[Verdict(report["verdict"])]
        self._line(f"{report['backend']}{size}: {report['verdict']}", f"bold {colour}")

    def _line(self, text: str, style: str | None = None) -> None:
        """Never wrapped, so that commands can be copied and logs searched."""
        self._console.print(document.printable(text), style=style, soft_wrap=True)


def describe_cause(cause: Cause, clause: Document) -> list[tuple[str | None, str]]:
    """The style and the text of each line."""
    case, failure = cause.cases[0], cause.failure
    lines: list[tuple[str | None, str]] = [("bold red" if case["level"] == "MUST" else "bold yellow", cause.headline)]
    lines += [(None, f"  at {frame}") for frame in cause.trace]
    lines += [("bold", f"  hint: {cause.hint}")] if cause.hint else []
    lines.append((None, f"  {case['id']} failed on {document.describe_failure(failure, in_full=False)}"))
    lines += [(None, f"  call: {cause.call}")] if cause.call and not cause.missing else []
    if cause.breaks_its_clause:
        lines.append(("dim", f"  {clause['level']} ({bases.label(clause['basis'])}): {clause['rule']}"))
    if fix := cause.fix(clause):
        lines.append((None, f"  fix: {fix}"))
    output = case.get("output", {})
    if (rank := str(failure["rank"]) if str(failure["rank"]) in output else next(iter(output), None)) is not None:
        lines += [
            ("dim", f"  rank {rank} wrote: {line[:200]}") for line in output[rank].splitlines()[-_LINES_OF_OUTPUT:]
        ]
    return [*lines, *(("dim", f"  rerun: {line}") for line in case["rerun"].splitlines())]


def _is_chosen(report: Document) -> bool:
    return any(gap.startswith(("-k ", "--last-failed ")) for gap in report["incomplete_because"])


def _counts(cases: list[Document]) -> Text:
    counts = document.counts(cases).items()
    return Text(", ").join(Text(f"{count} {outcome}", _COLOURS[Outcome(outcome)]) for outcome, count in counts)
