"""Finds a backend's own frames in a traceback, or in the stacks of a rank that hung or crashed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

#: As ``traceback`` and ``faulthandler`` write one. Only the first gives the line's code.
_FRAME = re.compile(r'^ *File "(.+)", line (\d+),? in (\S+)(?:\n {4}(?!File ")(.+))?', re.MULTILINE)
_STACK = re.compile(r"^(?=Traceback \(most|Thread 0x|Current thread 0x)", re.MULTILINE)


@dataclass(frozen=True)
class Frame:
    file: str
    line: str
    function: str
    code: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}" + (f": {self.code.strip()}" if self.code else "")


def stacks(detail: str) -> list[list[Frame]]:
    """Each has its innermost frame first. The original error, or the thread that crashed, comes first."""
    found = []
    for text in sorted(_STACK.split(detail), key=lambda text: not text.startswith("Current")):
        frames = [Frame(*groups) for groups in _FRAME.findall(text)]
        found.append(frames[::-1] if text.startswith("Traceback") else frames)
    return [frames for frames in found if frames]


def own_frames(detail: str, sources: Sequence[str]) -> list[Frame]:
    """Those of the first stack that has any. A source is a file, or the beginning of a package's files."""
    for frames in stacks(detail):
        if own := [frame for frame in frames if frame.file.startswith(tuple(sources))]:
            return own
    return []
