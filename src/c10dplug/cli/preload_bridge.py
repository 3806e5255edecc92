"""As ``preload``, for what a first group imports. The bridge binds its methods then, so no later patch reaches them."""

import contextlib

import c10dplug.kits  # noqa: F401
from c10dplug.bridge import creation, patches
from c10dplug.bridge.patching import When

with contextlib.suppress(Exception):  # On a torch that has changed, a rank's first group says what is wrong.
    creation.import_bridge()
    for row in patches.due(When.FIRST_GROUP):
        row.load()
