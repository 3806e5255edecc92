"""Imported by the process that forks the suite's ranks, so that each of them need not load the framework again."""

import contextlib

import c10dplug.bridge.symmetric_kernels
import c10dplug.kits  # noqa: F401
from c10dplug.bridge import creation, patches
from c10dplug.bridge.patching import When
from c10dplug.loading import catalog

catalog.names()
with contextlib.suppress(Exception):  # On a torch that has changed, a rank's first group says what is wrong.
    creation.import_bridge()
    for row in patches.due(When.FIRST_GROUP, ""):
        row.load()
