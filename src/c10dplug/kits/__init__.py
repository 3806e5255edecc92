"""Bases for plugins: over an existing c10d backend, and over a C library with NCCL's API."""

from c10dplug.kits.library import LibraryPlugin
from c10dplug.kits.library_communicator import LibraryCommunicator
from c10dplug.kits.memory import bytes_of
from c10dplug.kits.native import NativeCommunicator
from c10dplug.kits.native_streams import NativeStreamCommunicator

__all__ = ["LibraryCommunicator", "LibraryPlugin", "NativeCommunicator", "NativeStreamCommunicator", "bytes_of"]
