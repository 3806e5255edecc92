import ctypes
import os
import select
import shutil
import signal
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from c10dplug import SIGNATURE_BYTES, backend_of
from commands import MEETING, TORCHRUN, run
from hosts import torchrun_on
from ranks import await_post, post, run_ranks


def segments():
    """The status of each file in /dev/shm that this process has open, by one of its descriptors."""
    links = [link for link in Path("/proc/self/fd").iterdir() if os.path.realpath(link).startswith("/dev/shm/#")]
    return {link: link.stat() for link in {link.stat().st_ino: link for link in links}.values()}


def _footprint(rank):
    tensor = torch.arange(2_000_003) + rank
    dist.all_reduce(tensor)
    assert torch.equal(tensor, 8 * torch.arange(2_000_003) + 28)
    statuses = segments().values()
    assert {(status.st_mode & 0o777, status.st_nlink) for status in statuses} == {(0o600, 0)}
    assert 0 < sum(status.st_blocks * 512 for status in statuses) < 5 << 20
    dist.barrier()
    dist.destroy_process_group()
    assert not segments()


def test_memory_is_bounded_private_nameless_and_released():
    run_ranks(_footprint, size=8, backend="plug-shm")


def _in_place(rank):
    allocator = backend_of().mem_allocator
    tensor = allocator.allocate(100_001, torch.int64).copy_(torch.arange(100_001) + rank)
    assert allocator.owns(tensor[5:])
    assert not allocator.owns(torch.ones(1))
    dist.all_reduce(tensor)
    assert torch.equal(tensor, 3 * torch.arange(100_001) + 3)
    table = max(segments().items(), key=lambda item: item[1].st_size)[0]
    assert table.read_bytes().count(0) > table.stat().st_size - 1000  # No data has passed through it.
    if (child := os.fork()) == 0:
        del tensor
        os._exit(0)
    os.waitpid(child, 0)
    assert tensor[-1] == 300_003
    with pytest.raises(dist.DistBackendError, match="raise --shm-size"):
        allocator.allocate(2**50, torch.uint8)
    dist.barrier()
    del tensor
    assert allocator.live_bytes() == 0
    dist.barrier()
    assert sum(status.st_blocks for status in segments().values()) * 512 < 5 << 20


def test_allocated_tensors_skip_the_slots():
    run_ranks(_in_place, size=3, backend="plug-shm")


def _dies_with_a_child(rank):
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        if os.fork() == 0:  # As a data loader's worker, it outlives its parent.
            try:
                store.wait(["noticed"])
            finally:
                os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="rank 1 has died"):
        dist.all_reduce(torch.ones(1))
    store.set("noticed", "")


def test_dead_peer_is_named():
    run_ranks(_dies_with_a_child, backend="plug-shm", exit_codes={1: -signal.SIGKILL})


def _child_calls(rank):
    from c10dplug import GroupContext
    from c10dplug_shm.communicator import ShmCommunicator

    place = {"rank": 0, "size": 1, "global_ranks": (0,), "name": "", "device": torch.device("cpu")}
    communicator = ShmCommunicator(GroupContext(store=dist.HashStore(), timeout=timedelta(seconds=20), **place))
    if (child := os.fork()) == 0:
        try:
            communicator.barrier(False, bytes(SIGNATURE_BYTES))
        except RuntimeError as error:
            communicator.shutdown()  # It has no thread to wait for.
            os._exit("forked child" not in str(error))
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    communicator.barrier(False, bytes(SIGNATURE_BYTES)).wait()
    communicator.shutdown()
    with pytest.raises(ConnectionError):
        communicator.barrier(False, bytes(SIGNATURE_BYTES))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_child_and_closed_group_are_refused():
    run_ranks(_child_calls, size=1, backend=None)


def _without_the_gil(rank, flag):
    tensor, message = torch.ones(1 << 20), torch.full((1 << 20,), rank)
    works = [dist.all_reduce(tensor, async_op=True), (dist.irecv if rank else dist.isend)(message, 1 - rank)]
    if rank == 0:
        for work in works:
            work.wait()
        Path(flag).write_bytes(b"")
    else:
        ctypes.PyDLL(None).close(ctypes.PyDLL(None).open(flag.encode(), os.O_RDONLY))  # Blocks, and keeps the GIL.
    assert all(work.wait() for work in works)
    assert tensor.eq(2).all() and message.eq(0).all()


def test_operations_progress_while_python_stands_still(tmp_path):
    os.mkfifo(flag := tmp_path / "flag")
    run_ranks(_without_the_gil, str(flag), backend="plug-shm", timeout=20)


INIT = """
import torch.distributed as dist
try:
    dist.init_process_group("plug-shm")
except dist.DistBackendError as error:
    print(f"refused: {error}")
"""


def test_ranks_on_two_hosts_are_refused(hosts, tmp_path):
    (script := tmp_path / "init.py").write_text(INIT)
    for status, output in torchrun_on(hosts, [script]):
        assert status == 0
        assert "refused: plug-shm needs all ranks on one host" in output


def test_full_dev_shm_is_an_error_on_every_rank(tmp_path):
    private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64k tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("a private /dev/shm needs root")
    (script := tmp_path / "init.py").write_text(INIT)
    assert run(*private, *TORCHRUN, *MEETING, "--nproc-per-node=2", script).count("raise --shm-size") == 2


def _send_to_the_dead(rank):
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    if rank == 1:
        await_post("watching")
        os._exit(0)
    with open(os.pidfd_open(pids[1]), "rb", buffering=0) as peer:
        post("watching")
        select.select([peer], [], [])
    with pytest.raises(dist.DistBackendError, match="rank 1 has died"):
        dist.send(torch.ones(1), 1)


def test_small_send_to_a_dead_peer_raises():
    run_ranks(_send_to_the_dead, backend="plug-shm", exit_codes={1: 0})


def _as_good_as_no_timeout(rank):
    dist.barrier(dist.new_group(timeout=timedelta(seconds=2**31)))


def test_a_timeout_of_decades_does_not_wrap_around():
    run_ranks(_as_good_as_no_timeout, backend="plug-shm")
