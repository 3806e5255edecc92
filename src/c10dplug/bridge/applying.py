"""Put rows of patches in place, and take them out again."""

from __future__ import annotations

import contextlib
import functools
import threading

from c10dplug.bridge import probing
from c10dplug.bridge.patching import Patch, When

Rows = tuple[Patch, ...]

lock = threading.RLock()
_applied: dict[tuple[Patch, str], contextlib.ExitStack] = {}  # With what takes each out again.


def due(rows: Rows, when: When, device_type: str = "") -> list[Patch]:
    """Return the rows for this release and moment. With no device type, those that every plugin needs."""
    now = (row for row in rows if row.when is when and probing.release() in row.releases)
    return [row for row in now if not row.devices or device_type in row.devices]


@functools.cache
def check(rows: Rows, when: When, device_type: str = "", needs: tuple[str, ...] = ()) -> None:
    """Raise Mismatch with every name that torch lacks, of the rows that are due and of `needs`."""
    if missing := [path for row in due(rows, when, device_type) for path in row.missing()] + probing.missing(needs):
        raise probing.Mismatch(f"lacks {', '.join(dict.fromkeys(missing))}")


def apply(rows: Rows, when: When, device_type: str = "") -> None:
    """Apply the rows that are due and not applied yet: all of them or, if this raises, none."""
    check(rows, when, device_type)
    with lock, contextlib.ExitStack() as on_failure:
        keys = ((row, device_type if row.target.per_device else "") for row in due(rows, when, device_type))
        replacements = {key: key[0].load() for key in keys if key not in _applied}
        undos = {key: on_failure.enter_context(contextlib.ExitStack()) for key in replacements}
        for key, replacement in replacements.items():
            key[0].target.replace(replacement, device_type, undos[key])
        _applied.update((key, each.pop_all()) for key, each in undos.items())


def undo(when: When) -> None:
    """Give torch back what the rows of this moment have replaced."""
    with lock:
        for key in reversed(list(_applied)):
            if key[0].when is when and not key[0].stays:
                _applied.pop(key).close()
