"""Whichever descriptor is the first too many, every rank's error says so."""

import contextlib
import errno
import gc
import os
import resource
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from c10dplug import SIGNATURE_BYTES, backend_of
from ranks import init_method, run_ranks


def count_descriptors():
    return len(os.listdir("/proc/self/fd")) - 1


@contextlib.contextmanager
def only_spare(count):
    limits, ballast = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    with contextlib.suppress(OSError):
        while True:
            ballast.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(count):
        os.close(ballast.pop())
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in ballast:
            os.close(descriptor)


def _create(rank, size):
    from c10dplug import GroupContext
    from c10dplug_shm import library
    from c10dplug_shm.communicator import ShmCommunicator

    library.load()  # As asking whether the plugin can run does.
    gc.disable()
    store = dist.FileStore(init_method().removeprefix("file://"), -1)  # Each of its requests takes a descriptor too.
    before = count_descriptors()
    for short in range(size):
        for spare in range(1, 2 * size + 3):
            context = GroupContext(
                store=dist.PrefixStore(f"{short}/{spare}", store),
                rank=rank,
                size=size,
                global_ranks=range(size),
                name="",
                device=torch.device("cpu"),
                timeout=timedelta(seconds=20),
            )
            with only_spare(spare if rank == short else 100):
                if spare == 2 * size + 2:
                    communicator = ShmCommunicator(context)
                else:
                    with pytest.raises(dist.DistBackendError, match="Too many open files") as caught:
                        ShmCommunicator(context)
                    assert rank == short or f"on rank {short}" in str(caught.value)
            if spare == 2 * size + 2:
                assert count_descriptors() == before + 2 * size + 1
                communicator.barrier(False, bytes(SIGNATURE_BYTES)).wait()
                communicator.shutdown()
            assert count_descriptors() == before, (short, spare)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_creation_fails_on_every_rank_and_leaks_nothing(size):
    run_ranks(_create, size, size=size, backend=None)


def _too_many_in_flight(rank):
    def refuse(*_):
        raise OSError(errno.ETOOMANYREFS, os.strerror(errno.ETOOMANYREFS))

    if rank == 1:
        socket.send_fds = refuse  # The kernel spares root this limit.
    with pytest.raises(dist.DistBackendError, match="Too many open files"):
        dist.new_group()


def test_descriptors_in_flight_count_too():
    run_ranks(_too_many_in_flight, backend="plug-shm", timeout=20)


def _allocate_with_none_left(rank):
    allocator = backend_of().mem_allocator
    with only_spare(0):
        tensor = allocator.allocate(100_000, torch.int32).fill_(1)
        dist.all_reduce(tensor)
    assert tensor.eq(2).all()


def test_the_allocator_takes_no_descriptor():
    run_ranks(_allocate_with_none_left, backend="plug-shm", timeout=20)
