"""A failed group raises its own error on every way that leads to it."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import c10dplug
from ranks import await_post, init_method, post, run_ranks


def calls(group):
    one, two, peer = torch.ones(1), torch.ones(2), 1 - group.rank()
    mine, ones = {"group": group}, [torch.ones(1), torch.ones(1)]
    root, to, of = group.rank(), mine | {"group_dst": peer}, mine | {"group_src": peer}
    return {
        "all_reduce": lambda: dist.all_reduce(one, **mine),
        "all_reduce_coalesced": lambda: dist.all_reduce_coalesced(ones, **mine),
        "broadcast": lambda: dist.broadcast(one, **of),
        "reduce": lambda: dist.reduce(one, **to),
        "all_gather": lambda: dist.all_gather(ones, one, **mine),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(two, one, **mine),
        "all_gather_coalesced": lambda: dist.all_gather_coalesced([[each] for each in ones], [one], **mine),
        "reduce_scatter": lambda: dist.reduce_scatter(one, ones, **mine),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(one, two, **mine),
        "all_to_all": lambda: dist.all_to_all(ones, [one, one], **mine),
        "all_to_all_single": lambda: dist.all_to_all_single(two, two + 1, **mine),
        "gather": lambda: dist.gather(one, ones, group_dst=root, **mine),
        "scatter": lambda: dist.scatter(one, ones, group_src=root, **mine),
        "barrier": lambda: dist.barrier(**mine),
        "monitored_barrier": lambda: dist.monitored_barrier(**mine),
        "send": lambda: dist.send(one, **to),
        "recv": lambda: dist.recv(one, **of),
        "isend": lambda: dist.isend(one, **to).wait(),
        "irecv": lambda: dist.irecv(one, **mine).wait(),
        "batch": lambda: dist.batch_isend_irecv([dist.P2POp(dist.isend, one, group_peer=peer, **mine)])[0].wait(),
        "all_gather_object": lambda: dist.all_gather_object([0, 0], 0, **mine),
        "gather_object": lambda: dist.gather_object(0, **to),
        "broadcast_object_list": lambda: dist.broadcast_object_list([0], **of),
        "scatter_object_list": lambda: dist.scatter_object_list([0], **of),
        "send_object_list": lambda: dist.send_object_list([0], **to),
        "recv_object_list": lambda: dist.recv_object_list([0], **of),
    }


def expect_own_errors(group, but=None):
    wrong = {}
    for name, call in calls(group).items():
        try:
            wrong[name] = call()
        except dist.DistBackendError:
            pass
        except Exception as error:
            wrong[name] = repr(error)
    assert not wrong.keys() - {but}, wrong


def _standalone(rank):
    warnings.simplefilter("ignore", FutureWarning)
    store, _, _ = next(dist.rendezvous(init_method(), rank, 2))
    group = c10dplug.create_group("plug-gloo", store, rank, 2)
    group.abort()
    expect_own_errors(group)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    expect_own_errors(group)
    group.shutdown()
    expect_own_errors(group, but="monitored_barrier")  # Up to 2.13 torch's own is back, which takes only Gloo.


def test_a_group_of_create_group_with_and_without_a_default_group():
    run_ranks(_standalone, backend=None)


def _seen_by_a_mode(rank):
    class Keeping(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.result = operator(*args, **kwargs or {})
            return self.result

    if rank == 0:
        tensor = torch.ones(1)
        with Keeping() as mode:
            dist.all_reduce(tensor, async_op=True)
        _, replayed = torch.ops.c10d.broadcast_(
            [tensor + 1], dist.group.WORLD.boxed(), 1, 0, True, -1
        )  # As in a graph.
        post("issued")
        for boxed in mode.result[1], replayed:
            with pytest.raises(RuntimeError, match="aborted"):
                dist.Work.unbox(boxed).wait()
        post("done")
    else:
        await_post("issued")
        dist.group.WORLD.abort()
        await_post("done")


def test_the_work_that_an_operator_returns():
    run_ranks(_seen_by_a_mode)
