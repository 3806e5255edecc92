"""Files in shared memory. They never have a name, so only their holders can reach them and none outlives those."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import weakref

import torch.distributed as dist

FOLDER = "/dev/shm"


class Segment:
    def __init__(self, descriptor: int) -> None:
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False
        self.descriptor = descriptor
        self._map: mmap.mmap | None = None

    @classmethod
    def create(cls) -> Segment:
        """It is empty, and grows with what is reserved."""
        try:
            return cls(os.open(FOLDER, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600))
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                raise
        return cls(os.memfd_create("plug-shm"))  # gVisor has only these, whose size nothing but memory limits.

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def close(self) -> None:
        """Do not wait for the last reference, which a traceback may hold."""
        self._map = None
        self._close()

    def reserve(self, start: int, length: int) -> None:
        """Touching a page that the file system cannot supply would be a SIGBUS."""
        if length > memory_bytes():
            raise out_of_space(length, "that is more than the host's memory")
        if not may_grow_to(start + length):
            raise dist.DistBackendError(f"plug-shm needs a file of {start + length} bytes in {FOLDER}. Raise ulimit -f")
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


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def may_grow_to(size: int) -> bool:
    """Ask first, since passing the limit also sends SIGXFSZ."""
    import resource  # Windows lacks it, and has to be able to describe the plugin.

    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return limit == resource.RLIM_INFINITY or size <= limit


def out_of_space(length: int, cause: str) -> Exception:
    status = os.statvfs(FOLDER)
    return dist.DistBackendError(
        f"plug-shm cannot get {length} bytes in {FOLDER}, which has {status.f_bavail * status.f_frsize} free "
        f"({cause}). In a container, raise --shm-size"
    )
