"""As ``preload``, for what a first group imports. The bridge binds its methods then, so no later patch reaches them."""

import contextlib

import c10dplug.kits
from c10dplug.bridge import applying
from c10dplug.bridge.patching import When

with contextlib.suppress(Exception):  # On a torch that has changed, a rank's first group says what is wrong.
    import c10dplug.bridge.assembly  # noqa: F401
    from c10dplug.bridge import table

    for row in applying.due(table.PATCHES, When.FIRST_GROUP):
        row.load()
