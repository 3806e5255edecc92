"""Imported by the process that forks the suite's ranks, so that each of them need not load the framework again."""

import c10dplug.bridge.creation
import c10dplug.bridge.symmetric.kernels  # noqa: F401
from c10dplug.loading import catalog

catalog.names()
