"""What a request to the suite needs of the framework, which the suite cannot import."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

OF_PLUGINS: dict[str, Any] = {
    "describer": f"{__package__}.backends:describe",
    "sharer": f"{__package__}.sharing:sharing_variables",
    "preload": (f"{__package__}.preload",),
}


def repeating_command(backend: str, flags: Iterable[tuple[str, object]]) -> tuple[str, ...]:
    """A flag whose value is True stands alone, and one whose value is None or False is left out."""
    given = ([flag] if value is True else [flag, str(value)] for flag, value in flags if value not in (None, False))
    return "c10dplug", "conform", backend, *(word for words in given for word in words)
