"""What each release came to: one file for each, and the table that is made of them."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from .plan import BACKENDS, PYTHONS, STEPS

FOLDER = Path(__file__).with_name("results")
_TABLE = re.compile(r"(?<=^<!-- releases -->\n).*?(?=^<!-- /releases -->$)", re.DOTALL | re.MULTILINE)


@dataclass
class Step:
    """The tests, or the suite on one backend."""

    #: `passed` or `failed` for the tests, the report's verdict for the suite, or `no report`.
    verdict: str
    seconds: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)
    torch_limits: list[str] = field(default_factory=list)
    #: If it was run again by itself, on a later commit than its release's.
    commit: str | None = None

    @property
    def good(self) -> bool:
        return self.verdict in ("passed", "conformant") and not self.failed


@dataclass
class Result:
    torch: str
    python: str
    platform: str
    commit: str
    date: str
    #: By `tests` or a backend's name. One that did not run is absent.
    steps: dict[str, Step] = field(default_factory=dict)

    def after(self, earlier: Result | None) -> Result:
        """Keep the earlier steps that this run left out, if those were of the same torch and Python."""
        if earlier is None or earlier.steps.keys() <= self.steps.keys() or earlier._setting != self._setting:
            return self
        again = {name: replace(step, commit=self.commit) for name, step in self.steps.items()}
        return replace(earlier, steps=earlier.steps | again)

    @property
    def _setting(self) -> tuple[str, ...]:
        return self.torch, self.python, self.platform


def of_tests(junit: Path, status: int) -> Step:
    if not junit.exists():
        return Step("no report")
    root = ElementTree.parse(junit).getroot()
    cases = list(root.iter("testcase"))
    broken = [case for case in cases if case.find("failure") is not None or case.find("error") is not None]
    skipped = sum(case.find("skipped") is not None for case in cases if case not in broken)
    counts = {"passed": len(cases) - len(broken) - skipped, "failed": len(broken), "skipped": skipped}
    return Step(
        "passed" if status == 0 and counts["passed"] else "failed",
        round(sum(float(suite.get("time", 0)) for suite in root.iter("testsuite"))),
        counts,
        [f"{case.get('classname')}::{case.get('name')}" for case in broken],
    )


def of_suite(path: Path) -> Step:
    if not path.exists():
        return Step("no report")
    report = json.loads(path.read_text())

    def cases(outcome: str) -> list[str]:
        return [case["id"] for case in report["cases"] if case["outcome"] == outcome]

    return Step(report["verdict"], round(report["seconds"]), report["counts"], cases("failed"), cases("torch-limit"))


def save(release: str, result: Result, folder: Path = FOLDER) -> None:
    folder.mkdir(exist_ok=True)
    (folder / f"{release}.json").write_text(json.dumps(asdict(result), indent=1) + "\n")


def load(release: str, folder: Path = FOLDER) -> Result | None:
    if not (path := folder / f"{release}.json").exists():
        return None
    fields: dict[str, Any] = json.loads(path.read_text())
    steps = {name: Step(**step) for name, step in fields.pop("steps").items()}
    return Result(**fields, steps=steps)


def table(folder: Path = FOLDER) -> str:
    rows = [["torch", "Python", "The tests' core", *(f"`{name}`" for name in BACKENDS), "torch's limits", "Commit"]]
    rows.append(["---"] * len(rows[0]))
    for release in PYTHONS:
        if (result := load(release, folder)) is None:
            rows.append([release, "", *["Not run"] * len(STEPS), "", ""])
            continue
        cells = [_cell(result.steps.get(name)) for name in STEPS]
        clauses = sorted({case.partition("[")[0] for step in result.steps.values() for case in step.torch_limits})
        commits = dict.fromkeys(f"`{step.commit or result.commit}`" for step in result.steps.values())
        rows.append([result.torch, result.python, *cells, ", ".join(clauses), ", ".join(commits)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _cell(step: Step | None) -> str:
    if step is None:
        return "Not run"
    counts = [f"{n:,} {outcome}" for outcome in ("passed", "failed", "skipped") if (n := step.counts.get(outcome))]
    verdict = [] if step.verdict == "passed" else [step.verdict.capitalize()]
    text = ": ".join(filter(None, [*verdict, ", ".join(counts)]))
    return text if step.good else f"**{text}**"


def with_table(page: str, folder: Path = FOLDER) -> str:
    """Return the page with today's table between its markers."""
    text, found = _TABLE.subn(lambda _: f"\n{table(folder)}\n", page)
    if found != 1:
        raise ValueError("the page needs the lines <!-- releases --> and <!-- /releases -->, once")
    return text
