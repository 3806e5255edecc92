"""What differs between torch releases."""

from c10dplug.bridge import probing
from c10dplug.errors import PluginError

try:
    RELEASE = probing.release()
except probing.Mismatch as mismatch:
    raise PluginError(probing.explain(mismatch)) from None

UNTESTED = probing.untested()
"""What to tell the user, if this torch is newer than any tested."""

HAS_PYTHON_BACKEND = RELEASE >= (2, 14)
"""Python can subclass Backend. Before, it has to replace the whole ProcessGroup, and the dispatcher is bypassed."""

HOLDER_FORWARDS_ALL = RELEASE >= (2, 16)
"""The C++ object that wraps a Python Work forwards polling, results and the source rank, and leaves the registry."""

SPLITS_FOR_OUTSIDERS = RELEASE >= (2, 16)
"""split_group calls a Python backend also on a rank that joins no subgroup."""

ALLOCATES_FROM_CPP = RELEASE >= (2, 16)
"""C++ can call a Python backend's allocate_tensor."""

SYMMETRIC_MEMORY_NEEDS_CPP_STORE = (2, 11) <= RELEASE < (2, 14)
"""Its rendezvous takes the store from the C++ half of a group, and a Python ProcessGroup has none there."""

HAS_SYMMETRIC_MEMORY = RELEASE >= (2, 13)
"""A plugin can supply symmetric memory."""

SPLITS_PYTHON_GROUPS = RELEASE >= (2, 9)
"""split_group asks the parent group for the child."""

HAS_CALL_CONFIG = RELEASE >= (2, 16)
"""The options of a collective have `config`."""
