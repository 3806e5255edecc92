"""A badge for a backend's README."""

from __future__ import annotations

from .. import uses
from ..patterns import release_of
from . import document
from .document import Document
from .rendering import render

_GREEN, _AMBER, _RED, _GREY = "#1a7f37", "#9a6700", "#b3202b", "#6e7781"


def to_svg(report: Document) -> str:
    working = [name for name, state in report["uses"].items() if state == uses.WORKS]
    if report["verdict"] == "conformant":
        message, colour = "conformant", _GREEN
    elif working:
        message, colour = f"works for {len(working)} of {len(report['uses'])} uses", _AMBER
    else:
        message, colour = report["verdict"], _RED if report["verdict"] == "nonconformant" else _GREY
    marks = ["simulated"] * ("simulation" in report) + ["unverified"] * (not document.is_verified(report))
    return render(
        "badge.svg.jinja",
        label=f"c10d, torch {release_of(report['environment'].get('torch', '?'))}",
        message=", ".join([message, *marks]),
        colour=_GREY if marks else colour,
        title=f"{report['backend']} is {report['verdict']}, and works for: {', '.join(working) or 'no use'}",
    )
