"""The tables of docs/reference/torch.md, from the bridge's patches and the suite's list of torch's limits."""

from __future__ import annotations

from pathlib import Path

from c10dplug.bridge import table
from c10dplug.bridge.patching import CPP, PYTHON, Patch, Releases, When
from c10dplug_conformance.torch_limits import TORCH_LIMITS, TorchLimit

PAGE = Path(__file__).parent / "reference/torch.md"

_START = "<!-- Generated from {}. After a change, run: python docs/make_reference.py -->"
_END = "<!-- End of the generated table. -->"
_MOMENTS = {
    When.IMPORT: "Import",
    When.IMPORT_IF_ABLE: "Import",
    When.FIRST_SYMMETRIC: "First group or allocation of a plugin with symmetric memory",
    When.FIRST_SYMMETRIC_WITHOUT_NCCL: "The same, in a build without NCCL",
    When.FIRST_STANDALONE: "First `c10dplug.create_group`",
    When.FIRST_REPLACEMENT: "First group under `C10DPLUG_REPLACE`",
}


def render() -> str:
    """Return the page with current tables."""
    patches = ["| Patched | Releases | When | Why |", "|---|---|---|---|", *map(_row, table.PATCHES)]
    limits = ["| Cases | Releases | Reason |", "|---|---|---|", *map(_limit, TORCH_LIMITS)]
    page = _with_table(PAGE.read_text(encoding="utf-8"), "each patches.py in src/c10dplug/bridge", patches)
    return _with_table(page, "conformance/c10dplug_conformance/torch_limits.py", limits)


def _with_table(page: str, source: str, rows: list[str]) -> str:
    before, start, rest = page.partition(_START.format(source))
    return "\n\n".join([before + start, "\n".join(rows), rest[rest.index(_END) :]])


def _limit(limit: TorchLimit) -> str:
    cases = ", ".join(f"`{case}`" for case in limit.cases)
    fatal = " A crash or a hang is excused too." * limit.fatal
    return f"| {cases} | {', '.join(limit.releases) or 'All'} | {limit.evidence}{fatal} |"


def _row(patch: Patch) -> str:
    target = patch.target.label or ", ".join(f"`{_short(path)}`" for path in patch.target.paths)
    devices = " or ".join(device.upper() for device in patch.devices)
    when = _MOMENTS.get(patch.when, f"First {devices} group" if devices else "First group")
    return f"| {target} | {_releases(patch.releases)} | {when} | {patch.reason} |"


def _short(path: str) -> str:
    return path.removeprefix(f"{PYTHON}.").removeprefix(f"{CPP}.").removeprefix("torch.distributed.")


def _releases(releases: Releases) -> str:
    first, last = (end and "{}.{}".format(*end) for end in (releases.first, releases.last))
    if first and last:
        return first if first == last else f"{first} to {last}"
    return f"From {first}" if first else f"To {last}" if last else "All"
