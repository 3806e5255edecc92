"""``breakpoint()`` in a rank: its debugger talks through the driver, on whichever host the rank runs."""

from __future__ import annotations

import pdb
import sys
from typing import IO, Any

from .channel import Channel

_ONE_CASE = "breakpoint() works when `c10dplug conform` runs one case alone, which -k selects"


class Debugger:
    """Stands in for the terminal of ``pdb``."""

    def __init__(self, channel: Channel, keys: IO[str]) -> None:
        self._channel, self._keys = channel, keys
        self.is_allowed = False

    def set_trace(self, *_: Any, **__: Any) -> None:
        if not self.is_allowed:
            raise RuntimeError(_ONE_CASE)
        self._channel.send("breakpoint")
        if self._keys.readline().strip() == "yours":
            terminal: Any = self
            pdb.Pdb(stdin=terminal, stdout=terminal, nosigint=True).set_trace(sys._getframe(1))

    def write(self, text: str) -> None:
        self._channel.send("debugger", text=text)

    def flush(self) -> None:
        pass

    def readline(self) -> str:
        self._channel.send("prompt")
        return self._keys.readline()
