"""What works, in the words of those who choose a backend."""

from __future__ import annotations

from . import document
from .document import BROKEN, Document

_SECTIONS = {
    "DDP": ("DDP",),
    "FSDP2": ("FSDP",),
    "tensor parallelism": ("DTENSOR", "MESH"),
    "pipeline parallelism": ("PIPE",),
    "torch.compile": ("COMP",),
    "checkpoints": ("CKPT",),
    "abort": ("ABORT",),
}
#: Each state, and the outcome whose colour it has.
STATES = {
    "works": "passed",
    "works as far as it ran": "partly",
    "works within torch's limits": "torch-limit",
    "fails": "failed",
    "not claimed": "not-claimed",
    "not run": "not-run",
}


def features(report: Document) -> dict[str, str]:
    too_wide = set(report["needing_more_ranks"])
    cases = [case for case in report["cases"] if case["id"] not in too_wide]
    found = {}
    for name, sections in _SECTIONS.items():
        own = [case for case in cases if case["clause"].partition("-")[0] in sections]
        is_eager = any(case["id"] in report["without_inductor"] for case in own)
        found[f"{name} without Inductor" if is_eager else name] = _state(document.counts(own))
    return found


def _state(counts: dict[str, int]) -> str:
    if any(outcome in counts for outcome in BROKEN):
        return "fails"
    if "passed" not in counts:
        return "not claimed" if set(counts) == {"not-claimed"} else "not run"
    if "not-run" in counts:
        return "works as far as it ran"
    return "works within torch's limits" if "torch-limit" in counts else "works"
