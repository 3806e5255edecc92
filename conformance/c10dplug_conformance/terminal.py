"""What the user sees: a progress bar, then the failures, a summary by clause and the verdict."""

from __future__ import annotations

import sys

from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from .formats import document
from .formats.document import Document
from .report import Outcome, Report, Result, Verdict

_COLOURS = {
    Outcome.PASSED: "green",
    Outcome.FAILED: "red",
    Outcome.KNOWN_DEVIATION: "yellow",
    Outcome.TORCH_LIMIT: "yellow",
    Outcome.NOT_CLAIMED: "dim",
    Outcome.NOT_RUN: "dim",
}
_VERDICT_COLOURS = {Verdict.CONFORMANT: "green", Verdict.NONCONFORMANT: "red", Verdict.INCOMPLETE: "yellow"}
#: With no more failed cases than this, each is shown with every rank's traceback or stack.
_FEW = 3


class Terminal:
    def __init__(self) -> None:
        width = None if sys.stdout.isatty() else 120
        self._console = Console(highlight=False, markup=False, emoji=False, width=width)
        columns = TextColumn("{task.description:<9}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        self._progress = Progress(
            *columns,
            TextColumn("[red]{task.fields[failed]}"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stderr=False,
        )
        self._task = self._progress.add_task("starting", failed="")
        self._selected = self._judged = self._failed = 0

    def started(self, report: Report, selected: int) -> None:
        environment = report.environment
        source = f" ({environment['distribution']})" if environment["distribution"] else ""
        device = f"simulated {environment['device']}" if report.simulation else environment["device"]
        self._line(
            f"{report.backend}{source} on {device}, world size {report.world_size}, "
            f"torch {environment['torch']}, Python {environment['python']}",
            "bold",
        )
        self._line(f"claims: {', '.join(['core', *sorted(report.capabilities)])}")
        if environment["variables"]:
            self._line(" ".join(f"{name}={value}" for name, value in environment["variables"].items()))
        if report.sharing:
            variables = " ".join(f"{name}={value}" for name, value in report.sharing.variables.items())
            self._line(f"ranks share a device{', with ' if variables else ''}{variables}")
        self._selected = selected
        self._progress.reset(self._task, total=selected, failed="")
        if self._console.is_terminal:
            self._progress.start()

    def judged(self, result: Result) -> None:
        self._judged += 1
        self._failed += result.outcome is Outcome.FAILED
        failed = f"{self._failed} failed" if self._failed else ""
        self._progress.update(self._task, completed=self._judged, description=result.case.clause.id, failed=failed)
        if not self._console.is_terminal and self._judged % 250 == 0:
            self._line(f"{self._judged}/{self._selected} {failed}".strip())

    def close(self) -> None:
        if self._console.is_terminal:
            self._progress.stop()

    def summarise(self, report: Document) -> None:
        by_clause = document.by_clause(report)
        in_full = report["counts"].get("failed", 0) <= _FEW
        for clause, cases in by_clause:
            if failed := [case for case in cases if case["outcome"] == "failed"]:
                self._failures(clause, failed, in_full)
        self._table(by_clause)
        self._verdict(report)

    def _failures(self, clause: Document, cases: list[Document], in_full: bool) -> None:
        self._console.print()
        self._console.print(f"{clause['id']} {clause['level']}: {clause['rule']}", style="bold red")
        self._console.print(Padding(f"fix: {clause['fix']}", (0, 2), expand=False))
        for case in cases:
            self._line(f"  {case['id']}", "bold")
            for failure in case["failures"] if in_full else case["failures"][:1]:
                self._line(f"    {document.describe_failure(failure, in_full)}")
                if in_full and failure["detail"]:
                    self._line("\n".join(f"      {line}" for line in failure["detail"].splitlines()), "dim")
            self._line(f"    rerun: {case['rerun']}", "dim")

    def _table(self, by_clause: list[tuple[Document, list[Document]]]) -> None:
        table = Table(box=None, pad_edge=False, expand=True)
        for heading in "clause", "level", "cases":
            table.add_column(heading, no_wrap=True)
        table.add_column("rule", no_wrap=True, overflow="ellipsis", ratio=1)
        for clause, cases in by_clause:
            if any(case["outcome"] != "not-run" for case in cases):
                table.add_row(clause["id"], clause["level"], _counts(cases), clause["rule"])
        if table.rows:
            self._console.print()
            self._console.print(table)

    def _verdict(self, report: Document) -> None:
        self._console.print()
        self._console.print((_counts(report["cases"]) or "no case") + f" in {report['seconds']:.0f} s")
        if refused := sum(map(document.is_refusal, report["cases"])):
            self._line(f"{refused} of the passes are clean refusals of something optional")
        unclaimed = (case.get("reason", "") for case in report["cases"] if case["outcome"] == "not-claimed")
        if names := sorted({name for reason in unclaimed for name in reason.removeprefix("needs ").split(", ")}):
            self._line(f"not claimed: {', '.join(names)}")
        if more := set(report["needing_more_ranks"]):
            clauses = ", ".join(document.clauses_of(report, more))
            self._line(f"{len(more)} cases need a world size above {report['world_size']}, in {clauses}")
        for caveat in *document.caveats(report), *document.gaps(report):
            self._line(caveat, "yellow")
        for case_id in report["stale_deviations"]:
            self._line(f"error: {case_id} passed, but the profile lists it as a deviation", "red")
        if broken := document.broken_clauses(report):
            self._line(f"MUST clauses broken: {', '.join(broken)}", "red")
        size = f" at world size {report['world_size']}" if report["world_size"] else ""
        colour = _VERDICT_COLOURS[Verdict(report["verdict"])]
        self._line(f"{report['backend']}{size}: {report['verdict']}", f"bold {colour}")

    def _line(self, text: str, style: str | None = None) -> None:
        """Never wrapped, so that commands can be copied and logs searched."""
        self._console.print(document.printable(text), style=style, soft_wrap=True)


def _counts(cases: list[Document]) -> Text:
    counts = document.counts(cases).items()
    return Text(", ").join(Text(f"{count} {outcome}", _COLOURS[Outcome(outcome)]) for outcome, count in counts)
