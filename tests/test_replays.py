"""What the replay of a graph means for the end of the groups whose calls it has, on the stand-in."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from c10dplug import backend_of
from c10dplug.bridge.version import HAS_PYTHON_BACKEND
from c10dplug.runtime.lifecycle import membership
from ranks import await_post, post
from simulated import needs_stand_in, run_simulated

pytestmark = needs_stand_in


def connected_group(*ranks):
    group = dist.new_group(ranks or None)
    if group != dist.GroupMember.NON_GROUP_MEMBER:
        dist.all_reduce(torch.ones(1, device="cuda"), group=group)
        torch.cuda.synchronize()
    return group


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


def _destroys_with_a_backlog(rank):
    graph = captured(tensor := torch.ones(1, device="cuda"), group := connected_group())
    backend_of(group).set_timeout(timedelta(seconds=3))
    for _ in range(12):
        time.sleep(0.4 * rank)
        graph.replay()
    del graph
    dist.destroy_process_group(group)
    assert tensor.item() == 2**12


def test_each_replay_gets_the_timeout():
    run_simulated(_destroys_with_a_backlog)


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


@pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="it needs torch 2.14")
def test_the_survivors_of_a_shrink_live_and_cannot_replay_the_old_graphs():
    run_simulated(_shrinks, size=3, exit_codes={2: 0})
