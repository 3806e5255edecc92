"""Which cases of each backend failed when they last ran, and at which world size, in the user's cache."""

from __future__ import annotations

import contextlib
import os
import re
import urllib.parse
from pathlib import Path

from .errors import UsageError
from .formats import files
from .report import Outcome, Report


def _path(backend: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "c10dplug", f"failed-{urllib.parse.quote(backend.lower(), safe='')}.txt")


def failed_last(backend: str) -> dict[str, int]:
    try:
        text = _path(backend).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return {}
    return {case_id: int(size) for case_id, size in re.findall(r"^(\S+) ([1-9]\d{0,5})$", text, re.MULTILINE)}


def remember(report: Report) -> None:
    """Only a pass at the same world size clears a failure. A cache that cannot be written does not spoil the run."""
    after = dict(before := failed_last(report.backend))
    for result in report.results:
        if result.outcome is Outcome.FAILED:
            after[result.case.id] = report.world_size
        elif result.outcome is not Outcome.NOT_RUN and after.get(result.case.id) == report.world_size:
            del after[result.case.id]
    if after != before:
        with contextlib.suppress(OSError, UsageError):
            (path := _path(report.backend)).parent.mkdir(parents=True, exist_ok=True)
            files.write(path, "".join(f"{case_id} {size}\n" for case_id, size in sorted(after.items())).encode())
