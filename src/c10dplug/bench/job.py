"""A whole run of the command."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from c10dplug.bench.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Job:
    backends: tuple[str, ...]
    plan: Plan
    device: str | None
    imports: tuple[str, ...]
    share_device: bool
    options: str | None
    timeout: float
    json: Path | None
    plot: Path | None

    simulation: str | None
    """What stands in for the device, if it is simulated."""
