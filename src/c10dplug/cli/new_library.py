"""What ``c10dplug new --library`` finds out about a C library."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from c10dplug.cli.new_source import import_all, literal
from c10dplug.errors import PluginError
from c10dplug.kits.binding import FUNCTIONS
from c10dplug.kits.library import CONNECTING, REQUIRED

_LONGEST_PREFIX = 64


def template_values(path: str, prefix: str, device: str | None, imports: Sequence[str]) -> dict[str, str]:
    """Raise a `PluginError` if no plugin could be made of these."""
    import_all(imports)
    if os.sep in path or os.path.exists(path):
        path = os.path.abspath(path)
    spellings = _spellings(path, prefix)
    if device is None:
        if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
            raise PluginError("torch finds no accelerator: give --import MODULE to register one, or --device TYPE")
        device = accelerator.type
    more = [f"rank_imports={literal(list(imports))},  # They make the device exist."] if imports else []
    if spellings:
        more.append(f"spellings={literal(spellings)},")
    if device != "cpu":
        more.append("connects_lazily=True,  # A first call may block while the library connects, as NCCL's does.")
    return {
        "path": literal(path),
        "prefix": prefix,
        "device": device,
        "streams": str(device != "cpu"),
        "variables": prefix.upper().rstrip("_") + "_",
        "more": "".join(f"    {line}\n" for line in more),
    }


def _spellings(path: str, prefix: str) -> dict[str, str]:
    """Return the functions whose names differ from NCCL's only in case."""
    if os.sep in path and not os.path.isfile(path):
        raise PluginError(f"--library {path} is no file")
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise PluginError(f"cannot load {path}: {error}") from None
    content = Path(path).read_bytes() if os.sep in path else b""  # dlopen cannot list symbols, but it has read this.
    names = {name.decode() for name in re.findall(re.escape(prefix.encode()) + rb"([A-Z]\w{1,32})\0", content)}
    exported = {name.lower(): name for name in sorted(names) if hasattr(library, prefix + name)}
    absent = [name for name in FUNCTIONS if not hasattr(library, prefix + name)]
    # Each library that spells the all-to-all in another way has other parameters too.
    found = {name: exported[name.lower()] for name in absent if name.lower() in exported and name != "AllToAllv"}
    if missing := [prefix + name for name in (*CONNECTING, *REQUIRED) if name in absent and name not in found]:
        others = [each for each in _prefixes(content) if each != prefix and hasattr(library, each + CONNECTING[0])]
        advice = f"; did you mean --prefix {min(others, key=len)}?" if others else ""
        raise PluginError(f"{path} does not export {', '.join(missing)}{advice}")
    return found


def _prefixes(content: bytes) -> list[str]:
    starts = (match.start() for match in re.finditer(CONNECTING[0].encode() + b"\0", content))
    words = (content[max(start - _LONGEST_PREFIX, 0) : start].rpartition(b"\0")[2] for start in starts)
    # The linker stores a name that ends another only once.
    return [word[index:].decode() for word in words if word.isascii() for index in range(len(word))]
