"""Bases for plugins: over an existing c10d backend, over a C library with NCCL's API, and over two other plugins."""

from c10dplug.kits.library import LibraryPlugin
from c10dplug.kits.library_communicator import LibraryCommunicator
from c10dplug.kits.memory import bytes_of
from c10dplug.kits.native import NativeCommunicator
from c10dplug.kits.native_streams import NativeStreamCommunicator
from c10dplug.kits.two_level import TwoLevelPlugin

__all__ = [
    "LibraryCommunicator",
    "LibraryPlugin",
    "NativeCommunicator",
    "NativeStreamCommunicator",
    "TwoLevelPlugin",
    "bytes_of",
]
