"""What a report says that a plugin can leave to the backend it wraps.

Hooks get flat, contiguous tensors that are not empty, and each handle is waited for once. So only cases of that kind
count. The framework cures the other faults.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from c10dplug.derive.arithmetic import refusal
from c10dplug.hookspec import BackendInfo, ReduceOp
from c10dplug_conformance.formats import document
from c10dplug_conformance.formats.causes import has_wrong_values
from c10dplug_conformance.formats.document import Document

#: The suite's form of an operation that reaches the method which each hook calls.
FORMS = {
    "all_reduce": "all_reduce",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "all_gather": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter_tensor",
    "all_to_all": "all_to_all_single",
    "gather": "gather",
    "scatter": "scatter",
    "barrier": "barrier",
    "send": "send_recv",
}
DTYPES = [str(dtype).removeprefix("torch.") for dtype in BackendInfo.dtypes]
#: How many collectives WORK-10 has in flight.
MOST_IN_FLIGHT = 8
#: In bytes. torch aligns its own allocations to this.
ALIGNMENT = 64

#: Their failures may be those of one dtype or reduction.
_OF_VALUES = {
    *("VAL-1", "VAL-8", "VAL-9", "VAL-12", "VAL-13", "VAL-14", "VAL-15", "VAL-23", "VAL-28", "LIM-9"),
    *("NUM-1", "NUM-2", "NUM-3", "NUM-4", "NUM-5", "NUM-8"),
}
#: Their failures are those of the method.
_OF_METHODS = {
    *("VAL-2", "VAL-3", "VAL-4", "VAL-5", "VAL-16", "VAL-17", "VAL-24", "VAL-25", "LIM-4", "LIM-11", "GRP-9", "GRP-12"),
    *("WORK-1", "WORK-4", "WORK-13", "P2P-1", "P2P-2", "STREAM-1", "STREAM-3", "STREAM-5"),
    *("NUM-6", "NUM-7", "LIFE-5", "PROC-2"),
}
#: They vary more than the values. Their failures are those of the method, unless its values are left out anyway.
_OF_EITHER = "VAL-27", "LAY-7", "LIM-2", "LIM-5", "LIM-8", "COMB-1", "GRP-1", "GRP-13", "GRP-14"
#: The values of their parameters that a hook can meet.
_MET = {
    "change": ("dtype", "reduction", "root", "adjacent"),
    "number": ("split",),
    "layout": ("contiguous",),
    "aliasing": ("separate", "adjacent"),
    "form": ("alone", "uneven"),
    "way": ("blocking", "wait", "wait_timeout", "thread"),
}
#: The forms whose tensors have no blocks, which no alignment could move.
_WHOLE = "all_reduce", "broadcast", "reduce", "send_recv"
_OF_GROUPS = "GRP-2", "GRP-3", "GRP-4"
#: For clauses that have no parameter ``op``.
_SUBJECTS = {
    "VAL-16": "reduce",
    "VAL-17": "all_to_all_single",
    "VAL-24": "all_reduce",
    "NUM-7": "all_reduce",
    "WORK-4": "barrier",
    "P2P-1": "send_recv",
    "P2P-2": "send_recv",
}
#: What a plugin may claim only if the backend does, with the clauses that judge it.
_CLAIMS = {
    "tags": ("P2P-3", "LIM-1"),
    "any-source": ("P2P-5",),
    "concurrent-p2p": ("P2P-6", "P2P-7"),
    "coalescing": ("COAL-1", "COAL-2"),
    "abort": (),
}


@dataclass
class Doubts:
    """What is to be left out, each with its reason, which names a case."""

    #: By the suite's name for the form.
    forms: dict[str, str] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)
    ops: dict[str, str] = field(default_factory=dict)
    claims: dict[str, str] = field(default_factory=dict)
    #: Why only one collective may be in flight.
    overlap: str | None = None
    #: Why its methods have to be called on the framework's threads.
    blocking: str | None = None
    #: Why its tensors have to be aligned.
    alignment: str | None = None
    #: A fault that no plugin round it is rid of.
    uncured: str | None = None


def doubts_from(report: Document) -> Doubts:
    doubts = Doubts()
    troubled = [(case, reason) for case in report["cases"] if (reason := _trouble(case))]
    _doubt_forms(doubts, report, troubled)
    _doubt_values(doubts, report, troubled)
    _doubt_either(doubts, report, troubled)
    _doubt_values(doubts, report, troubled)  # The all-gather into lists may have come into use.
    lacking = document.lacking(report)  # A case may use such a method on the side.
    troubled = [(case, reason) for case, reason in troubled if case["id"] not in lacking]
    for claim, clauses in _CLAIMS.items():
        if claim not in report["capabilities"]:
            doubts.claims[claim] = _unclaimed(report, claim)
        elif reason := next((reason for case, reason in troubled if case["clause"] in clauses), None):
            doubts.claims[claim] = reason
    used = [(case["clause"], reason) for case, reason in troubled if _is_used(_form(case), doubts)]
    doubts.blocking = next((reason for clause, reason in used if clause == "WORK-5"), None)
    doubts.overlap = next((reason for clause, reason in used if clause in ("WORK-10", "CONC-2")), doubts.blocking)
    passes = (case for case in report["cases"] if case["clause"] == "WORK-10" and case["outcome"] == "passed")
    if not any(_is_used(_form(case), doubts) for case in passes):
        doubts.overlap = doubts.overlap or "No method that is left has passed WORK-10"
    if not doubts.blocking and "send_recv" in doubts.forms:  # A call that blocks fails these for that alone.
        doubts.uncured = next(iter(_sharing(report, troubled)), None)
    return doubts


def _trouble(case: Document) -> str | None:
    if document.is_refusal(case):
        return f"{case['id']} is refused"
    if method := case.get("notes", {}).get("missing"):
        return f"{case['id']} needs {method}, which is missing"
    return f"{case['id']} fails" if case["outcome"] in document.BROKEN else None


def _form(case: Document) -> str:
    return _SUBJECTS.get(case["clause"]) or str(case["params"].get("op"))


def _is_used(form: str, doubts: Doubts) -> bool:
    stands_in = form == "all_gather" and "all_gather_into_tensor" in doubts.forms
    return (stands_in or form in FORMS.values()) and form not in doubts.forms


def _unclaimed(report: Document, claim: str) -> str:
    probe = report["environment"].get("unanswered", {}).get(claim)
    return f"{probe.partition(': ')[0]} fails" if probe else f"The backend does not claim {claim}"


def _doubt_forms(doubts: Doubts, report: Document, troubled: list[tuple[Document, str]]) -> None:
    if "p2p" not in report["capabilities"]:
        doubts.forms["send_recv"] = _unclaimed(report, "p2p")
    for case, reason in troubled:
        params, form = case["params"], _form(case)
        is_waited_for = params.get("way", "wait") in ("blocking", "wait")
        is_plain = is_waited_for and params.get("form") not in ("functional", "batched")
        if (
            (case["clause"] == "VAL-1" and form in report["missing"])
            or (case["clause"] in _OF_METHODS and is_plain and _is_broken(case, report))
            or (case["clause"] == "VAL-20" and form == "all_gather_into_tensor")  # The hook may be called in place.
            or (case["clause"] == "VAL-6" and form == "all_to_all_single")  # Its tensors may be empty.
        ):
            doubts.forms.setdefault(form, reason)
    for form in report["missing"]:
        doubts.forms.setdefault(form, f"{report['methods'][form]} is missing")
    # Its groups share something that a limit for each cannot protect. Its messages may not need that.
    sharing = _sharing(report, troubled)
    for form in {*FORMS.values(), "all_gather"} - {"send_recv"} if sharing and "send_recv" not in doubts.forms else ():
        doubts.forms.setdefault(form, sharing[0])


def _sharing(report: Document, troubled: list[tuple[Document, str]]) -> list[str]:
    return [reason for case, reason in troubled if case["clause"] in _OF_GROUPS and _is_broken(case, report)]


def _is_broken(case: Document, report: Document) -> bool:
    """Not for want of another method, which a case may use on the side."""
    return case["outcome"] in document.BROKEN and case["id"] not in document.lacking(report)


def _doubt_values(doubts: Doubts, report: Document, troubled: list[tuple[Document, str]]) -> None:
    """Give up a reduction before a dtype, and a dtype before a method."""
    faults = list(_faults_of_values(troubled))
    for form, dtype, op, reason in faults:
        # What a hook cannot copy goes as bytes, so there is no way round those.
        if (dtype, op) in (("float32", "sum"), ("float32", None), ("uint8", None)):
            doubts.forms.setdefault(form, reason)
    for form, dtype, op, reason in faults:
        if _is_used(form, doubts) and op in ("sum", None):
            doubts.dtypes.setdefault(dtype, reason)
    for form, dtype, op, reason in faults:
        if _is_used(form, doubts) and dtype not in doubts.dtypes and op:
            doubts.ops.setdefault(op, reason)
    passes = (case for case in report["cases"] if case["clause"] == "VAL-8" and case["outcome"] == "passed")
    shown = {case["params"].get("reduction") for case in passes if _is_used(_form(case), doubts)}
    for name in {each.value for each in ReduceOp if each not in BackendInfo.reduce_ops} - shown:
        doubts.ops.setdefault(name, "No case of VAL-8 has passed with it")


def _doubt_either(doubts: Doubts, report: Document, troubled: list[tuple[Document, str]]) -> None:
    picky = {_form(case) for case, _ in troubled if case["clause"] == "LAY-7"}
    for case, reason in troubled:
        clause, params, is_broken = case["clause"], case["params"], _is_broken(case, report)
        if clause not in _OF_EITHER or any(params.get(name, met[0]) not in met for name, met in _MET.items()):
            continue
        if not (is_broken or (clause == "LAY-7" and document.is_refusal(case))):
            continue
        if clause == "COMB-1" and not any(map(has_wrong_values, case["failures"])):  # Its mode may have raised.
            continue
        is_unaligned = clause == "LAY-7" or (params.get("alignment", "aligned") != "aligned" and _form(case) in picky)
        for call in [failure["call"] for failure in case.get("failures", ()) if failure["call"]] or [params]:
            form, dtype = str(call.get("op")), call.get("dtype", "float32")
            op = call.get("reduction", "sum") if "reduce" in form else None
            if "op" not in call or dtype in doubts.dtypes or dtype not in DTYPES:
                continue
            if op and (op in doubts.ops or not _reaches_a_hook(getattr(torch, dtype), op)):
                continue
            if is_unaligned and _is_used(form, doubts):
                doubts.alignment = doubts.alignment or reason
            if not (is_unaligned and (form in _WHOLE or _is_the_last_resort(form, doubts))):
                doubts.forms.setdefault(form, reason)


def _is_the_last_resort(form: str, doubts: Doubts) -> bool:
    return form.startswith("all_gather") and "send_recv" in doubts.forms


def _faults_of_values(troubled: list[tuple[Document, str]]) -> Iterator[tuple[str, str, str | None, str]]:
    """The form, the dtype and the reduction of each that a hook could meet, and the reason."""
    for case, reason in troubled:
        if case["clause"] not in _OF_VALUES or "missing" in case.get("notes", {}):
            continue
        if document.is_refusal(case) and case["clause"] not in ("VAL-8", "VAL-9"):  # Others do not say of what.
            continue
        call = next((failure["call"] for failure in case.get("failures", ()) if failure["call"]), case["params"])
        form, dtype = _form(case), call.get("dtype", "float32")
        op = call.get("reduction", "sum") if "reduce" in form else None
        if dtype in DTYPES and (op is None or _reaches_a_hook(getattr(torch, dtype), op)):
            yield form, dtype, op, reason


def _reaches_a_hook(dtype: torch.dtype, name: str) -> bool:
    op = ReduceOp.__members__.get(name.upper())
    return op is not None and not refusal(dtype, op) and (op is not ReduceOp.AVG or dtype.is_floating_point)
