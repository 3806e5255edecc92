"""Write the table of patches in docs/torch.md from the bridge's rows: ``python docs/make_patches.py``."""

from __future__ import annotations

from pathlib import Path

from c10dplug.bridge import table
from c10dplug.bridge.patching import CPP, PYTHON, Patch, Releases, When

PAGE = Path(__file__).with_name("torch.md")

_START = (
    "<!-- Generated from each patches.py in src/c10dplug/bridge. Edit those, then run: python docs/make_patches.py -->"
)
_END = "<!-- End of the generated table. -->"
_MOMENTS = {
    When.IMPORT: "Import",
    When.IMPORT_IF_ABLE: "Import",
    When.FIRST_SYMMETRIC: "First group or allocation of a plugin with symmetric memory",
    When.FIRST_SYMMETRIC_WITHOUT_NCCL: "The same, in a build without NCCL",
    When.FIRST_STANDALONE: "First `c10dplug.create_group`",
    When.FIRST_REPLACEMENT: "First group under `C10DPLUG_REPLACE`",
}


def render(page: str) -> str:
    """Return the page with a current table."""
    rows = ["| Patched | Releases | When | Why |", "|---|---|---|---|", *map(_row, table.PATCHES)]
    return "\n\n".join([page[: page.index(_START)] + _START, "\n".join(rows), page[page.index(_END) :]])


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


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
