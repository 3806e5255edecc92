"""Finding the capabilities of a backend that states none, by trying each."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection

from .catalog import all_cases
from .formats.causes import has_wrong_values
from .pool.launcher import Launcher
from .pool.pool import CannotJoinError, Pool
from .target import Target

#: The simplest case that needs each capability. One comes after those that its case needs too.
PROBES = {
    "streams": "STREAM-3[all_reduce-wait]",
    "p2p": "P2P-1[world]",
    "concurrent-p2p": "P2P-6[send-size600000]",
    "tags": "P2P-3[size3-small]",
    "any-source": "P2P-5[recv-world]",
    "coalescing": "COAL-2[all_reduce-sync]",
    "abort": "ABORT-1[all_reduce-wait]",
    "errors": "ERR-4",
    "agreement": "ERR-13[reduction]",
    "mem-allocator": "MEM-1[float32-size5-all_ranks]",
    "sparse": "VAL-22[overlapping-sync]",
    "allgather-coalesced": "VAL-1[all_gather_coalesced-float32-sync]",
    "gather-single": "VAL-3[gather_single]",
    "split": "GRP-7[whole]",
    "reconfigure": "ELASTIC-1",
    "shrink": "ELASTIC-5[default-killed-abort]",
    "symmetric-memory": "SYMM-1[empty]",
    "completion-hooks": "HOOK-1",
    "monitored-barrier": "ERR-10[first]",
}


#: Cases that do not need these still do more if they are there. They are quick to try.
_ALWAYS = {"streams", "p2p", "concurrent-p2p", "tags", "coalescing", "sparse", "allgather-coalesced", "gather-single"}
#: A wrong value is how a backend shows that it lacks one of these. For any other it is a fault.
_ABSENT_IF_WRONG = {"tags", "agreement", "abort", "errors"}
_SECONDS = 15


def probe(launcher: Launcher, target: Target, needed: Collection[str]) -> dict[str, str | None]:
    """For each capability that was tried, None if it answered, or else what happened."""
    answers: dict[str, str | None] = {}
    found = target.capabilities
    for capability, case_id in PROBES.items():
        case, claims = all_cases().get(case_id), found | {capability}
        if not case or not case.needs <= claims or case.ranks > target.world_size:
            continue
        if capability not in {*_ALWAYS, *needed} or (capability == "streams" and not target.has_streams):
            continue
        with contextlib.closing(Pool(launcher, dataclasses.replace(target, capabilities=claims))) as pool:
            try:
                pool.prepare_for(case)
            except CannotJoinError:  # The run will say so.
                break
            failures = pool.run(case, seconds=_SECONDS).failures
        if not failures or (capability not in _ABSENT_IF_WRONG and has_wrong_values(dataclasses.asdict(failures[0]))):
            answers[capability], found = None, claims
        else:
            answers[capability] = f"{case_id}: {failures[0].what}: {failures[0].observed}".partition("\n")[0][:300]
    return answers
