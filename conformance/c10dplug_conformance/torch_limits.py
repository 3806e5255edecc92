"""Cases that no Python backend can pass on some torch releases, because of torch itself.

They still run. A failure is reported as ``torch-limit`` and does not count against the backend.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .model import Case
from .patterns import matches
from .report import Failure


@dataclass(frozen=True)
class TorchLimit:
    cases: tuple[str, ...]
    #: All of them if empty.
    releases: tuple[str, ...]
    evidence: str
    #: What the failure has to say, if the limit holds only for some devices.
    symptom: str = ""
    #: Whether torch itself can crash or hang a rank here. Otherwise that counts against the backend.
    fatal: bool = False


TORCH_LIMITS = (
    TorchLimit(
        ("REG-2[*-thread]", "*-wait_tensor_thread*"),
        ("2.8", "2.9", "2.10"),
        "torch keeps one work registry for each thread, so wait_tensor on another thread finds nothing to wait for. "
        "Stock Gloo fails these cases too.",
    ),
    TorchLimit(
        ("PIPE-1",),
        ("2.9",),
        "torch's pipeline stages first send an int64 into a float32 tensor. Stock Gloo ends the process too.",
        fatal=True,
    ),
    TorchLimit(
        ("MODE-4[gather_single]",),
        ("2.16",),
        "The debug wrapper does not forward gather_single to the backend.",
    ),
    TorchLimit(
        ("DDP-1[unused_parameters]", "DDP-1[static_graph]"),
        (),
        "DDP asks the device for pinned memory, which a PrivateUse1 device written in Python cannot supply.",
        symptom="implement `getPinnedMemoryAllocator`",
    ),
)


def limit_for(case: Case, release: str, failures: Sequence[Failure]) -> TorchLimit | None:
    fatal = any(failure.kind in ("crash", "hang") for failure in failures)
    for limit in TORCH_LIMITS:
        applies = release in (limit.releases or [release]) and any(matches(pattern, case) for pattern in limit.cases)
        if applies and limit.symptom in failures[0].observed and (limit.fatal or not fatal):
            return limit
    return None
