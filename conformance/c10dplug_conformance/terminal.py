"""What the user sees: a progress bar, then the failures, a summary by clause and the verdict."""

from __future__ import annotations

import sys
from collections import Counter

from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from .formats.document import printable
from .model import MUST, Clause, id_order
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
        self._line(
            f"{report.backend}{source} on {environment['device']}, world size {report.world_size}, "
            f"torch {environment['torch']}, Python {environment['python']}",
            "bold",
        )
        self._line(f"claims: {', '.join(['core', *sorted(report.capabilities)])}")
        if environment["variables"]:
            self._line(" ".join(f"{name}={value}" for name, value in environment["variables"].items()))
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

    def summarise(self, report: Report) -> None:
        by_clause: dict[Clause, list[Result]] = {}
        for result in sorted(report.results, key=lambda result: id_order(result.case.clause.id)):
            by_clause.setdefault(result.case.clause, []).append(result)
        in_full = sum(result.outcome is Outcome.FAILED for result in report.results) <= _FEW
        for clause, results in by_clause.items():
            if failed := [result for result in results if result.outcome is Outcome.FAILED]:
                self._failures(report, clause, failed, in_full)
        self._table(by_clause)
        self._verdict(report)

    def _failures(self, report: Report, clause: Clause, results: list[Result], in_full: bool) -> None:
        self._console.print()
        self._console.print(f"{clause.id} {clause.level.value}: {clause.rule}", style="bold red")
        self._console.print(Padding(f"fix: {clause.fix}", (0, 2), expand=False))
        for result in results:
            self._line(f"  {result.case.id}", "bold")
            for failure in result.failures if in_full else result.failures[:1]:
                observed = failure.observed if in_full else failure.observed.partition("\n")[0][:300]
                self._line(f"    rank {failure.rank}: {failure.what}: expected {failure.expected}; observed {observed}")
                if in_full and failure.detail:
                    self._line("\n".join(f"      {line}" for line in failure.detail.splitlines()), "dim")
            self._line(f"    rerun: {report.rerun_command(result.case)}", "dim")

    def _table(self, by_clause: dict[Clause, list[Result]]) -> None:
        table = Table(box=None, pad_edge=False, expand=True)
        for heading in "clause", "level", "cases":
            table.add_column(heading, no_wrap=True)
        table.add_column("rule", no_wrap=True, overflow="ellipsis", ratio=1)
        for clause, results in by_clause.items():
            if any(result.outcome is not Outcome.NOT_RUN for result in results):
                table.add_row(clause.id, clause.level.value, _counts(results), clause.rule)
        if table.rows:
            self._console.print()
            self._console.print(table)

    def _verdict(self, report: Report) -> None:
        self._console.print()
        self._console.print(_counts(report.results) + f" in {report.seconds:.0f} s")
        if refused := sum(result.outcome is Outcome.PASSED and "refused" in result.notes for result in report.results):
            self._line(f"{refused} of the passes are clean refusals of something optional")
        unclaimed = (result.case.needs for result in report.results if result.outcome is Outcome.NOT_CLAIMED)
        if names := sorted(frozenset().union(*unclaimed) - report.capabilities):
            self._line(f"not claimed: {', '.join(names)}")
        if more := report.needing_more_ranks():
            clauses = sorted({case_id.partition("[")[0] for case_id in more}, key=id_order)
            self._line(f"{len(more)} cases need a world size above {report.world_size}, in {', '.join(clauses)}")
        for case_id in report.stale_deviations:
            self._line(f"error: {case_id} passed, but the profile lists it as a deviation", "red")
        for reason in report.incomplete_because():
            self._line(f"not a full run: {reason}", "yellow")
        broken = {
            result.case.clause.id
            for result in report.results
            if result.case.clause.level is MUST and result.outcome in (Outcome.FAILED, Outcome.KNOWN_DEVIATION)
        }
        if broken:
            self._line(f"MUST clauses broken: {', '.join(sorted(broken, key=id_order))}", "red")
        size = f" at world size {report.world_size}" if report.world_size else ""
        self._line(f"{report.backend}{size}: {report.verdict.value}", f"bold {_VERDICT_COLOURS[report.verdict]}")

    def _line(self, text: str, style: str | None = None) -> None:
        """Never wrapped, so that commands can be copied and logs searched."""
        self._console.print(printable(text), style=style, soft_wrap=True)


def _counts(results: list[Result]) -> Text:
    counts = Counter(result.outcome for result in results)
    present = (outcome for outcome in _COLOURS if counts[outcome])
    return Text(", ").join(Text(f"{counts[outcome]} {outcome.value}", _COLOURS[outcome]) for outcome in present)
