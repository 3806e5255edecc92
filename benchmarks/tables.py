"""Figures as docs/performance.md shows them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in (headings, *rows)]
    print(f"### {title}\n", lines[0], "|---" * len(headings) + "|", *lines[1:], "", sep="\n", flush=True)


def judged(ratio: float, target: float | None) -> str:
    """A miss is in bold."""
    return f"**{ratio:.2f}**" if target is not None and ratio > target else f"{ratio:.2f}"
