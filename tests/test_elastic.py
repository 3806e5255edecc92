"""Groups whose members change, and groups that need no default group. The ELASTIC clauses cover torch's own calls."""

import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import c10dplug
from c10dplug import BackendInfo, PluginError, UnsupportedError, hookimpl
from c10dplug.bridge.version import HAS_PYTHON_BACKEND, RELEASE
from commands import ROOT, run
from ranks import init_method, run_ranks

from_2_14 = pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="it needs torch 2.14")
TIMEOUT = timedelta(seconds=60)
CPU = torch.device("cpu")


def shared_store():
    return dist.FileStore(init_method().removeprefix("file://"), -1)


def total(group=None):
    dist.all_reduce(tensor := torch.ones(1), group=group)
    return tensor.item()


def join(backend, store, rank, size):
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT, enable_reconfigure=True)
    store.set(f"handle/{rank}", dist._get_reconfigure_handle())
    return [store.get(f"handle/{peer}").decode() for peer in range(size)]


def _groups_from_a_store(rank, backend):
    store = shared_store()
    group = c10dplug.create_group(backend, store, rank, 3, timeout=TIMEOUT)
    assert (group.rank(), group.size(), total(group), dist.is_initialized()) == (rank, 3, 3, False)
    functional = torch.ops._c10d_functional
    gathered = functional.all_gather_into_tensor(torch.tensor([rank]), 3, group.group_name)
    assert functional.wait_tensor(gathered).tolist() == [0, 1, 2]
    store.set(f"done/{rank}", "")
    if rank == 0:
        store.wait(["done/1", "done/2"])
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError):
        total(group)
    group.shutdown()
    for _ in range(2):  # The store may have had any group before.
        group = c10dplug.create_group(backend, store, rank - 1, 2, timeout=TIMEOUT)
        assert total(group) == 2
        group.shutdown()


@pytest.mark.parametrize("backend", ["plug-gloo", "plug-shm"])
def test_create_group_goes_on_after_a_death(backend):
    run_ranks(_groups_from_a_store, backend, size=3, backend=None, exit_codes={0: -signal.SIGKILL})


def _messages_and_a_default_group_that_ends(rank):
    group = c10dplug.create_group("plug-shm", shared_store(), rank, 2, timeout=TIMEOUT)
    tensor = torch.tensor([rank + 1.0])
    dist.recv(tensor, group=group, group_src=0) if rank else dist.send(tensor, group=group, group_dst=1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
    functional = torch.ops._c10d_functional
    assert functional.wait_tensor(functional.all_reduce(tensor, "sum", group.group_name)).item() == 2
    group.shutdown()


def test_a_created_group_receives_and_outlives_the_default_group():
    run_ranks(_messages_and_a_default_group_that_ends, backend=None)


def _members_in_one_process(rank):
    store = dist.HashStore()

    def member(index):
        group = c10dplug.create_group("plug-shm", store, index, 2, timeout=TIMEOUT)
        try:
            return total(group)
        finally:
            group.shutdown()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(member, range(2))) == [2, 2]
    assert total() == 1


def test_create_group_works_in_threads_and_beside_a_default_group():
    run_ranks(_members_in_one_process, size=1)


def _bad_arguments(rank):
    store = dist.HashStore()
    for arguments, more, error, text in [
        (("gloo", store, 0, 1), {}, PluginError, "no installed plugin.*plug-shm"),
        (("plug-shm", "store", 0, 1), {}, TypeError, "must be a torch.distributed.Store"),
        (("plug-shm", store, 1, 1), {}, ValueError, "1 is no rank in a group of size 1"),
        (("plug-shm", store, 0, 1), {"timeout": 5}, ValueError, "positive timedelta"),
        (("plug-shm", store, 0, 1), {"device": "meta"}, PluginError, "does not serve the device type 'meta'"),
        (("plug-shm", store, 0, 2), {"timeout": timedelta(seconds=0.1)}, dist.DistStoreError, r"ranks \[1\] to join"),
    ]:
        with pytest.raises(error, match=text):
            c10dplug.create_group(*arguments, **more)


def test_create_group_names_what_is_wrong():
    run_ranks(_bad_arguments, size=1, backend=None)


class Sleeper:
    closed = threading.Event()

    def __init__(self, context):
        self.suspended = False

    @hookimpl
    def all_gather(self, output, input):
        output.copy_(input)

    @hookimpl
    def shutdown(self):
        self.closed.set()

    def suspend(self):
        self.suspended = True

    def resume(self):
        self.suspended = False

    def memory_stats(self):
        return {"suspended": int(self.suspended)}


class SleeperPlugin:
    @hookimpl
    def describe_backend(self):
        exports = "suspend", "resume", "memory_stats"
        return BackendInfo(spec_version=2, device="cpu", communicator=Sleeper, blocking=True, exports=exports)


def register_plugins():
    c10dplug.register_plugin("sleeper", SleeperPlugin())


def _dropped(rank):
    register_plugins()
    group = c10dplug.create_group("sleeper", dist.HashStore(), 0, 1)
    assert total(group) == 1 and not Sleeper.closed.is_set()
    del group
    gc.collect()
    assert Sleeper.closed.wait(60)


def test_a_created_group_that_is_dropped_is_closed():
    run_ranks(_dropped, size=1, backend=None)


def _suspend(rank):
    backend = dist.group.WORLD._get_backend(CPU)
    backend.suspend()
    assert backend.memory_stats() == {"suspended": 1}
    backend.resume()
    assert backend.memory_stats() == {"suspended": 0}
    for name in "suspend", "resume", "memory_stats":
        with pytest.raises(UnsupportedError, match=f"plug-shm does not support {name}"):
            getattr(dist.new_group(backend="plug-shm")._get_backend(CPU), name)()


def test_suspending_reaches_a_plugin_that_exports_it():
    run_ranks(_suspend, size=1, backend="sleeper")


def _unclaimed(rank):
    group = dist.group.WORLD
    with pytest.raises(RuntimeError, match="plug-gloo does not support merging"):
        group._get_backend(CPU).merge(dist.HashStore(), None, 0, 1)
    with (
        pytest.raises(
            (RuntimeError, NotImplementedError), match=r"time estimator is not supported|not support.* time estimat"
        ),
        dist._time_estimator(group, CPU),
    ):
        pass
    if HAS_PYTHON_BACKEND:
        assert not dist._supports_window() and not dist._supports_reconfigure()
        with pytest.raises(RuntimeError, match=r"not support.*window"):
            dist._new_window(torch.ones(1))
        with pytest.raises(RuntimeError, match=r"only after init_process_group.*enable_reconfigure=True"):
            dist._get_reconfigure_handle()
        return
    with pytest.raises(UnsupportedError, match=r"reconfiguring before torch 2\.14"):
        group.get_reconfigure_handle()
    if RELEASE >= (2, 11):
        with pytest.raises(TypeError, match="does not support shrinking"):
            dist.shrink_group([1])


def test_what_is_not_claimed_says_so():
    run_ranks(_unclaimed)


def _lives(rank):
    store = shared_store()
    handles = join("plug-shm", store, rank, 2)
    with pytest.raises(dist.DistBackendError, match=r"connects only in dist\._reconfigure"):
        total()
    aborts = []
    c10dplug.backend_of().register_abort_hook(1, lambda: aborts.append(rank))
    if rank == 0:  # Its peer does not come.
        with pytest.raises(RuntimeError, match=r"waiting for ranks \[1\]"):
            dist._reconfigure(1, handles, timeout=timedelta(seconds=0.1))
    dist._reconfigure(2, handles).wait()
    pending = dist.irecv(torch.ones(1), 1 - rank)
    dist._reconfigure(3, handles[::-1]).wait()
    with pytest.raises(dist.DistBackendError, match=r"closed for reconfigure 3|died or left"):
        pending.wait()
    work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
    assert work.get_future().wait()[0].item() == tensor.item() == 2 and work.is_completed()
    assert dist.get_rank() == 1 - rank
    dist.barrier()
    store.set(f"done/{rank}", "")
    store.wait([f"done/{1 - rank}"])
    aborts.clear()
    c10dplug.backend_of().abort()
    assert aborts == [rank]


@from_2_14
def test_a_group_recovers_from_a_failed_reconfigure_and_keeps_its_settings():
    run_ranks(_lives, backend=None)


def _two_halves(rank):
    store = shared_store()
    handles = join("plug-shm", store, rank, 4)
    if rank == 0:  # It has named more groups than the others, since it gave out its handle.
        dist._reconfigure(9, handles[:1]).wait()
        old = dist.new_group()
    dist._reconfigure(rank // 2, handles[rank // 2 * 2 :][:2]).wait()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="from before a reconfigure"):
            total(old)
        dist.destroy_process_group(old)
    for _ in range(2):
        dist.all_reduce(tensor := torch.tensor([10**rank]), group=dist.new_group())
    return tensor.item()


@from_2_14
def test_new_groups_are_of_the_present_members():
    assert run_ranks(_two_halves, size=4, backend=None) == [11, 11, 1100, 1100]


def _mesh_after_a_replacement(rank):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    handles = join("plug-shm", shared_store(), rank, 3)
    for life, members in enumerate([[0, 1], [1, 2]]):
        if rank in members:
            dist._reconfigure(life, [handles[member] for member in members]).wait()
            doubled = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Replicate()]) * 2
            assert doubled.redistribute(placements=[Shard(0)]).full_tensor().tolist() == [0, 2, 4, 6]


@from_2_14
def test_dtensor_forgets_its_old_place():
    run_ranks(_mesh_after_a_replacement, size=3, backend=None)


def _shrink_and_then_grow(rank):
    handles = join("plug-shm", shared_store(), rank, 3)
    if rank < 2:
        dist._reconfigure(1, handles[:2]).wait()
    if rank == 0:
        dist.shrink_group([1])
    if rank != 1:
        dist._reconfigure(2, handles[::2]).wait()
        assert total(dist.new_group(timeout=TIMEOUT)) == 2


@from_2_14
def test_a_shrunk_group_takes_a_joiner():
    run_ranks(_shrink_and_then_grow, size=3, backend=None)


def _shrink_twice(rank):
    name = dist.get_backend()
    other = dist.new_group(backend="gloo")
    dist.barrier(group=other)
    for size in 2, 1:
        if dist.get_rank() == 0:
            return
        dist.shrink_group([0])
        assert (dist.get_world_size(), total(), total(dist.new_group()), dist.get_backend()) == (size, size, size, name)
        dist.barrier()
    with pytest.raises(ValueError, match="not yet destroyed"):
        dist.destroy_process_group(gone := dist.new_group())
        dist.shrink_group([0], gone)


@from_2_14
def test_a_shrunk_group_is_an_ordinary_default_group():
    run_ranks(_shrink_twice, size=3, backend="plug-shm")


@from_2_14
def test_the_example_matches_a_single_process():
    output = run(sys.executable, ROOT / "examples/elastic.py", TORCH_FR_DUMP_ON_TIMEOUT="0")
    assert [line.split()[3] for line in output.splitlines() if line.endswith("a single process")] == ["3", "2", "3"]


@pytest.mark.skipif(HAS_PYTHON_BACKEND, reason="it needs a torch before 2.14")
def test_the_example_says_which_torch_it_needs():
    assert "needs torch 2.14" in run(sys.executable, ROOT / "examples/elastic.py", status=1, timeout=60)
