"""Limits on the files that the commands read, so that none can cost all memory, the stack or the afternoon."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .errors import UsageError

MOST_DEPTH = 32
_MIB = 2**20


def read_bytes(path: Path, most_mib: int) -> bytes:
    """Raises OSError too."""
    content = bytearray()
    with path.open("rb") as file:
        fits = path.stat().st_size <= most_mib * _MIB
        while fits and (piece := file.read(_MIB)):  # A pipe or a device has no size.
            content += piece
            fits = len(content) <= most_mib * _MIB
    if not fits:
        raise UsageError(f"{path} is larger than {most_mib} MiB")
    return bytes(content)


def too_deep(path: Path) -> UsageError:
    return UsageError(f"{path} is nested deeper than {MOST_DEPTH} levels")


def check_values(path: Path, document: Any) -> None:
    level = [document]
    for _ in range(MOST_DEPTH + 1):
        if any(isinstance(value, int | float) and not abs(value) < 2**63 for value in level):
            raise UsageError(f"{path} holds a number that is beyond 64 bits, or not finite")
        level = [item for value in level if isinstance(value, dict | list) for item in _items(value)]
    if level:
        raise too_deep(path)


def _items(value: dict[str, Any] | list[Any]) -> Any:
    return value.values() if isinstance(value, dict) else value
