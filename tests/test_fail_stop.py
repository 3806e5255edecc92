"""With streams, a failure ends the process before anything is aborted, unless the program handles failures."""

import contextlib
import ctypes
import importlib
import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from c10dplug import backend_of, create_group, hookimpl
from c10dplug.bridge.version import HAS_PYTHON_BACKEND
from c10dplug.runtime.link import comparing
from c10dplug.runtime.process import exiting
from demo import needs_demo, run_on_demo
from ranks import await_post, init_method, post
from recording import eventually
from simulated import needs_stand_in, run_simulated

pytestmark = pytest.mark.filterwarnings("ignore:barrier... using the device under current context")
from_2_14 = pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="it needs torch 2.14")
HANDLED = {"C10DPLUG_HANDLE_FAILURES": "1"}
MODE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
SHRINK_ABORT = getattr(dist.distributed_c10d, "SHRINK_ABORT", None)
ENDING = "ending the process, so that no unfinished result is used"


def register_plugins():
    importlib.import_module("nccl_library")


def total(device="cuda", group=None):
    dist.all_reduce(tensor := torch.ones(1, device=device), group=group)
    return tensor.item()


def expire_soon(group=None):
    backend_of(group).set_timeout(timedelta(seconds=0.2))


def hears_of(failure):
    eventually(lambda: backend_of().get_error().name != "SUCCESS")
    with pytest.raises(dist.DistBackendError, match=failure):
        dist.barrier()


def slow_down_the_store():
    poller = backend_of()._group._connection.notices._poller
    read = poller._read
    poller._read = lambda store: (time.sleep(0.7), read(store))


def all_are_idle(rank, groups, device="demo"):
    for group in groups:
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            total(device, group)
            eventually(backend_of(group)._group.queue.is_empty)
    post(f"idle {rank}")
    for peer in range(dist.get_world_size()):
        await_post(f"idle {peer}")


def _stalls(rank, device, way):
    tensor = torch.ones(1, device=device)
    total(device)
    if rank == 1:
        return hears_of("rank 0 failed first: .* timed out")
    print("not flushed", end="")
    expire_soon()
    with contextlib.suppress(dist.DistBackendError):
        work = dist.all_reduce(tensor, async_op=way != "blocking")
        if way == "future":
            work.get_future().wait()
        elif way == "polled":
            eventually(work.is_completed)
        elif way == "unwaited":  # An abort would still release the kernels of the peers.
            time.sleep(60)
            return None
        tensor.item()
    print("the program went on", flush=True)


def expect_fail_stop(output):
    assert ENDING in output and "timed out after 0.2 s" in output and "not flushed" in output
    assert "the program went on" not in output


@needs_demo
@pytest.mark.parametrize("way", ["blocking", "future", "polled", "unwaited"])
def test_a_timeout_ends_the_process(way, tmp_path, capsys):
    variables = {"TORCH_FR_DUMP_TEMP_FILE": "", "XDG_CACHE_HOME": str(tmp_path), MODE: "0"}  # That is only for CUDA.
    run_on_demo(_stalls, "demo", way, env=variables, exit_codes={0: 1})
    expect_fail_stop(capsys.readouterr().out)
    assert list(tmp_path.glob("torch/comm_lib_trace_rank_0*"))


@needs_stand_in
@pytest.mark.parametrize(("backend", "mode"), [("plug-nccl", "1"), ("nccl-library", "3")])
def test_nothing_is_aborted_first(backend, mode, capsys):
    variables = {MODE: mode, "TORCHELASTIC_RUN_ID": "as under torchrun", "C10DPLUG_STAND_IN_TRACE": "1"}
    run_simulated(_stalls, "cuda", "blocking", backend=backend, env=variables, exit_codes={0: 1})
    output = capsys.readouterr().out.partition("rank 1 wrote")[0]
    expect_fail_stop(output)
    assert "ncclAllReduce" in output and "ncclCommAbort" not in output


def _store_hangs(rank):
    torch.accelerator.set_device_index(rank)
    meeting = dist.FileStore(init_method().removeprefix("file://"))
    if rank == 1:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        meeting.set("host", f"{store.port} {os.getpid()}")
    port, host = map(int, meeting.get("host").split())
    dist.init_process_group("dccl-wrapped", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=2)
    total("demo")
    if rank == 1:
        meeting.set("reduced", "")
        return time.sleep(60)
    meeting.get("reduced")
    os.kill(host, signal.SIGSTOP)
    if not os.fork():
        parent = os.getppid()
        eventually(lambda: os.getppid() != parent)
        os.kill(host, signal.SIGKILL)
        os._exit(0)
    expire_soon()
    total("demo")


@needs_demo
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_hung_store_does_not_keep_the_process(capsys):
    run_on_demo(_store_hangs, backend=None, exit_codes={0: 1, 1: -signal.SIGKILL})
    assert ENDING in capsys.readouterr().out


def _hook_raises(rank):
    @hookimpl
    def broadcast(self, tensor, root, async_op):
        raise ValueError("refused")

    importlib.import_module("dccl_wrapped").Communicator.broadcast = broadcast
    group = dist.new_group()
    dist.all_reduce(tensor := torch.ones(1, device="demo"), group=group)
    with pytest.raises(dist.DistBackendError, match="refused"):
        dist.broadcast(tensor, 0, group)


@needs_demo
def test_a_call_raises_if_nothing_is_left_on_the_device():
    run_on_demo(_hook_raises, size=1)


def _standalone(rank):
    group = create_group("dccl-wrapped", dist.PrefixStore("own", dist.distributed_c10d._get_default_store()), rank, 2)
    if rank == 1:
        await_post("raised")
        return group.abort()
    expire_soon(group)
    with pytest.raises(dist.DistBackendError, match="timed out"):
        dist.barrier(group)
    post("raised")


@needs_demo
def test_a_group_of_create_group_raises():
    run_on_demo(_standalone)


def _handles(rank):
    strided = torch.ones(4, 2, device="cuda")[:, 0]
    total()
    if rank == 1:
        await_post("raised")
        with pytest.raises(dist.DistBackendError, match="rank 0 failed first"):
            dist.destroy_process_group()
        return
    expire_soon()
    work = dist.all_reduce(strided, async_op=True)
    assert work.get_future_result().wait() != 0
    with pytest.raises(dist.DistBackendError, match="timed out"):
        work.wait()
    assert work.operation.fence.reached()  # The copy back from the staged tensor has run, too.
    post("raised")


@needs_stand_in
@pytest.mark.parametrize(("backend", "variables"), [("plug-nccl", {MODE: "2"}), ("nccl-library", HANDLED)])
def test_a_program_that_handles_failures_is_told(backend, variables):
    run_simulated(_handles, backend=backend, env=variables)


def _connects_late(rank):
    stand_in = importlib.import_module("cuda_stand_in")
    tensor = torch.full((4,), rank + 1.0, device="cuda")
    if rank == 1:
        backend_of()._group._connection.notices.unsubscribe()  # As if the store hung: it hears of no failure.
        await_post("refilled")
        dist.broadcast(tensor, 1)
        return await_post("checked")
    expire_soon()
    with pytest.raises(dist.DistBackendError, match="waiting for rank 1 to connect"):
        dist.broadcast(tensor, 1)
    library = backend_of()._group.link.communicator
    library._guard.ending = None  # The kernel is quicker than the abort that was put off.
    tensor.fill_(7)
    post("refilled")
    eventually(lambda: not stand_in.calls_in_progress())
    torch.cuda.synchronize()
    assert tensor.tolist() == [7] * 4
    post("checked")


@needs_stand_in
def test_a_first_call_that_was_left_behind_writes_nothing():
    run_simulated(_connects_late, backend="nccl-library", env=HANDLED)


def _peer_aborts(rank, folder, trouble):
    total()
    if rank == 2:  # It stays away, so the others wait.
        eventually(backend_of()._group.queue.is_empty)  # Until a helper has seen it end, a call counts as in flight.
        post("idle")
        return hears_of("aborted")
    if rank == 1 and trouble == "slow peer":
        backend_of().register_abort_hook(0, lambda: time.sleep(1.5))
    dist.all_reduce(tensor := torch.ones(1, device="cuda"))
    if rank == 1:
        post("issued")
        return Path(folder, "checkpoint").write_text(str(tensor.item()))
    await_post("issued")
    await_post("idle")
    backend_of().abort()


@needs_stand_in
@pytest.mark.parametrize("trouble", [None, "slow peer"])
def test_the_abort_of_a_peer_releases_no_garbage_here(trouble, tmp_path):
    run_simulated(_peer_aborts, tmp_path, trouble, backend="nccl-library", size=3, exit_codes={1: 1})
    assert not list(tmp_path.iterdir())


def _aborts_in_flight(rank, trouble):
    torch.accelerator.set_device_index(rank)
    meeting = dist.FileStore(init_method().removeprefix("file://"))
    if rank == 0:
        host = [dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)]
        meeting.set("port", str(host[0].port))
    store = dist.TCPStore("127.0.0.1", int(meeting.get("port")))
    dist.init_process_group("dccl-wrapped", store=store, rank=rank, world_size=2)
    total("demo")
    eventually(backend_of()._group.queue.is_empty)
    meeting.set(f"pid {rank}", str(os.getpid()))
    peer = int(meeting.get(f"pid {1 - rank}"))
    if rank == 1:
        meeting.get("issued")
        if trouble == "deaf peer":
            backend_of()._group._connection.notices.unsubscribe()
        elif trouble == "closed peer":
            slow_down_the_store()
            dist.destroy_process_group()
        meeting.set("ready", "")
        eventually(lambda: trouble == "dead peer" or meeting.check(["aborted"]) or not psutil.pid_exists(peer), 60)
        os._exit(0)
    dist.all_reduce(torch.ones(1, device="demo"), async_op=True)
    backend_of()._group.monitor.stop()  # Or the library's word of a peer that has left would come before the abort.
    meeting.set("issued", "")
    meeting.get("ready")
    if trouble == "lost store":
        host.clear()
    backend_of().abort()
    torch.accelerator.synchronize()
    meeting.set("aborted", "")


@needs_demo
@pytest.mark.parametrize(("trouble", "cause"), [("lost store", "The store does"), ("deaf peer", "Ranks [1] do")])
def test_an_abort_that_a_peer_may_not_have_heard_of_ends_the_process(trouble, cause, capsys):
    run_on_demo(_aborts_in_flight, trouble, backend=None, exit_codes={0: 1, 1: 0})
    assert f"{cause} not answer, so the peers cannot be told before the abort" in capsys.readouterr().out


@needs_demo
@pytest.mark.parametrize("trouble", ["dead peer", "closed peer"])
def test_an_abort_does_not_wait_for_a_peer_that_has_gone(trouble):
    run_on_demo(_aborts_in_flight, trouble, backend=None, exit_codes={1: 0})


def _replays_alone(rank):
    total()
    tensor = torch.ones(1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor)
    if rank == 1:
        del graph
        await_post("replayed")
        return backend_of().abort()
    graph.replay()
    post("replayed")
    tensor.item()


@needs_stand_in
def test_a_replay_counts_as_in_flight(capsys):
    run_simulated(_replays_alone, silent_peers=True, exit_codes={0: 1})
    assert ENDING in capsys.readouterr().out


def _aborts_after_graphs(rank):
    total(group=(group := dist.new_group()))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    del graph
    if rank == 1:
        dist.destroy_process_group(group)
        post("closed")
        return await_post("aborted")
    await_post("closed")
    group.abort()
    post("aborted")


@needs_stand_in
def test_a_peer_that_has_closed_a_captured_group_has_confirmed():
    run_simulated(_aborts_after_graphs)


def _destroys_during_a_replay(rank):
    total(group=(group := dist.new_group()))
    tensor = torch.ones(1, device="cuda")
    if rank == 0:
        await_post("replayed")
        time.sleep(1)
        torch.cuda._sleep(3_000_000_000)
        dist.all_reduce(tensor, group=group)
        return group.abort()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor, group=group)
    graph.replay()
    post("replayed")
    del graph
    dist.destroy_process_group(group)
    print("the program went on", tensor.item(), flush=True)


@needs_stand_in
def test_a_group_is_not_closed_while_a_replay_may_be_in_flight(capsys):
    run_simulated(_destroys_during_a_replay, silent_peers=True, exit_codes={1: 1})
    output = capsys.readouterr().out
    assert ENDING in output and "the program went on" not in output


def _aborts_while_an_old_graph_lives(rank):
    total(group=(old := dist.new_group()))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(torch.ones(1, device="cuda"), group=old)
    backend_of(old)._group.spare_the_process()  # So that neither is ended by the other's abort.
    all_are_idle(rank, [])
    old.abort()
    total(group=(new := dist.new_group()))  # This deletes the old group's keys.
    if rank == 0:
        await_post("idle")
        dist.all_reduce(torch.ones(1, device="cuda"), group=new, async_op=True)
        new.abort()
        post("aborted")
    else:
        eventually(backend_of(new)._group.queue.is_empty)
        post("idle")
        await_post("aborted")
    os._exit(graph is None)


@needs_stand_in
def test_an_abort_does_not_wait_for_a_group_that_was_aborted_before():
    run_simulated(_aborts_while_an_old_graph_lives, exit_codes={0: 0, 1: 0})


def _late(rank, ending, folder):
    total("demo")
    if rank == 0:
        expire_soon()
        with pytest.raises(dist.DistBackendError, match="timed out"):
            dist.barrier()
        return Path(folder, "raised").touch()
    while not Path(folder, "raised").exists():
        ctypes.PyDLL(None).sleep(1) if ending == "paused" else time.sleep(0.01)  # The first keeps the GIL.
    if ending == "exit":
        raise SystemExit
    if ending == "idle":
        eventually(lambda: backend_of()._group.health.failure)
    with pytest.raises(dist.DistBackendError, match="rank 0 failed first"):
        dist.all_reduce(torch.ones(1, device="demo"))


@needs_demo
@pytest.mark.parametrize("ending", ["idle", "paused", "exit"])
def test_a_late_rank_learns_of_the_failure(ending, tmp_path):
    statuses = {1: 1} if ending == "exit" else {}
    run_on_demo(_late, ending, tmp_path, env=HANDLED, exit_codes=statuses)


def _idle_abort(rank):
    total("demo")
    backend_of()._group.wait_for_all(messages=True)
    post(f"idle {rank}")
    if rank == 0:
        await_post("idle 1")
        backend_of().abort()
        post("aborted")
    await_post("aborted")


@needs_demo
def test_a_peer_that_aborts_an_idle_group_spoils_nothing():
    run_on_demo(_idle_abort)


def _disagrees(rank):
    tensor = torch.ones(2, device="cuda", dtype=torch.int32)
    dist.all_reduce(tensor, dist.ReduceOp.BOR)  # NCCL has no bitwise reductions, so they are derived.
    if rank == 0:
        dist.all_reduce(tensor, dist.ReduceOp.BAND)
        post("returned")
    else:
        await_post("returned")
        try:
            dist.all_reduce(tensor, dist.ReduceOp.BOR)
        except dist.DistBackendError:  # The device may have compared before this rank's call has returned.
            os._exit(1)
    ctypes.PyDLL(None).sleep(1)  # It holds the GIL, so torch's watchdog sees the device's error first.
    time.sleep(30)
    print("the program went on", flush=True)


@needs_stand_in
def test_a_disagreement_that_shows_after_the_wait_ends_the_process(capsys):
    run_simulated(_disagrees, exit_codes={0: 1, 1: 1})
    output = capsys.readouterr().out
    assert ENDING in output and "rank 0 called all_reduce(2 x int32, BAND)" in output and "went on" not in output


def _reads_after_disagreeing(rank, folder):
    tensor = torch.ones(2, device="demo", dtype=torch.int32)
    with contextlib.suppress(RuntimeError):
        dist.all_reduce(tensor, dist.ReduceOp.BOR if rank else dist.ReduceOp.BAND)
        Path(folder, f"checkpoint {rank}").write_text(str(tensor.cpu()))
    time.sleep(30)


@needs_demo
def test_no_result_of_a_disagreement_can_be_read(tmp_path, capsys):
    run_on_demo(_reads_after_disagreeing, tmp_path, exit_codes={0: 1, 1: 1})
    assert not list(tmp_path.iterdir()) and "rank 0 called all_reduce(2 x int32, BAND)" in capsys.readouterr().out


def _compares_quietly(rank):
    import cuda_stand_in

    tensor = torch.full((2,), 1 << rank, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    dist.all_reduce(tensor, dist.ReduceOp.BOR)
    eventually(backend_of()._group.queue.is_empty)
    torch.cuda.set_sync_debug_mode("default")
    assert backend_of().get_error().name == "SUCCESS" and tensor.tolist() == [3, 3]
    assert cuda_stand_in.open_contexts() == [rank]


@needs_stand_in
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_comparing_waits_for_no_stream_and_opens_no_other_device():
    run_simulated(_compares_quietly)


def _aborts_all(rank):
    groups = [dist.new_group() for _ in range(3)]
    for group in groups:
        total("demo", group)
        eventually(backend_of(group)._group.queue.is_empty)
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        post("idle")
        await_post("aborted")
        os._exit(0)
    await_post("idle")
    for group in groups:
        backend_of(group).set_timeout(timedelta(seconds=1))  # It passes while the first groups are being aborted.
        dist.all_reduce(torch.ones(1, device="demo"), group=group, async_op=True)
    dist.distributed_c10d._abort_process_group()
    store.set("aborted", "")


@needs_demo
def test_aborting_every_group_spares_the_process():
    run_on_demo(_aborts_all, exit_codes={1: 0})


def _aborts_a_chain(rank, folder, order, way):
    """What the abort of one group releases on rank 0 is the input of another, whose peer is not in the first."""
    groups = {peer: dist.new_group([0, peer]) for peer in order}
    all_are_idle(rank, groups.values())
    if rank == 2:  # It stays away.
        await_post("aborted")
        os._exit(0)
    tensor = torch.ones(1, device="demo")
    if rank == 1:
        backend_of(groups[1]).register_abort_hook(0, lambda: time.sleep(1.5))
        dist.all_reduce(tensor, group=groups[1])
        post("issued")
        return Path(folder, "checkpoint").write_text(str(tensor.item()))
    await_post("issued")
    for peer in 2, 1:
        dist.all_reduce(tensor, group=groups[peer])
    store = dist.distributed_c10d._get_default_store()
    if way == "all":
        dist.distributed_c10d._abort_process_group()
    else:
        groups[2].abort() if way == "one" else dist.shrink_group([1], groups[2], SHRINK_ABORT)
        with pytest.raises(dist.DistBackendError, match=r"the abort of group .* may have spoiled its input"):
            dist.destroy_process_group(groups[1])
    store.set("aborted", "")


@needs_demo
@pytest.mark.parametrize(
    ("order", "way"),
    [((1, 2), "all"), ((2, 1), "all"), ((1, 2), "one"), pytest.param((1, 2), "shrink", marks=from_2_14)],
    ids=str,
)
def test_an_abort_releases_no_garbage_through_another_group(order, way, tmp_path):
    run_on_demo(_aborts_a_chain, tmp_path, order, way, size=3, exit_codes={1: 1, 2: 0})
    assert not list(tmp_path.iterdir())


def _aborts_at_one_remove(rank, folder):
    """The second group is behind the first, and the third behind an earlier call of the second."""
    first, second, third = groups = [dist.new_group([0, peer]) for peer in (1, 1, 2)]
    all_are_idle(rank, groups)
    tensor = torch.ones(1, device="demo")
    if rank == 0:
        await_post("issued")
        for group in second, third, first, second:
            dist.all_reduce(tensor, group=group)
        first.abort()
        post("aborted")
    elif rank == 2:
        dist.all_reduce(tensor, group=third)
        post("issued")
        Path(folder, "checkpoint").write_text(str(tensor.item()))
    await_post("aborted")
    os._exit(0)


@needs_demo
def test_an_abort_releases_no_garbage_through_two_other_groups(tmp_path):
    run_on_demo(_aborts_at_one_remove, tmp_path, size=3, exit_codes={0: 0, 1: 0, 2: 1})
    assert not list(tmp_path.iterdir())


def _aborts_too_late(rank, folder):
    first, second = groups = [dist.new_group([0, peer]) for peer in (2, 1)]
    all_are_idle(rank, groups)
    tensor, has_failed = torch.ones(1, device="demo"), threading.Event()
    if rank == 0:
        await_post("issued")
        expire_soon(first)
        backend_of(first).register_abort_hook(0, lambda: (has_failed.set(), time.sleep(0.3)))
        for group in groups:
            dist.all_reduce(tensor, group=group)
        has_failed.wait()
        first.abort()
    elif rank == 1:
        dist.all_reduce(tensor, group=second)
        post("issued")
        Path(folder, "checkpoint").write_text(str(tensor.item()))
    else:
        eventually(lambda: backend_of(first).get_error().name != "SUCCESS")
    os._exit(0)


@needs_demo
def test_an_abort_after_the_failure_does_not_spare_the_process(tmp_path):
    run_on_demo(_aborts_too_late, tmp_path, size=3, exit_codes={0: 1, 1: 1, 2: 0})
    assert not list(tmp_path.iterdir())


def _two_abort_while_a_third_is_paused(rank, folder):
    """Rank 2 is only in the second group, which on rank 0 is behind the first."""
    first, second = dist.new_group([0, 1]), dist.new_group([0, 2])
    all_are_idle(rank, [first, second], "cuda")
    tensor = torch.ones(1, device="cuda")
    if rank == 2:
        dist.all_reduce(tensor, group=second)
        post("issued")
        ctypes.PyDLL(None).sleep(5)  # It keeps the GIL.
        if (result := tensor.item()) != 3:
            Path(folder, "checkpoint").write_text(str(result))
        os._exit(1)  # The failure may or may not have found its call finished.
    await_post("issued")
    if rank == 1:
        torch.cuda._sleep(3_000_000_000)
    for group in (first,) if rank else (first, second):
        dist.all_reduce(tensor, group=group)
    backend_of(first)._group.spare_the_process()  # So that neither is ended by the other's abort.
    post(f"ready {rank}")
    await_post(f"ready {1 - rank}")
    first.abort()
    post(f"aborted {rank}")
    await_post(f"aborted {1 - rank}")
    os._exit(0)


@needs_stand_in
def test_no_rank_aborts_before_the_peers_of_the_groups_behind_know(tmp_path):
    run_simulated(
        _two_abort_while_a_third_is_paused, tmp_path, size=3, silent_peers=True, exit_codes={0: 0, 1: 0, 2: 1}
    )
    assert not list(tmp_path.iterdir())


def _shrinks_early(rank):
    """One device is behind by more than a retiring group's patience, and another group's call follows."""
    from torch_demo.controls import launch

    all_are_idle(rank, [group := dist.new_group(), None])
    tensor = torch.ones(1, device="demo")
    if rank == 1:
        launch(lambda: time.sleep(2))
    for each in group, None:
        dist.all_reduce(tensor, group=each)
    if rank < 2:
        assert total("demo", dist.shrink_group([2], group)) == 2
    assert tensor.item() == 9 and total("demo") == 3


@needs_demo
@from_2_14
def test_shrinking_a_plain_group_lets_its_calls_finish():
    run_on_demo(_shrinks_early, size=3)


def _shrinks_with_receives_pending(rank):
    all_are_idle(rank, groups := [None, dist.new_group()])
    tensor = torch.ones(1, device="demo")
    for group in groups if rank else ():  # The first message connects.
        (dist.recv if rank == 1 else dist.send)(tensor, 3 - rank, group)
        eventually(backend_of(group)._group.queue.is_empty)
    post(f"connected {rank}")
    await_post("connected 1")
    await_post("connected 2")
    if rank == 2:
        eventually(lambda: backend_of().get_error().name != "SUCCESS")
        await_post("shrunk")
        os._exit(0)
    works = [dist.irecv(tensor.clone(), 2, group) for group in groups if rank == 1]
    if rank == 0:
        eventually(lambda: backend_of().get_error().name != "SUCCESS")
    old_store = dist.distributed_c10d._get_default_store()
    dist.shrink_group([2], shrink_flags=SHRINK_ABORT)
    assert total("demo") == 2 and not any(work.is_success() for work in works)
    old_store.set("shrunk", "")


@needs_demo
@from_2_14
def test_shrinking_the_default_group_aborts_all_groups_together():
    run_on_demo(_shrinks_with_receives_pending, size=3, exit_codes={2: 0})


def _shrinks_alone(rank):
    all_are_idle(rank, [None, group := dist.new_group()])
    if rank == 0:
        backend_of().set_timeout(timedelta(seconds=1))
        with pytest.raises(dist.DistStoreError):
            dist.shrink_group([2], shrink_flags=SHRINK_ABORT)
        with pytest.raises(dist.DistBackendError, match="aborted"):
            total("demo", group)
        post("raised")
    await_post("raised")
    os._exit(0)


@needs_demo
@from_2_14
def test_no_group_is_left_unguarded_when_a_shrink_with_an_abort_fails():
    run_on_demo(_shrinks_alone, size=3, exit_codes=dict.fromkeys(range(3), 0))


def _stuck_in_a_subgroup(rank):
    all_are_idle(rank, [None, group := dist.new_group()])
    if rank == 2:
        eventually(lambda: backend_of().get_error().name != "SUCCESS")
        os._exit(0)
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match="aborted"):
            dist.barrier(group)
    backend_of().set_timeout(timedelta(seconds=20))
    dist.shrink_group([2], shrink_flags=SHRINK_ABORT)
    assert total("demo") == 2


@needs_demo
@from_2_14
def test_a_shrink_with_an_abort_frees_a_survivor_from_a_subgroup():
    run_on_demo(_stuck_in_a_subgroup, size=3, env=HANDLED, exit_codes={2: 0})


def _one_moves_on(rank):
    all_are_idle(rank, [group := dist.new_group()])
    if rank == 0:
        dist.all_reduce(torch.ones(1, device="demo"), group=group, async_op=True)
    else:
        if rank == 2:  # It confirms late.
            backend_of(group).register_abort_hook(0, lambda: time.sleep(2))
        eventually(lambda: backend_of(group).get_error().name != "SUCCESS")
    group.abort()
    if rank == 1:
        dist.new_group([1], use_local_synchronization=True)  # This deletes the keys of ended groups.
    post("aborted") if rank == 0 else await_post("aborted")


@needs_demo
def test_confirmations_outlast_the_next_group_of_a_peer():
    run_on_demo(_one_moves_on, size=3)


def _finishes_while_paused(rank):
    from torch_demo.controls import held

    total("demo")
    backend_of().set_timeout(timedelta(seconds=1))
    with held(seconds=0.6):
        dist.all_reduce(torch.ones(1, device="demo"))
        time.sleep(0.4)
        slow_down_the_store()
        ctypes.PyDLL(None).sleep(2)  # It keeps the GIL.
    eventually(backend_of()._group.queue.is_empty)
    assert backend_of().get_error().name == "SUCCESS"


@needs_demo
def test_a_call_that_has_finished_does_not_time_out_while_the_store_is_slow():
    run_on_demo(_finishes_while_paused, size=1)


def _aborts_beside(rank, is_waited_for):
    """The other group's call is in flight, but not behind the one that is aborted."""
    doomed, other = dist.new_group(), dist.new_group()
    all_are_idle(rank, [doomed, other])
    if rank == 1:
        await_post("aborted")
    elif not is_waited_for:
        dist.all_reduce(torch.ones(1, device="demo"), group=doomed, async_op=True)
    work = dist.all_reduce(tensor := torch.ones(1, device="demo"), group=other, async_op=True)
    if rank == 0:
        if is_waited_for:
            dist.all_reduce(torch.ones(1, device="demo"), group=doomed)
        doomed.abort()
        post("aborted")
    work.wait()
    assert tensor.item() == 2
    with contextlib.suppress(dist.DistBackendError):
        dist.destroy_process_group(doomed)


@needs_demo
@pytest.mark.parametrize("is_waited_for", [False, True])
def test_an_abort_spares_the_groups_that_are_not_behind_it(is_waited_for):
    run_on_demo(_aborts_beside, is_waited_for)


def _captures_without_assertions(rank):
    comparing.can_assert = lambda device: False
    dist.all_reduce(tensor := torch.ones(2, device="cuda", dtype=torch.int32), dist.ReduceOp.BOR)
    torch.cuda.synchronize()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor, dist.ReduceOp.BOR)


@needs_stand_in
def test_capturing_a_derived_call_that_nothing_would_compare_ends_the_process(capsys):
    run_simulated(_captures_without_assertions, exit_codes={0: 1, 1: 1})
    assert "no kernel for aten::_assert_async.msg" in capsys.readouterr().out


def _abort_is_refused(rank):
    unlisted, other = create_group("dccl-wrapped", dist.HashStore(), 0, 1), dist.new_group()
    with pytest.raises(ValueError):
        dist.distributed_c10d._abort_process_group(unlisted)
    other.abort()
    assert total("demo", unlisted) == 1


@needs_demo
def test_an_abort_that_torch_refuses_leaves_the_group_alone():
    run_on_demo(_abort_is_refused, size=1)


def _all_abort_and_exit(rank):
    torch.accelerator.set_device_index(rank)
    meeting = dist.FileStore(init_method().removeprefix("file://"))
    if rank == 0:
        host = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        meeting.set("port", str(host.port))
    store = dist.TCPStore("127.0.0.1", int(meeting.get("port")))
    dist.init_process_group("dccl-wrapped", store=store, rank=rank, world_size=3)
    groups = [dist.new_group([1, 2]) for _ in range(4)]  # The store's host has fewer to abort.
    for group in groups if rank else ():
        total("demo", group)
        eventually(backend_of(group)._group.queue.is_empty)
    post(f"idle {rank}")
    await_post("idle 1")
    await_post("idle 2")
    for group in groups if rank == 1 else ():
        dist.all_reduce(torch.ones(1, device="demo"), group=group, async_op=True)
    dist.distributed_c10d._abort_process_group()
    os._exit(0)


@needs_demo
def test_all_ranks_can_abort_and_exit_although_one_hosts_the_store():
    run_on_demo(_all_abort_and_exit, backend=None, size=3, exit_codes={0: 0, 1: 0, 2: 0})


def _exits_before_its_peer_comes(rank):
    exiting.GRACE_SECONDS = 0.5
    total()
    time.sleep(2 * rank)
    dist.broadcast(tensor := torch.full((1,), rank + 1.0, device="cuda"), 0)
    if rank == 0:
        exiting.close_all()
    assert tensor.item() == 1


@needs_stand_in
def test_at_exit_a_late_peer_gets_the_timeout():
    run_simulated(_exits_before_its_peer_comes)
