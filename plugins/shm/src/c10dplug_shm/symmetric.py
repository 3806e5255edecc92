"""Symmetric memory. A block is a file without a name, which the kernel frees with its last mapping in any process."""

from __future__ import annotations

import json
import os
import weakref

import torch

from c10dplug import hookimpl
from c10dplug_shm.segments import Segment


@hookimpl
def allocate_symmetric(nbytes: int) -> tuple[torch.Tensor, bytes]:
    segment = Segment.create()
    try:
        segment.reserve(0, nbytes)
        tensor = _map(segment.descriptor, nbytes)
    except BaseException:
        segment.close()
        raise
    weakref.finalize(tensor.untyped_storage(), segment.close).atexit = False  # Until then another group may map it.
    return tensor, json.dumps([os.getpid(), segment.descriptor, *_identity(segment.descriptor)]).encode()


@hookimpl
def map_symmetric(token: bytes, nbytes: int) -> torch.Tensor:
    process, number, *identity = map(int, json.loads(token))
    needs = "plug-shm's symmetric memory needs ranks that can see each other in /proc, as in one container"
    try:
        descriptor = os.open(f"/proc/{process}/fd/{number}", os.O_PATH)  # This opens nothing yet.
    except (FileNotFoundError, PermissionError) as error:
        raise RuntimeError(f"{needs}: {error}") from None
    try:
        if _identity(descriptor) != identity:
            raise RuntimeError(f"{needs}: here the process {process} is another one")
        if os.fstat(descriptor).st_size < nbytes:  # torch would grow the file.
            raise ValueError(f"the block has fewer than {nbytes} bytes")
        return _map(descriptor, nbytes)
    finally:
        os.close(descriptor)


def _identity(descriptor: int) -> list[int]:
    status = os.fstat(descriptor)
    return [status.st_dev, status.st_ino]


def _map(descriptor: int, nbytes: int) -> torch.Tensor:
    """Unlike Python's mmap, this keeps no descriptor."""
    return torch.from_file(f"/proc/self/fd/{descriptor}", shared=True, size=nbytes, dtype=torch.uint8, device="cpu")
