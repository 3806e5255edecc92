"""The source that ``c10dplug new --wrap`` writes round a registered backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from c10dplug.cli.new_source import import_all, literal
from c10dplug.cli.trust import ALIGNMENT, DTYPES, FORMS, MOST_IN_FLIGHT, Doubts, doubts_from
from c10dplug.devices import accelerator_of, current_device
from c10dplug.errors import PluginError
from c10dplug.hookspec import ReduceOp
from c10dplug.kits.registered import creator_of
from c10dplug.loading import catalog
from c10dplug_conformance.errors import UsageError
from c10dplug_conformance.formats import document
from c10dplug_conformance.formats.document import Document


def template_values(backend: str, device: str | None, imports: Sequence[str], path: Path | None) -> dict[str, str]:
    """Raise a `PluginError` if no plugin could be made of these."""
    if backend in catalog.names():
        raise PluginError(f"{backend} is a plugin already")
    report = _load(path, backend, device) if path else None
    import_all(imports)
    creator_of(backend)
    devices = dist.Backend.backend_capability.get(backend) or ["cpu"]
    device = device or (report and report["environment"].get("device")) or ("cpu" if "cpu" in devices else devices[0])
    if device not in devices:
        raise PluginError(f"{backend} serves {', '.join(devices)}, not {device}")
    doubts = doubts_from(report) if report else None
    streams = device != "cpu" and ("streams" in report["capabilities"] if report else _has_streams(device))
    blocking = doubts.blocking if doubts and not streams else None
    members = _members(doubts, streams, backend) if doubts else []
    fields = [f"blocking={bool(blocking)},{_comment(blocking)}"]
    if blocking:
        members.append("blocking = True")
    if streams:
        fields += ["streams=True,", "connects_lazily=True,  # A first call may block while the library connects."]
    if doubts:
        fields += _claims(doubts, streams)
    if imports:
        fields.append(f"rank_imports={literal(list(imports))},  # They register the backend.")
    return {
        "backend": literal(backend),
        "device": device,
        "base": "NativeStreamCommunicator" if streams else "NativeCommunicator",
        "torch_import": "import torch\n" if doubts else "",
        "reduce_op": "ReduceOp, " if doubts else "",
        "members": "".join(f"    {line}\n" for line in members) + "\n" * bool(members),
        "fields": "".join(f"        {line}\n" for line in fields),
        "advice": _advice(report, doubts, backend),
    }


def _load(path: Path, backend: str, device: str | None) -> Document:
    try:
        report = document.load(path)
    except UsageError as error:
        raise PluginError(str(error)) from None
    if report["backend"].rpartition(":")[2].lower() != backend:
        raise PluginError(f"{path} is a report on {report['backend']}, not on {backend}")
    if not report["counts"].get("passed"):
        raise PluginError(f"no case has passed in {path}, so it does not show what {backend} can do")
    if device not in (None, judged := report["environment"].get("device")):
        raise PluginError(f"{path} is a report on {judged} tensors, not on {device}")
    return report


def _has_streams(device: str) -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device:
        return True  # It is not here to ask, and nearly all have them.
    return accelerator_of(current_device(device)).has_streams


def _members(doubts: Doubts, streams: bool, backend: str) -> list[str]:
    left_out = {hook: doubts.forms[form] for hook, form in FORMS.items() if form in doubts.forms}
    if streams:  # The kit's barrier is an all-reduce.
        left_out.pop("barrier", None)
        left_out |= {"barrier": left_out["all_reduce"]} if "all_reduce" in left_out else {}
        left_out |= {"abort": doubts.claims["abort"]} if "abort" in doubts.claims else {}
        if "coalescing" in doubts.claims:
            left_out["supports_coalescing = start_coalescing = end_coalescing"] = doubts.claims["coalescing"]
    lines = []
    if "all_gather" in left_out and "all_gather" not in doubts.forms:
        lines.append(f"gathers_into_lists = True{_comment(left_out.pop('all_gather'))}")
    if "all_gather" in left_out and "send" in left_out:
        reasons = f"{left_out['all_gather']}, and {left_out['send']}"
        raise PluginError(f"{backend} needs an all-gather, or send and recv, to derive the rest from: {reasons}")
    names = {"send": "send = recv"}
    return [f"{names.get(hook, hook)} = None{_comment(reason)}" for hook, reason in left_out.items()] + lines


def _claims(doubts: Doubts, streams: bool) -> list[str]:
    lines = _listed("dtypes", {dtype: f"torch.{dtype}" for dtype in DTYPES}, doubts.dtypes)
    lines += _listed("reduce_ops", {op.value: f"ReduceOp.{op.name}" for op in ReduceOp}, doubts.ops)
    if doubts.alignment:
        lines.append(f"alignment={ALIGNMENT},{_comment(doubts.alignment)}")
    if streams:  # Its calls queue on the device, and its messages take turns there.
        return lines
    lines.append(f"collectives_in_flight={1 if doubts.overlap else MOST_IN_FLIGHT},{_comment(doubts.overlap)}")
    for claim in () if "send_recv" in doubts.forms else ("tags", "any-source", "concurrent-p2p"):
        reason = doubts.claims.get(claim) or (doubts.blocking if claim == "concurrent-p2p" else None)
        lines.append(f"{claim.replace('-', '_')}={not reason},{_comment(reason)}")
    return lines


def _listed(field: str, members: Mapping[str, str], reasons: Mapping[str, str]) -> list[str]:
    lines = (f"    {'# ' * (key in reasons)}{text},{_comment(reasons.get(key))}" for key, text in members.items())
    return [f"{field}=[", *lines, "],"]


def _comment(reason: str | None) -> str:
    """A report is text from anywhere, and a line break would end the comment."""
    return f"  # {reason.encode('unicode_escape').decode()}." if reason else ""


def _advice(report: Document | None, doubts: Doubts | None, backend: str) -> str:
    if report is None or doubts is None:
        return f"It trusts every method of {backend}. With --from-report it derives those that are missing or wrong."
    said = []
    if gaps := report["incomplete_because"]:
        said.append(f"The report is not of a full run, so it may lack faults: {gaps[0]}.")
    if not document.is_verified(report):
        said.append("The report is from another revision of the suite, which may not have looked for every fault.")
    if doubts.uncured:
        said.append(f"Its groups disturb each other, and without messages the plugin's will too: {doubts.uncured}.")
    return document.printable(" ".join(said))
