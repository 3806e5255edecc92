"""Files in shared memory. They never have a name, so only their holders can reach them and none outlives those."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

import torch.distributed as dist

FOLDER = "/dev/shm"


class Segment:
    def __init__(self, descriptor: int) -> None:
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False
        self.descriptor, self.size = descriptor, os.fstat(descriptor).st_size
        self._map: mmap.mmap | None = None

    @classmethod
    def create(cls, size: int) -> Segment:
        """It takes no memory until a part is reserved."""
        segment = cls(os.open(FOLDER, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600))
        os.ftruncate(segment.descriptor, size)
        segment.size = size
        return segment

    def close(self) -> None:
        """Do not wait for the last reference, which a traceback may hold."""
        self._map = None
        self._close()

    def reserve(self, start: int, length: int) -> None:
        """Touching a page that the file system cannot supply would be a SIGBUS."""
        try:
            os.posix_fallocate(self.descriptor, start, length)
        except OSError as error:
            raise out_of_space(length, str(error.strerror)) from None

    @property
    def map(self) -> mmap.mmap:
        if self._map is None:
            self._map = mmap.mmap(self.descriptor, self.size)
        return self._map

    @property
    def address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self.map))


def out_of_space(length: int, cause: str) -> Exception:
    status = os.statvfs(FOLDER)
    return dist.DistBackendError(
        f"plug-shm cannot get {length} bytes in {FOLDER}, which has {status.f_bavail * status.f_frsize} free "
        f"({cause}). In a container, raise --shm-size"
    )
