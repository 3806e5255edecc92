"""Write the generated pages of docs/reference: ``python docs/make_reference.py``."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import make_api
import make_command
import make_hooks
import make_patches

from c10dplug_conformance import specification

PAGES: dict[str, Callable[[], str]] = {
    "api.md": make_api.render,
    "clauses.md": specification.to_markdown,
    "command.md": make_command.render,
    "hooks.md": make_hooks.render,
    "torch.md": make_patches.render,
}

if __name__ == "__main__":
    for name, render in PAGES.items():
        (Path(__file__).parent / "reference" / name).write_text(render(), encoding="utf-8")
