"""The library and the C++ backend, without c10dplug. The suite judges their results through the plugins."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_void_p

import pytest
import torch
import torch.distributed as dist

import demo
from ranks import await_post, init_method, post
from recording import eventually

pytestmark = demo.needs_demo
FLOAT32, SUM = 7, 0
INVALID_ARGUMENT, INVALID_USAGE = 4, 5


def _misuses(rank):
    import torch_demo

    class UniqueId(ctypes.Structure):
        _fields_ = (("internal", ctypes.c_char * 128),)

    dccl, unique_id, comm = ctypes.CDLL(str(torch_demo.LIBDCCL)), UniqueId(), c_void_p()
    dccl.dcclGetLastError.restype = ctypes.c_char_p
    assert dccl.dcclGetVersion(byref(version := c_int())) == 0 and version.value == 10000
    assert dccl.dcclCommInitRank(byref(comm), 1, unique_id, 0) == INVALID_ARGUMENT
    assert dccl.dcclGetUniqueId(byref(unique_id)) == dccl.dcclCommInitRank(byref(comm), 1, unique_id, 0) == 0
    tensor, elsewhere = torch.ones(1, device="demo"), c_void_p(torch.Stream("demo:1").native_handle)
    buffers = c_void_p(tensor.data_ptr()), c_void_p(tensor.data_ptr()), c_size_t(1)
    for arguments, cause in {
        (10, SUM, 0, None): b"no data type 10",
        (FLOAT32, 5, 0, None): b"no such reduction",
        (FLOAT32, SUM, 1, None): b"no rank of the communicator",
        (FLOAT32, SUM, 0, elsewhere.value): b"not of the communicator's device",
    }.items():
        assert dccl.dcclReduce(*buffers, *arguments[:3], comm, c_void_p(arguments[3])) == INVALID_ARGUMENT
        assert cause in dccl.dcclGetLastError(comm)
    assert dccl.dcclGroupEnd() == INVALID_USAGE
    assert dccl.dcclCommDestroy(comm) == 0


def test_bad_arguments_get_a_status_and_a_cause():
    demo.run_on_demo(_misuses, backend=None, size=1)


def _loses_its_peer(rank):
    backend = dist.group.WORLD._get_backend(torch.device("demo"))
    if rank == 1:
        await_post("issued")
        backend.abort()
        return await_post("done")
    tensor = torch.ones(4, device="demo")
    work = dist.all_reduce(tensor, async_op=True)
    assert backend.get_error().name == "SUCCESS"
    post("issued")
    eventually(lambda: backend.get_error().name == "COMM_ERROR")
    assert not work.is_completed()
    with pytest.raises(dist.DistBackendError, match="an earlier operation has failed"):
        dist.all_reduce(tensor)
    backend.abort()
    work.wait()
    assert tensor.tolist() == [1] * 4
    post("done")


def test_a_lost_peer_keeps_the_stream_until_an_abort():
    demo.run_on_demo(_loses_its_peer, backend="dccl")


def _dry(rank):
    tensor = torch.ones(1, device="demo")
    for _ in range(rank + 1):
        dist.all_reduce(tensor, async_op=True).wait()
    return tensor.item()


def test_a_dry_run_moves_nothing_and_needs_no_peer():
    assert demo.run_on_demo(_dry, backend="dccl", env={"DCCL_DRY_RUN": "1"}) == [1, 1]


def _connects(rank):
    try:
        dist.init_process_group("dccl", init_method(), world_size=2, rank=rank)
    except (dist.DistBackendError, ValueError) as error:
        return str(error)
    dist.all_reduce(tensor := torch.ones(1, device="demo"))
    return f"the sum is {tensor.item()}"


@pytest.mark.parametrize(
    ("variables", "outcome"),
    [
        ({}, "several ranks use demo:0 without DCCL_SHARE_DEVICE=1"),
        ({"DCCL_SHARE_DEVICE": "1"}, "the sum is 2.0"),
        ({"DCCL_FAULT": "no_wait:Nowhere"}, "DCCL_FAULT has 'Nowhere' where it takes one of: Large BFloat16"),
        ({"DCCL_BACKEND_FAULT": "late"}, "DCCL_BACKEND_FAULT has 'late' where it takes one of: no_wait wrong_event"),
    ],
)
def test_variables_are_checked_when_ranks_connect(variables, outcome):
    for text in demo.run_on_demo(_connects, backend=None, env=variables):
        assert outcome in text
