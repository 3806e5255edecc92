"""Finds a backend's own frames in a traceback, or in the stacks of a rank that hung or crashed."""

from __future__ import annotations

import re
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

#: faulthandler writes only text.
_FRAME = re.compile(r'^ *File "(.+)", line (\d+) in (\S+)', re.MULTILINE)
_THREAD = re.compile(r"^(?=Thread 0x|Current thread 0x)", re.MULTILINE)


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    code: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}" + (f": {self.code}" if self.code else "")


def tracebacks_of(error: BaseException) -> list[list[dict[str, Any]]]:
    """For a failure's ``tracebacks``."""
    found = []
    link: traceback.TracebackException | None = traceback.TracebackException.from_exception(error)
    while link is not None:
        frames = [Frame(each.filename, each.lineno or 0, each.name, each.line or "") for each in link.stack]
        found.append([asdict(frame) for frame in reversed(frames)])
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return found[::-1]


def stacks(failure: Mapping[str, Any]) -> list[list[Frame]]:
    """Each has its innermost frame first. The original error, or the thread that crashed, comes first."""
    found = [[Frame(**frame) for frame in frames] for frames in failure["tracebacks"]]
    for text in sorted(_THREAD.split(failure["detail"]), key=lambda text: not text.startswith("Current")):
        found.append([Frame(file, int(line), function) for file, line, function in _FRAME.findall(text)])
    return [frames for frames in found if frames]


def own_frames(failure: Mapping[str, Any], sources: Sequence[str]) -> list[Frame]:
    """Those of the first stack that has any. A source is a file, or the beginning of a package's files."""
    for frames in stacks(failure):
        if own := [frame for frame in frames if frame.file.startswith(tuple(sources))]:
            return own
    return []
