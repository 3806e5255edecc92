"""What differs between torch releases."""

import torch

RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])

HAS_PYTHON_BACKEND = RELEASE >= (2, 14)
"""Python can subclass Backend. Before, it has to replace the whole ProcessGroup, and the dispatcher is bypassed."""

HOLDER_FORWARDS_ALL = RELEASE >= (2, 16)
"""The C++ object that wraps a Python Work forwards polling, results and the source rank, and leaves the registry."""

ALLOCATES_FROM_CPP = RELEASE >= (2, 16)
"""C++ can call a Python backend's allocate_tensor."""

SYMMETRIC_MEMORY_NEEDS_CPP_STORE = (2, 11) <= RELEASE < (2, 14)
"""Its rendezvous takes the store from the C++ half of a group, and a Python ProcessGroup has none there."""

SPLITS_PYTHON_GROUPS = RELEASE >= (2, 9)
"""split_group asks the parent group for the child."""
