"""Which ranks share a host."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import socket
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

HOST = "C10DPLUG_HOST"

#: A host's name, and what tells it from others of that name.
Identity = tuple[str, str]
#: Each name, with the number of consecutive ranks that have it. Every rank reads it, so it has to be short.
Runs = Sequence[tuple[str, int]]


def own_identity() -> Identity:
    """Containers often have one name on several machines, or several networks on one machine."""
    if name := os.environ.get(HOST, "").strip():
        return name, ""
    place = ""
    with contextlib.suppress(OSError):  # Only Linux has these.
        place = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    return socket.gethostname(), hashlib.sha256(place.encode()).hexdigest()[:8]


def runs_of(identities: Sequence[Identity]) -> Runs:
    namesakes = Counter(name for name, _ in set(identities))
    names = (name if namesakes[name] == 1 else f"{name}#{place}" for name, place in identities)
    return [(name, len(list(ranks))) for name, ranks in itertools.groupby(names)]


def names_in(runs: Runs) -> tuple[str, ...]:
    return tuple(name for name, count in runs for _ in range(count))
