"""Which cases of each backend failed when they last ran, in the user's cache."""

from __future__ import annotations

import contextlib
import os
import urllib.parse
from pathlib import Path

from .errors import UsageError
from .formats import files
from .report import Outcome, Report


def _path(backend: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "c10dplug", f"failed-{urllib.parse.quote(backend.lower(), safe='')}.txt")


def failed_last(backend: str) -> frozenset[str]:
    try:
        return frozenset(_path(backend).read_text(encoding="utf-8", errors="replace").split())
    except OSError:
        return frozenset()


def remember(report: Report) -> None:
    """A case that did not run stays as it was. A cache that cannot be written does not spoil the run."""
    before = failed_last(report.backend)
    ran = {result.case.id: result.outcome for result in report.results if result.outcome is not Outcome.NOT_RUN}
    after = (before - ran.keys()) | {case_id for case_id, outcome in ran.items() if outcome is Outcome.FAILED}
    if after != before:
        with contextlib.suppress(OSError, UsageError):
            (path := _path(report.backend)).parent.mkdir(parents=True, exist_ok=True)
            files.write(path, "".join(f"{case_id}\n" for case_id in sorted(after)).encode())
