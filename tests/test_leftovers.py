"""What the lives of groups leave in the store and in the process, and what a dead or hung store costs."""

import gc
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import c10dplug
import recording
from c10dplug import backend_of
from c10dplug.bridge.version import HAS_PYTHON_BACKEND
from c10dplug.runtime.lifecycle import leftovers, rendezvous
from c10dplug.runtime.lifecycle.key_lists import ListingStore, delete_listed
from c10dplug.runtime.process.threads import pool
from ranks import init_method, run_ranks
from recording import eventually

TIMEOUT, SHORT = timedelta(seconds=60), timedelta(seconds=0.3)
with_and_without_listing = pytest.mark.parametrize("lists", [True, False])
from_2_14 = pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="it needs torch 2.14")


@pytest.fixture
def server():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def side_store():
    return dist.FileStore(init_method().removeprefix("file://"), -1)


def meet(side, topic, rank, size=2):
    side.set(f"{topic}/{rank}", "")
    side.wait([f"{topic}/{peer}" for peer in range(size)])


def handles(side, rank):
    side.set(f"handle/{rank}", dist._get_reconfigure_handle())
    return [side.get(f"handle/{peer}").decode() for peer in range(2)]


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def allow_listing(lists):
    if not lists:  # As on torch 2.8.
        leftovers._can_list = lambda root: False


def _lives(rank, port, backend, kind, lists):
    allow_listing(lists)
    store, side = dist.TCPStore("127.0.0.1", port), side_store()
    gc.disable()
    if kind in ("new_group", "reconfigure"):
        more = {"enable_reconfigure": True} if kind == "reconfigure" else {}
        dist.init_process_group(backend, store=store, rank=rank, world_size=2, timeout=TIMEOUT, **more)

    def live(life):
        group = None
        if kind == "init":
            dist.init_process_group(backend, store=store, rank=rank, world_size=2, timeout=TIMEOUT)
        elif kind in ("prefixed", "new client"):
            prefixed = dist.PrefixStore(f"life {life}", store if kind == "prefixed" else store.clone())
            dist.init_process_group(backend, store=prefixed, rank=rank, world_size=2, timeout=TIMEOUT)
        elif kind == "new_group":
            group = dist.new_group()
        elif kind == "create_group":
            group = c10dplug.create_group(backend, dist.PrefixStore(f"quorum {life}", store), rank, 2, timeout=TIMEOUT)
        else:
            dist._reconfigure(life, handles(side, rank)).wait()
            group = dist.new_group()
        dist.all_reduce(torch.ones(1), group=group)
        meet(side, f"used {life}", rank)
        if life % 2 and rank == 0:
            backend_of(group).abort()
        if kind != "reconfigure":
            group.shutdown() if kind == "create_group" else dist.destroy_process_group(group)
        meet(side, f"closed {life}", rank)

    for life in range(4):
        live(life)
    keys, open_files = store.num_keys(), descriptors()
    meet(side, "counted", rank)
    for life in range(4, 10):
        live(life)
    eventually(lambda: store.num_keys() <= keys and descriptors() <= open_files)


@pytest.mark.parametrize(
    ("backend", "kind", "lists"),
    [
        ("plug-gloo", "init", True),
        ("plug-gloo", "init", False),
        ("plug-gloo", "prefixed", False),
        ("plug-gloo", "new client", False),
        ("plug-gloo", "new_group", True),
        ("plug-gloo", "new_group", False),
        ("plug-shm", "create_group", True),
        pytest.param("plug-gloo", "reconfigure", True, marks=from_2_14),
    ],
)
def test_keys_and_descriptors_do_not_grow_with_lives(server, backend, kind, lists):
    run_ranks(_lives, server.port, backend, kind, lists, backend=None)


def test_a_rank_that_closes_while_another_sweeps_leaves_no_key():
    class Overtaken(dist.HashStore):
        def add(self, key, value):
            assert leftovers._end(self, "token", leftovers.HEALTHY, 1)
            return super().add(key, value)

    (root := Overtaken()).set(leftovers.key_of("token"), leftovers.HEALTHY)
    assert not leftovers._end(root, "token", leftovers.HEALTHY, 2) and root.num_keys() == 0


def test_the_list_of_keys_has_those_of_clones_and_not_those_that_are_gone():
    root = dist.HashStore()
    store = dist.PrefixStore("token", base := ListingStore(root, "token", "token-list"))
    base.set("another's", "")
    store.clone().set("cloned", "")
    store.multi_set(["many"], ["1"]), store.add("added", 1), store.append("appended", "1")
    assert store.compare_set("compared", "", "1") == store.get("compared") == store.multi_get(["many"])[0] == b"1"
    for barrier in range(2000):
        store.set(str(barrier), "")
        assert store.delete_key(str(barrier))
    assert len(root.get("token-list").splitlines()) < 300
    delete_listed(root, "token", "token-list")
    assert (root.num_keys(), root.check(["another's"])) == (1, True)


def _restarts(rank, port, lists):
    allow_listing(lists)
    store, side, counts = dist.TCPStore("127.0.0.1", port), side_store(), []
    for life in range(4):
        if (child := os.fork()) == 0:
            leftovers.STORE_SECONDS = 60  # So the sweep is over when the group is made.
            dist.init_process_group("plug-gloo", store=store.clone(), rank=rank, world_size=2, timeout=TIMEOUT)
            meet(side, f"made {life}", rank)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        counts.append(store.num_keys())
        meet(side, f"counted {life}", rank)
    assert counts[-1] == counts[1]


@with_and_without_listing
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_restart_deletes_the_keys_of_processes_that_died(server, lists):
    run_ranks(_restarts, server.port, lists, backend=None)


def _moves_on(rank):
    allow_listing(False)
    counts = []
    for _ in range(12):
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for _ in range(2):
            dist.init_process_group("plug-gloo", store=server.clone(), rank=0, world_size=1)
            dist.destroy_process_group()
        del server
        gc.collect()
        counts.append(descriptors())
    eventually(lambda: descriptors() <= counts[8])


def test_no_connection_is_kept_for_each_server_that_a_program_has_left():
    run_ranks(_moves_on, size=1, backend=None)


def _hosting(rank):
    allow_listing(False)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = store.port
    dist.init_process_group("plug-gloo", store=store, rank=0, world_size=1)
    dist.destroy_process_group()
    del store

    def is_closed():
        gc.collect()
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port))

    eventually(is_closed)


def test_keys_that_are_yet_to_go_keep_no_store_alive():
    run_ranks(_hosting, size=1, backend=None)


def _late_reader(rank):
    side, failed, kept = side_store(), dist.new_group(), dist.new_group()
    dist.barrier(failed), dist.barrier(kept)
    meet(side, "made", rank)
    if rank == 0:
        backend_of(failed).abort()
        dist.destroy_process_group(kept)
    dist.new_group([0])  # Rank 0 sweeps.
    meet(side, "swept", rank)
    if rank == 1:
        assert [backend_of(group).get_error().name for group in (failed, kept)] == ["REMOTE_ERROR", "SUCCESS"]
        with pytest.raises(dist.DistBackendError, match="rank 0 failed first: the group was aborted"):
            dist.barrier(failed)


def test_a_notice_outlasts_its_groups_keys():
    run_ranks(_late_reader, backend="plug-shm")


class Plain(dist.Store):
    """It can neither delete nor list. It counts its requests, and hangs when told to."""

    def __init__(self):
        super().__init__()
        self.inner, self.requests, self.awake = dist.HashStore(), 0, threading.Event()
        self.awake.set()


def _forwarded(name):
    def request(self, *arguments):
        self.requests += 1
        self.awake.wait()
        return getattr(self.inner, name)(*arguments)

    return request


for _name in "set", "get", "add", "check", "wait", "compare_set":
    setattr(Plain, _name, _forwarded(_name))


def test_ranks_meet_again_in_a_store_that_cannot_delete():
    store = Plain()

    def member(rank):
        return [time.sleep(0.05 * (rank == 0)) or rendezvous.meet(store, rank, 3, TIMEOUT) for _ in range(3)]

    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(member, range(3))
    assert others == [first, first] and len(set(first)) == 3


def _polls(rank):
    store = Plain()
    for _ in range(10):
        c10dplug.create_group("plug-shm", store, 0, 1).abort()
    group = c10dplug.create_group("plug-shm", store, 0, 1)
    notices = backend_of(group)._group._connection.notices
    for count in 2, 1, 1:  # However recent the last poll was.
        before = store.requests
        notices.poll(30)
        assert store.requests - before == count
    store.awake.clear()
    notices.poll(0.1)
    assert notices.store_error
    before = store.requests
    notices.poll(3600)
    group.abort()
    assert store.requests <= before + 1
    store.awake.set()
    eventually(lambda: not notices.store_error)


def test_a_poll_is_one_fresh_request_and_a_hung_store_is_waited_for_once():
    run_ranks(_polls, size=1, backend=None)


def _without_a_store(rank, ending):
    """The last process hosts the store and is no member."""
    side = side_store()
    if rank == 2:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        side.multi_set(["port", "pid"], [str(store.port), str(os.getpid())])
        side.wait(["ready/0", "ready/1"])
        return os.kill(os.getpid(), ending)
    store, pid = dist.TCPStore("127.0.0.1", int(side.get("port")), timeout=timedelta(hours=1)), int(side.get("pid"))
    more = {"enable_reconfigure": True} if HAS_PYTHON_BACKEND else {}
    dist.init_process_group("plug-gloo", store=store, rank=rank, world_size=2, timeout=TIMEOUT, **more)
    uuids = iter(range(100))
    calls = [
        lambda: c10dplug.create_group("plug-gloo", store, rank, 2, timeout=SHORT),
        lambda: dist.new_group(timeout=SHORT),
    ]
    if HAS_PYTHON_BACKEND:
        members = handles(side, rank)
        dist._reconfigure(next(uuids), members).wait()
        calls.append(lambda: dist._reconfigure(next(uuids), members, timeout=SHORT).wait())
        calls.append(lambda: backend_of().set_timeout(SHORT) or dist.shrink_group([1 - rank]))
    meet(side, "ready", rank)
    eventually(lambda: _is_dead_or_stopped(pid))
    gc.disable()

    def try_all():
        for call in calls:
            with pytest.raises(dist.DistError):
                call()
        pool.dismiss_idle()

    try_all()
    threads, open_files = threading.active_count(), descriptors()
    try_all()
    eventually(lambda: pool.dismiss_idle() or (threading.active_count() <= threads and descriptors() <= open_files))
    meet(side, "done", rank)
    if (rank, ending) == (0, signal.SIGSTOP):
        os.kill(pid, signal.SIGCONT)


def _is_dead_or_stopped(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] in "TZ"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGSTOP, 0)])
def test_making_a_group_keeps_its_timeout_without_a_store(ending, status):
    run_ranks(_without_a_store, ending, size=3, backend=None, exit_codes={2: status} if status else {})


class Refusing(recording.Sockets):
    def __init__(self, context):
        context.store.set("address", "")
        raise OSError("no route")


def _never_connected(rank, port, lists):
    allow_listing(lists)
    recording.register("refusing", Refusing)
    store = dist.TCPStore("127.0.0.1", port)
    gc.disable()

    def fail_then_succeed(times):
        for attempt in range(times):
            with pytest.raises(dist.DistStoreError, match=r"ranks \[1\]"):
                prefixed = dist.PrefixStore(f"{times}/{attempt}", store)
                c10dplug.create_group("plug-shm", prefixed, 0, 2, timeout=timedelta(seconds=1))
            with pytest.raises(OSError, match="no route"):
                c10dplug.create_group("refusing", prefixed, 0, 1)
        c10dplug.create_group("plug-shm", store, 0, 1).shutdown()

    fail_then_succeed(1)
    keys, open_files = store.num_keys(), descriptors()
    fail_then_succeed(3)
    eventually(lambda: store.num_keys() <= keys and descriptors() <= open_files)


@with_and_without_listing
def test_groups_that_never_connect_leave_nothing(server, lists):
    run_ranks(_never_connected, server.port, lists, size=1, backend=None)
