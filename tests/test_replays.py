"""What the replay of a graph means for the end of the groups whose calls it has, on the stand-in."""

import gc
import os
import signal
import threading
import time
import weakref
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from c10dplug import backend_of
from c10dplug.bridge.version import HAS_PYTHON_BACKEND
from c10dplug.runtime.lifecycle import membership
from c10dplug.runtime.process import captures
from ranks import await_post, post
from recording import eventually
from simulated import needs_stand_in, run_simulated

pytestmark = needs_stand_in
from_2_14 = pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="it needs torch 2.14")


def connected_group(*ranks):
    group = dist.new_group(ranks or None)
    if group != dist.GroupMember.NON_GROUP_MEMBER:
        dist.all_reduce(torch.ones(1, device="cuda"), group=group)
        torch.cuda.synchronize()
    return group


def hear_ctrl_c():
    """A shell starts a background job with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def captured(tensor, group=None, graph=None):
    with torch.cuda.graph(graph := graph or torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor, group=group)
    return graph


def _destroys_beside_a_receive(rank):
    group = connected_group()
    tensor, message = torch.ones(1, device="cuda"), torch.full((1,), rank + 0.0, device="cuda")
    dist.send(message, 0) if rank else dist.recv(message, 1)  # The first one connects.
    captured(tensor, group).replay()
    work = None if rank else dist.irecv(message, 1)
    dist.destroy_process_group(group)
    await_post("destroyed") if rank else post("destroyed")
    dist.send(message + 6, 0) if rank else work.wait()
    assert tensor.item() == 2 and (rank or message.item() == 7)


def test_closing_a_captured_group_waits_for_nothing_but_its_replays():
    run_simulated(_destroys_beside_a_receive)


def _destroys_with_a_backlog(rank, calls):
    graph = captured(tensor := torch.ones(1, device="cuda", dtype=torch.float64), group := connected_group())
    backend_of(group).set_timeout(timedelta(seconds=3))
    for number in range(300):
        time.sleep(0.4 * rank * (number < 12))
        graph.replay()
    del graph
    if calls:
        dist.barrier(group, device_ids=[rank])
    dist.destroy_process_group(group)
    assert tensor.item() == 2.0**300


@pytest.mark.parametrize("calls", [False, True])
def test_each_replay_gets_the_timeout(calls):
    run_simulated(_destroys_with_a_backlog, calls)


def _replays_on(rank):
    graph = captured(torch.zeros(1, device="cuda"), group := connected_group())
    for _ in range(20):
        graph.replay()
    eventually(lambda: not backend_of(group)._group.executor.replays.has_fences())
    graph.reset()


def test_nothing_is_kept_of_a_replay_that_has_run():
    run_simulated(_replays_on)


def _outlives_all_groups(rank):
    dist.all_reduce(tensor := torch.ones(1, device="cuda"))
    graph = captured(tensor)
    post(f"captured {rank}")
    await_post(f"captured {1 - rank}")
    dist.distributed_c10d._abort_process_group()
    with pytest.raises(dist.DistBackendError, match="the replay of a graph"):
        graph.replay()
    graph.reset()
    with torch.cuda.graph(graph):
        tensor.add_(1)
    graph.replay()
    assert tensor.item() == 3


def test_a_replay_raises_after_the_last_group_has_ended():
    run_simulated(_outlives_all_groups, env={"C10DPLUG_HANDLE_FAILURES": "1"})


def _refills_after_the_error(rank):
    tensor, output = torch.ones(4, device="cuda"), torch.zeros(8, device="cuda")
    dist.all_gather_into_tensor(output, tensor, group := connected_group())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_gather_into_tensor(output, tensor, group)
    if rank:
        await_post("replayed")
        group.abort()
        await_post("refilled")
    else:
        graph.replay(), graph.replay()
        post("replayed")
        eventually(lambda: backend_of(group).get_error().name != "SUCCESS")
        with torch.cuda.stream(torch.cuda.Stream()):
            assert output.fill_(7).tolist() == [7] * 8
        torch.cuda.synchronize()
        assert output.tolist() == [7] * 8
        post("refilled")
    graph.reset()


def test_no_replay_writes_after_the_program_has_been_told():
    run_simulated(_refills_after_the_error, env={"C10DPLUG_HANDLE_FAILURES": "1"})


def _is_told_while_a_peer_confirms(rank):
    tensor, group, pids = torch.ones(4, device="cuda"), connected_group(), [None, None]
    dist.all_gather_object(pids, os.getpid())
    graph = captured(tensor, group)
    if rank:
        await_post("replayed")
        return os.kill(os.getpid(), signal.SIGSTOP), time.sleep(30)
    graph.replay()
    (replayed := torch.Event("cuda")).record()
    post("replayed")
    eventually(lambda: psutil.Process(pids[1]).status() == psutil.STATUS_STOPPED)
    threading.Timer(6, os.kill, [pids[1], signal.SIGCONT]).start()  # Longer than an error waits for an abort.
    (aborting := threading.Thread(target=group.abort)).start()
    eventually(lambda: backend_of(group).get_error().name != "SUCCESS")
    assert replayed.query()
    aborting.join()
    graph.reset()
    os._exit(0)


def test_the_wait_for_an_abort_begins_when_the_peers_have_confirmed():
    run_simulated(_is_told_while_a_peer_confirms, exit_codes={0: 0, 1: 1})


def _captures_again(rank):
    first, second, tensor = connected_group(), connected_group(), torch.ones(1, device="cuda")
    (graph := captured(tensor, first)).reset()
    captured(tensor, second, graph)
    dist.destroy_process_group(first)
    graph.replay()
    assert tensor.item() == 2
    graph.reset()


def test_a_graph_that_is_captured_again_forgets_its_old_groups():
    run_simulated(_captures_again)


def _replays_after_an_abort(rank):
    graph = captured(torch.ones(1, device="cuda"), group := connected_group())
    post(f"captured {rank}")
    await_post(f"captured {1 - rank}")
    group.abort()
    with pytest.raises(dist.DistBackendError, match=r"the replay of a graph .* aborted"):
        graph.replay()
    graph.reset()


def test_a_replay_raises_its_groups_failure():
    run_simulated(_replays_after_an_abort, env={"C10DPLUG_HANDLE_FAILURES": "1"})


def _shrinks(rank):
    group = connected_group(0, 1)
    if rank == 2:
        await_post("captured")
        os._exit(0)
    (graph := captured(tensor := torch.ones(1, device="cuda"), group)).replay()
    post("captured")
    if rank == 0:  # So that its peer closes the old groups first.
        shrink = membership.shrink
        membership.shrink = lambda *arguments: (shrink(*arguments), time.sleep(1))[0]
    dist.shrink_group([2])
    with pytest.raises(dist.DistBackendError, match=r"the replay of a graph .* closed by shrink_group"):
        graph.replay()
    graph.reset()
    dist.all_reduce(tensor)
    assert tensor.item() == 4


@from_2_14
def test_the_survivors_of_a_shrink_live_and_cannot_replay_the_old_graphs():
    run_simulated(_shrinks, size=3, exit_codes={2: 0})


def _shrinks_with_a_replay_unanswered(rank, way):
    def refused():
        with pytest.raises(dist.DistBackendError, match="closed by shrink_group"):
            graph.replay()
        print("the second replay was refused")

    group = connected_group(0, 1)
    if rank == 2:
        await_post("captured 0")
        os._exit(0)
    graph = captured(tensor := torch.ones(1, device="cuda"), group)
    post(f"captured {rank}")
    await_post(f"captured {1 - rank}")
    backend_of(group).set_timeout(timedelta(seconds=3))
    if way == "interrupted" and rank == 0:
        hear_ctrl_c()
        launch = super(type(graph), graph).replay
        with pytest.raises(KeyboardInterrupt):
            captures.replay(graph, lambda: (launch(), signal.raise_signal(signal.SIGINT)))
    elif rank == 0:
        hear_ctrl_c()
        backend_of(group).set_timeout(timedelta(seconds=60))
        graph.replay()
        threading.Timer(0.5, refused).start()
        for seconds in 1, 4:
            threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGINT]).start()
    if rank == 1:
        time.sleep(60)  # Until the failure ends it.
    backend_of().set_timeout(timedelta(seconds=10))
    dist.shrink_group([2])
    pytest.fail(f"the program went on with {tensor.item()}")


@from_2_14
@pytest.mark.parametrize(
    ("way", "said"),
    [("interrupted", ["the replay of a graph timed out"]), ("insists", ["was refused", "pressed Ctrl-C again"])],
)
def test_a_shrink_waits_for_the_replays_in_flight_and_takes_no_more(way, said, capsys):
    codes = {0: 1, 1: 1, 2: 0}
    run_simulated(_shrinks_with_a_replay_unanswered, way, size=3, silent_peers=True, exit_codes=codes)
    output = capsys.readouterr().out
    assert all(words in output for words in said)


def _insists(rank):
    graph = captured(torch.ones(1, device="cuda"), group := connected_group())
    post(f"captured {rank}")
    if rank == 0:
        await_post("captured 1")
        hear_ctrl_c()
        graph.replay()
        for seconds in 1, 5:
            threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGINT]).start()
        dist.destroy_process_group(group)
    time.sleep(60)  # Until the failure ends it.


def test_ctrl_c_again_ends_the_wait_for_a_replay(capsys):
    run_simulated(_insists, exit_codes={0: 1, 1: 1})
    assert "pressed Ctrl-C again" in capsys.readouterr().out


def _keeps_the_graph(rank):
    graph = captured(torch.ones(1, device="cuda"), group := connected_group())
    backend_of(group).set_timeout(timedelta(days=1))
    hear_ctrl_c()
    for seconds in 1, 4:
        threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        dist.destroy_process_group(group)
    graph.reset()


def test_ctrl_c_again_ends_the_wait_for_a_library_that_a_graph_keeps_open():
    run_simulated(_keeps_the_graph)


def _captures_beside_another_thread(rank):
    group, tensor, count = connected_group(), torch.ones(1, device="cuda"), torch.zeros(1, device="cuda")
    plain, graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()

    def capture(graph, work):
        torch.cuda.set_device(rank)
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            work()
            graph.capture_end()

    other = threading.Thread(target=capture, args=(graph, lambda: dist.all_reduce(tensor, group=group)))
    capture(plain, lambda: (count.add_(1), other.start(), other.join()))
    graph.reset()
    dist.destroy_process_group(group)
    plain.replay()
    assert count.item() == 1


def test_another_threads_graph_is_not_tied_to_the_group():
    run_simulated(_captures_beside_another_thread)


def _hooks_the_graph(rank):
    graph = captured(torch.ones(1, device="cuda"), group := connected_group())
    backend_of(group).register_abort_hook(0, graph.reset)
    graph.reset()
    dist.destroy_process_group(group)
    reference = weakref.ref(graph)
    del graph, group
    eventually(lambda: (gc.collect(), reference() is None)[1])


def test_a_graph_that_its_group_refers_to_is_freed():
    run_simulated(_hooks_the_graph)
