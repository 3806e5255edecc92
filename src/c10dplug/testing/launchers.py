"""The launchers that the tests of one process share."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
from collections.abc import Iterator

from c10dplug_conformance.pool.command import CommandLauncher
from c10dplug_conformance.pool.launcher import Launcher
from c10dplug_conformance.pool.local import LocalLauncher

_inherited: set[str] = set()


@contextlib.contextmanager
def launcher_for(choice: str | Launcher | None, size: int) -> Iterator[Launcher]:
    if isinstance(choice, str):
        with contextlib.closing(CommandLauncher(choice, size, size)) as launcher:
            yield launcher
    else:
        yield choice or _local()


@functools.cache
def _local() -> LocalLauncher:
    """It imports torch once, so that a test's ranks start in milliseconds."""
    _inherited.update(os.environ)
    atexit.register((launcher := LocalLauncher()).close)
    return launcher


def unset_since_the_start() -> list[str]:
    """The variables that the local launcher's ranks would still have."""
    return sorted(_inherited - os.environ.keys())
