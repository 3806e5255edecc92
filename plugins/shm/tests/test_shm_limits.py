"""Limits of the process, core dumps, and a kernel that lacks some of Linux."""

import errno
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from c10dplug import backend_of
from c10dplug_shm import arena
from commands import run
from ranks import run_ranks

MIB = 1 << 20


def summed(group, nbytes):
    values = torch.arange(nbytes // 4, dtype=torch.int32)
    tensor = backend_of(group).allocate_tensor(len(values), dtype=torch.int32).copy_(values)
    dist.all_reduce(tensor, group=group)
    assert torch.equal(tensor, values * dist.get_world_size())
    return tensor


def _file_size(rank):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MIB,) * 2)
    group = dist.new_group()
    allocator, kept = backend_of(group).mem_allocator, [summed(group, 5 * MIB) for _ in range(3)]
    assert all(map(allocator.owns, kept)) and allocator.live_bytes() == 15 * MIB
    kept.clear()
    assert allocator.live_bytes() == 0
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB,) * 2)
    with pytest.raises(dist.DistBackendError, match="Raise ulimit -f"):
        dist.new_group()


def test_tensors_may_pass_the_limit_on_files():
    run_ranks(_file_size, backend="plug-shm")


def _address_space(rank):
    dist.all_reduce(torch.ones(1))
    tensor = backend_of().allocate_tensor(12 * MIB + 1, dtype=torch.int32)[1:]
    tensor.copy_(values := torch.arange(len(tensor), dtype=torch.int32))
    used = int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + 32 * MIB, limits[1]))  # Less than one peer's tensor.
    dist.all_reduce(tensor)
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert torch.equal(tensor, values.mul_(3))


def test_peers_tensors_need_not_fit_the_address_space():
    run_ranks(_address_space, size=3, backend="plug-shm")


def _mappings(rank):
    summed(None, 8 * MIB)  # It leaves a hole.
    _tensor, found = summed(None, MIB), set()
    text = Path("/proc/self/smaps").read_text()
    for size, flags in re.findall(r" rw-s \w+ .*?Size: +(\d+).*?VmFlags:(.*?)\n", text, re.S):
        found.add((int(size) >> 10, "dd" in flags.split()))
    assert {(1, False), (8, True)} <= found
    assert not any(size >= 8 and not is_left_out for size, is_left_out in found)


def test_a_core_dump_has_the_ranks_own_tensors_and_no_hole():
    run_ranks(_mappings, backend="plug-shm")


def test_many_tensors_leave_mappings_for_the_program(monkeypatch):
    monkeypatch.setattr(arena, "_MOST_MAPPINGS", 2)
    allocator = arena.Arena()
    kept = [allocator.allocate(1, torch.uint8).fill_(value) for value in range(4)]
    assert [allocator.offset_of(tensor) >= 0 for tensor in kept] == [True, True, False, False]
    assert torch.cat(kept).tolist() == [0, 1, 2, 3] and all(map(allocator.owns, kept))


def _as_under_gvisor(rank):
    real_open, real_read = os.open, Path.read_text

    def without_tmpfile(path, flags, *rest, **more):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        return real_open(path, flags, *rest, **more)

    os.open = without_tmpfile
    Path.read_text = lambda path, *rest: real_read(Path(str(path).replace("boot_id", "none")), *rest)
    summed(dist.new_group(), MIB)


def test_it_starts_without_tmpfile_and_boot_id():
    run_ranks(_as_under_gvisor, backend="plug-shm")


SANDBOXED = """
import datetime, os, torch, torch.distributed as dist, c10dplug
import torch.distributed._symmetric_memory as symm
from c10dplug.bridge.version import HAS_SYMMETRIC_MEMORY

rank = int(os.fork() == 0)
dist.init_process_group("plug-shm", "file:///dev/shm/store", datetime.timedelta(seconds=60), 2, rank)
for allocate in torch.empty, c10dplug.backend_of().allocate_tensor, c10dplug.backend_of().allocate_tensor:
    dist.all_reduce(tensor := allocate(1 << 18, dtype=torch.float32).fill_(rank + 1))
    assert tensor.eq(3).all()
    del tensor
if HAS_SYMMETRIC_MEMORY:
    tensor = symm.empty(1 << 18).fill_(rank + 1)
    assert torch.ops.symm_mem.two_shot_all_reduce_(tensor, "sum", dist.group.WORLD.group_name).eq(3).all()
if rank:
    os._exit(0)
try:
    dist.barrier()
except dist.DistBackendError as error:
    print(error)
"""


@pytest.mark.slow
def test_it_works_under_gvisor(tmp_path):
    sandbox = ["runsc", f"--root={tmp_path}", "--network=none", "--ignore-cgroups", "do"]
    if not shutil.which("runsc") or subprocess.run([*sandbox, "true"], capture_output=True, timeout=60).returncode:
        pytest.skip("it needs runsc, and root")
    assert "rank 1 has died" in run(*sandbox, sys.executable, "-c", SANDBOXED)
