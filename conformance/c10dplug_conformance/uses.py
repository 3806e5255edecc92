"""The uses of a backend: for each kind of program, the cases that it relies on."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from .patterns import compiled

WORKS, FAILS, NOT_CLAIMED, NOT_RUN = "works", "fails", "not-claimed", "not-run"

#: Right values at the core's dtypes, in any group and at any size, behind a late peer and on streams.
PLAIN = (
    *("VAL-1", "VAL-2", "VAL-3", "VAL-4", "VAL-5", "VAL-6", "VAL-25", "LIM-4", "GRP-9"),
    *("WORK-1", "WORK-10", "STREAM-1", "STREAM-4"),
)
_WAITS = "blocking", "wait", "wait_tensor"
_MESSAGES = "send_recv", "batch_isend_irecv"
_FUNCTIONAL = tuple(
    f"functional.{op}" for op in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")
)


@dataclass(frozen=True)
class Use:
    meaning: str
    #: Clause ids, and case ids in which ``*`` stands for any text.
    cases: tuple[str, ...]
    #: The forms whose plain cases it relies on too.
    forms: tuple[str, ...] = ()
    needs: frozenset[str] = frozenset()

    def relies_on(self, case: Mapping[str, Any]) -> bool:
        """``case`` is that of a report."""
        params = case["params"]
        if case["clause"] in PLAIN and params.get("op") in self.forms:
            return params.get("way", "wait") in _WAITS
        return any(compiled(each).match(case["id"] if "[" in each else case["clause"]) for each in self.cases)


USES = {
    "collectives": Use(
        "the collectives of `torch.distributed`, called by hand",
        ("VAL-17", "VAL-24", "WORK-4[blocking]", "WORK-4[wait]", "OBJ-1", "GRP-1", "GRP-2", "STORE-1", "END-1"),
        (
            *("all_reduce", "broadcast", "reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter"),
            *("reduce_scatter_tensor", "all_to_all", "all_to_all_single", "gather", "scatter"),
        ),
    ),
    "data-parallel": Use(
        "DistributedDataParallel",
        ("DDP-1", "VAL-24", "WORK-2[all_reduce-*", "WORK-7[all_reduce-*", "WORK-4[blocking]"),
        ("all_reduce", "broadcast", "all_gather"),
    ),
    "sharded": Use(
        "FSDP2, HSDP and distributed checkpoints",
        ("FSDP-1", "MESH-2[hsdp]", "CKPT-1", "GRP-6", "VAL-12[reduce_scatter_tensor-*", "VAL-12[all_reduce-*"),
        ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"),
    ),
    "model-parallel": Use(
        "tensor, pipeline and expert parallelism",
        ("DTENSOR-*", "MESH-1", "MESH-2[fsdp_over_tp]", "PIPE-1", "EXPERT-1", "COAL-1", "P2P-1", "P2P-2", "GRP-6"),
        (*_FUNCTIONAL, *_MESSAGES),
        frozenset({"p2p"}),
    ),
    "compiled": Use(
        "collectives under `torch.compile`",
        ("COMP-1", "COMP-2", "REG-1", "REG-4[all_reduce-*", "REG-12", "REG-13"),
        _FUNCTIONAL,
    ),
    "serving": Use(
        "inference servers: tensor-parallel decoding, experts, and groups of their own",
        ("SERVE-*", "EXPERT-1", "VAL-17", "STREAM-5[all_reduce-blocking]", "STREAM-5[all_gather_into_tensor-blocking]"),
        ("all_reduce", "broadcast", "all_gather_into_tensor", "all_to_all_single"),
    ),
    "fault-tolerance": Use(
        "outliving a rank that dies or stalls",
        ("ABORT-*", "ERR-1", "ERR-2", "ERR-5", "ERR-6", "ERR-7", "ERR-9", "ERR-11", "STORE-2", "ELASTIC-*"),
        needs=frozenset({"abort", "errors"}),
    ),
}


def cases_of(use: str, report: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those that apply to the backend, and that a default run at this world size can have on its hardware."""
    left_out = {*report["needing_more_ranks"], *report["needing_large"], *report["out_of_reach"]}
    cases = (case for case in report["cases"] if case["id"] not in left_out and case["outcome"] != "not-claimed")
    return [case for case in cases if case["level"] == "MUST" and USES[use].relies_on(case)]


def blocks(case: Mapping[str, Any]) -> bool:
    return case["outcome"] in ("failed", "known-deviation") or "missing" in case.get("notes", {})


def states(report: Mapping[str, Any]) -> dict[str, str]:
    return {name: _state(use, cases_of(name, report), report) for name, use in USES.items()}


def _state(use: Use, cases: Collection[Mapping[str, Any]], report: Mapping[str, Any]) -> str:
    if report["world_size"] and (absent := use.needs.difference(report["capabilities"])):
        # A filtered run probes only what its cases need.
        return NOT_RUN if absent.isdisjoint(report["environment"].get("unanswered", absent)) else NOT_CLAIMED
    if any(map(blocks, cases)):
        return FAILS
    has_all_passed = {case["outcome"] for case in cases} == {"passed"}
    return WORKS if has_all_passed and report["world_size"] > 1 else NOT_RUN
