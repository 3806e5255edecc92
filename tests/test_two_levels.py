"""`TwoLevelPlugin` on real plugins. Ranks are put on hosts by `C10DPLUG_HOST`; cluster/tests has real ones."""

import contextlib
import importlib
import os
import pickle
import re
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import recording
from c10dplug import PluginError, backend_of, hookimpl, register_plugin
from c10dplug.bridge import version
from c10dplug.derive import two_level
from c10dplug.kits import TwoLevelPlugin
from c10dplug.loading.plugin import Plugin
from demo import needs_demo, run_on_demo
from ranks import await_post, init_method, post, run_ranks
from recording import eventually

pytestmark = pytest.mark.filterwarnings("ignore:barrier... using the device under current context")
needs_sim = pytest.mark.skipif(version.RELEASE < (2, 11), reason="the simulated device needs a newer torch")


def join(rank, hosts, within="plug-shm", between="plug-gloo", seconds=60):
    """Return the device. Rounds are made short, so that modest tensors take several."""
    os.environ["C10DPLUG_HOST"], two_level.BYTES_PER_HOST = hosts[rank], 16 * 1024
    for name in {within, between} & {"send-recv", "all-gather"}:
        importlib.import_module(name.replace("-", "_"))
    if within.startswith("dccl"):
        torch.accelerator.set_device_index(rank)
    register_plugin("both", TwoLevelPlugin(within=within, between=between))
    place = {"rank": rank, "world_size": len(hosts), "timeout": timedelta(seconds=seconds)}
    dist.init_process_group("both", init_method=init_method(), **place)
    return backend_of()._group.info.device


def check_everything(device, group=None):
    members, me = dist.get_process_group_ranks(group or dist.group.WORLD), dist.get_rank()
    size, root = len(members), members[-1]

    def finish(work):
        return work and work.wait()

    for count, how in (1, False), (30_001, True), (30_000, False):

        def block(source, target=0, count=count):
            return (torch.arange(count) % 251 + 100 * source + 7 * target).float()

        def same(result, *parts):
            assert torch.equal(result.cpu(), torch.cat(parts))

        rest = {"group": group, "async_op": how}
        mine, many = block(me).to(device), torch.zeros(size * count).to(device)
        for_all = torch.cat([block(me, each) for each in members]).to(device)
        finish(dist.all_reduce(one := mine.clone(), **rest))
        same(one, sum(map(block, members)))
        finish(dist.reduce(one := mine.clone(), root, dist.ReduceOp.MAX, **rest))
        same(one, block(max(members) if me == root else me))
        finish(dist.broadcast(one := mine.clone(), root, **rest))
        same(one, block(root))
        finish(dist.all_gather_into_tensor(many, mine, **rest))
        same(many, *map(block, members))
        finish(dist.reduce_scatter_tensor(one, for_all, **rest))
        same(one, sum(block(each, me) for each in members))
        finish(dist.all_to_all_single(many, for_all, **rest))
        same(many, *(block(each, me) for each in members))
        finish(dist.gather(mine, list(many.chunk(size)) if me == root else None, root, **rest))
        same(many, *(block(each, 0 if me == root else me) for each in members))
        finish(dist.scatter(one, list(for_all.chunk(size)) if me == root else None, root, **rest))
        same(one, block(root, me))
        finish(dist.barrier(**rest))
        for shift in range(1, size):
            ahead, behind = (members[(members.index(me) + step) % size] for step in (shift, -shift))
            batch = [dist.P2POp(dist.isend, mine, ahead, group), dist.P2POp(dist.irecv, one, behind, group)]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            same(one, block(behind))


def _serves(rank, hosts, within, between):
    device = join(rank, hosts, within, between)
    assert backend_of()._group.context.hosts == tuple(hosts)
    check_everything(device)
    across = [hosts.index(host) for host in sorted(set(hosts))]
    for members in across, [each for each, host in enumerate(hosts) if host == "a"]:
        group = dist.new_group(members)
        if rank in members:
            check_everything(device, group)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("hosts", "within", "between"),
    [
        ("abab", "plug-shm", "plug-gloo"),
        ("baaca", "plug-shm", "plug-gloo"),
        ("aab", "all-gather", "send-recv"),
        ("aba", "send-recv", "plug-gloo"),
        pytest.param("abab", "simccl", "plug-gloo", marks=needs_sim),
    ],
)
def test_every_call_wherever_the_ranks_are(hosts, within, between):
    run_ranks(_serves, hosts, within, between, size=len(hosts), backend=None)


@needs_demo
@pytest.mark.parametrize(("hosts", "within"), [("abab", "dccl-library"), ("aab", "dccl-wrapped")])
def test_a_device_with_streams_gets_a_cluster(hosts, within):
    run_on_demo(_serves, hosts, within, "plug-gloo", size=len(hosts), backend=None, env={"DEMO_STRESS": "1"})


def _delegates(rank):
    join(rank, "aabb")
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [0, 2], [0, 1, 2])]
    if rank == 0:
        kinds = [type(backend_of(group)._group.communicator).__name__ for group in groups]
        assert kinds == ["ShmCommunicator", "GlooCommunicator", "TwoLevelCommunicator"]
        assert {dist.get_backend(group) for group in groups} == {"both"}
        assert backend_of(groups[0]).mem_allocator.owns(backend_of(groups[0]).allocate_tensor(4, dtype=torch.int8))
    dist.barrier()


def test_a_group_that_needs_one_level_has_that_plugin():
    run_ranks(_delegates, size=4, backend=None)


def _any_source(rank):
    join(rank, "aab")
    if rank:
        return dist.send(torch.tensor([rank]), 0, tag=5)
    tensor = torch.zeros(1, dtype=torch.int64)
    assert sorted((dist.recv(tensor, tag=5), int(tensor)) for _ in range(2)) == [(1, 1), (2, 2)]


def test_a_receive_from_any_rank_spans_both_levels():
    run_ranks(_any_source, size=3, backend=None)


class Transfer:
    """It begins when it is first polled."""

    def __init__(self, start):
        self.ended = threading.Event()
        self.mover = threading.Thread(target=lambda: (start().wait(), self.ended.set()), daemon=True)

    def wait(self):
        self.mover.join()


class MovesWhenAsked:
    def __init__(self, context):
        self.gloo = dist.ProcessGroupGloo(context.store, context.rank, context.size, context.timeout)
        self.gloo.barrier().wait()

    @hookimpl
    def send(self, tensor, peer, tag):
        return Transfer(lambda: self.gloo.send([tensor], peer, tag))

    @hookimpl
    def recv(self, tensor, peer, tag):
        return Transfer(lambda: self.gloo.recv([tensor], peer, tag))

    @hookimpl
    def poll(self, handle):
        if handle.mover.ident is None:
            handle.mover.start()
        return handle.ended.is_set()


def _polls_all(rank):
    register_plugin("lazy", recording.plugin_of(MovesWhenAsked, blocking=False, tags=True, concurrent_p2p=True))
    join(rank, "aab", "lazy", "lazy", seconds=10)
    peers, rooms = [peer for peer in range(3) if peer != rank], torch.zeros(3, 1)
    batch = [dist.P2POp(dist.isend, torch.ones(1), peer) for peer in peers]
    for work in dist.batch_isend_irecv(batch + [dist.P2POp(dist.irecv, rooms[peer], peer) for peer in peers]):
        work.wait()
    assert rooms.sum() == 2
    dist.barrier()


def test_a_library_that_only_tests_is_asked_about_every_message():
    run_ranks(_polls_all, size=3, backend=None)


def _sends_another_length(rank, sent, expected):
    device = join(rank, "ab", "simccl", seconds=10)
    with pytest.raises(dist.DistBackendError, match=f"disagree: rank 0 .* {sent} x .*; rank 1 .* {expected} x "):
        if rank:
            dist.recv(torch.zeros(expected).to(device), 0)
        else:
            dist.send(torch.ones(sent).to(device), 1)
            dist.barrier()


@needs_sim
@pytest.mark.parametrize(("sent", "expected"), [(2, 6), (6, 2), (2**22, 2**21)])
def test_a_devices_message_of_another_length_is_an_error_between_hosts(sent, expected):
    run_ranks(_sends_another_length, sent, expected, backend=None)


def _traces(rank):
    join(rank, "aab")
    dist.all_reduce(torch.ones(1))


def test_the_trace_names_the_level(capfd):
    run_ranks(_traces, size=3, backend=None, env={"C10DPLUG_LOG": "debug"})
    printed = "".join(capfd.readouterr())
    calls = set(re.findall(r"(plug-\w+) on rank 0 in group '(\S+)' thread \d+: (reduce|send)\(", printed))
    assert calls == {("plug-shm", "0/within/0", "reduce"), ("plug-gloo", "0/between", "send")}
    assert re.search(r"plug-shm on rank 0 in group '0/within/0' thread \d+: create_communicator\(", printed)


def _records(rank):
    join(rank, "aabb")
    dist.all_reduce(torch.ones(100_000))
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
    assert [(entry["profiling_name"], entry["input_sizes"]) for entry in entries] == [("gloo:all_reduce", [[100_000]])]
    dist.barrier()


def test_a_call_is_one_entry_of_the_recorder():
    run_ranks(_records, size=4, backend=None)


def _loses(rank, victim):
    join(rank, "aabb")
    group = dist.new_group([0, 2, 3])
    if rank == victim:
        await_post("calling")
        os.kill(os.getpid(), signal.SIGKILL)
    if rank != 1:
        post("calling")
        with pytest.raises(dist.DistBackendError, match=f"rank {victim}"):
            dist.all_reduce(torch.ones(100_000), group=group)


@pytest.mark.parametrize("victim", [0, 3])
def test_an_error_names_the_users_rank(victim):
    run_ranks(_loses, victim, size=4, backend=None, exit_codes={victim: -signal.SIGKILL})


def _disagrees(rank):
    join(rank, "aabb")
    calls = [
        lambda group: dist.all_reduce(torch.ones(4 + (rank == 3)), group=group),
        lambda group: dist.all_reduce(torch.ones(100_000), dist.ReduceOp.AVG if rank < 2 else dist.ReduceOp.SUM, group),
        lambda group: dist.broadcast(torch.ones(4), rank // 2 * 2, group),
    ]
    for call in calls:
        group = dist.new_group()
        with pytest.raises(dist.DistBackendError, match=r"disagree: ranks? \d.* called .*; ranks? \d.* called"):
            call(group)
            dist.barrier(group)


def test_ranks_that_disagree_get_an_error():
    run_ranks(_disagrees, size=4, backend=None)


def _late(rank, within, between):
    device = join(rank, "aabb", within, between, seconds=5)
    dist.barrier()
    backend_of().set_timeout(timedelta(seconds=60 if rank else 0.5))
    tensor = torch.ones(100_000).to(device)
    if rank == 3:
        for peer in range(3):
            await_post(f"refilled {peer}")
    with pytest.raises(dist.DistBackendError, match=r"timed out after 0\.5 s"):
        dist.all_reduce(tensor, async_op=True).wait()
    tensor.fill_(7)
    post(f"refilled {rank}")
    await_post("refilled 3")
    time.sleep(0.2)
    assert tensor.cpu().eq(7).all()


@pytest.mark.parametrize("between", ["plug-gloo", "send-recv"])
def test_after_a_timeout_a_late_rank_fails_and_writes_nothing(between):
    run_ranks(_late, "plug-shm", between, size=4, backend=None)


@needs_demo
@pytest.mark.parametrize("within", ["dccl-library", "dccl-wrapped"])
def test_a_timeout_on_a_device_raises(within):
    run_on_demo(_late, within, "plug-gloo", size=4, backend=None)


def _extends(rank):
    join(rank, "aab", seconds=2)
    backend_of().set_timeout(timedelta(seconds=60))
    time.sleep(3 * (rank == 1))
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor == 3


def test_a_longer_timeout_covers_both_levels():
    run_ranks(_extends, size=3, backend=None)


def _garbage(rank):
    """As after an abort on rank 1: the kernel of rank 0 ends on garbage, and rank 1 does not vouch for it."""
    from demo import register_variant

    base = importlib.import_module("dccl_wrapped").Communicator

    @hookimpl
    def reduce(self, tensor, op, root, async_op):
        handle = base.reduce(self, tensor.zero_() if rank == 1 else tensor, op, root, async_op)
        if rank == 1:
            handle.wait()
            torch.accelerator.synchronize()
            eventually(lambda: backend_of()._group.health.failure)
        return handle

    register_variant("dccl-spoilt", {"reduce": reduce})
    join(rank, "aab", "dccl-spoilt")
    backend_of().set_timeout(timedelta(seconds=1))
    with pytest.raises(dist.DistBackendError, match="timed out"):
        dist.reduce(torch.ones(4, device="demo"), 2)


@needs_demo
def test_what_a_kernel_leaves_counts_only_when_its_peers_vouch_for_it():
    run_on_demo(_garbage, size=3, backend=None)


def _reconfigures(rank):
    os.environ["C10DPLUG_HOST"] = "aabb"[rank]
    store = dist.FileStore(init_method().removeprefix("file://"))
    dist.init_process_group("plug-hybrid", store=store, rank=0, world_size=1, enable_reconfigure=True)
    store.set(f"handle {rank}", dist._get_reconfigure_handle())
    for life, members in enumerate([[0, 1, 2, 3], [1, 0], [2, 0], [3, 0, 2, 1]]):
        if rank in members:
            dist._reconfigure(life, [store.get(f"handle {each}").decode() for each in members]).wait()
            dist.all_reduce(tensor := torch.tensor([rank]))
            assert tensor == sum(members)
            assert backend_of()._group.context.hosts == tuple("aabb"[each] for each in members)
    with contextlib.suppress(dist.DistBackendError):
        dist.barrier()


@pytest.mark.skipif(not version.HAS_PYTHON_BACKEND, reason="it needs torch 2.14")
def test_each_life_of_an_elastic_group_has_its_own_levels():
    run_ranks(_reconfigures, size=4, backend=None)


class OnlyGathers:
    @hookimpl
    def all_gather(self, output, input):
        pass


@pytest.mark.parametrize(
    ("between", "message"),
    [
        ("plug-glue", "'plug-glue' is no installed plugin; they are .*plug-gloo"),
        ("plug-nccl", "does not serve the device type 'cpu'"),
        (recording.plugin_of(OnlyGathers), "has no hooks send and recv, so it cannot be the level between hosts"),
    ],
)
def test_a_bad_level_is_named(between, message):
    with pytest.raises(PluginError, match=message):
        Plugin("both", TwoLevelPlugin(within="plug-shm", between=between))
