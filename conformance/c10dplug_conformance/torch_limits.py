"""Cases that no Python backend can pass on some torch releases, because of torch itself.

They still run. A failure is reported as ``torch-limit`` and does not count against the backend.
"""

from __future__ import annotations

from dataclasses import dataclass

from .model import Case
from .patterns import matches


@dataclass(frozen=True)
class TorchLimit:
    cases: str
    releases: tuple[str, ...]
    evidence: str


TORCH_LIMITS: tuple[TorchLimit, ...] = ()


def limit_for(case: Case, release: str) -> TorchLimit | None:
    return next((limit for limit in TORCH_LIMITS if release in limit.releases and matches(limit.cases, case)), None)
