"""Keeps forked children from holding oneCCL's sockets.

Destroying a communicator waits until every connection to its key-value server has closed, which a copy in a worker of
a DataLoader would prevent.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

#: Each descriptor with its socket's name, since the number may have been reused.
_of_oneccl: set[tuple[int, str]] = set()


def _sockets() -> set[tuple[int, str]]:
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (name := os.readlink(f"/proc/self/fd/{number}")).startswith("socket:"):
                found.add((int(number), name))
    return found


@contextlib.contextmanager
def sockets_not_for_children() -> Iterator[None]:
    """Those that are opened inside the block."""
    before = _sockets()
    yield
    after = _sockets()
    _of_oneccl.intersection_update(after)
    _of_oneccl.update(after - before)


def _let_go() -> None:
    if _of_oneccl:
        with open(os.devnull, "rb") as nothing:
            for number, _ in _of_oneccl & _sockets():
                os.dup2(nothing.fileno(), number, inheritable=False)  # The library may still close that number.
        _of_oneccl.clear()


os.register_at_fork(after_in_child=_let_go)
