import pytest
import torch
import torch.distributed as dist

from c10dplug import PluginError, backend_of
from c10dplug.bridge.version import HAS_PYTHON_BACKEND, RELEASE
from ranks import init_method, run_ranks

c10dplug_sim = pytest.importorskip("c10dplug_sim")
has_device = pytest.mark.skipif(RELEASE < (2, 11), reason="the device has not run before torch 2.11")


def _untouched_until_named(rank):
    dist.init_process_group("plug-gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
    assert not hasattr(torch, "sim")
    if RELEASE < (2, 11):
        return
    dist.init_process_group("simccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(tensor := torch.ones(1, device="sim"))
    assert tensor.item() == 1


def test_installing_changes_nothing_until_it_is_named():
    run_ranks(_untouched_until_named, size=1, backend=None)


def _without_python_devices(rank):
    vars(torch.utils.backend_registration).pop("_setup_privateuseone_for_python_backend", None)
    with pytest.raises(PluginError, match="cannot take a device written in Python"):
        dist.init_process_group("simccl", store=dist.HashStore(), rank=0, world_size=1)


def test_a_torch_without_devices_in_python_is_refused():
    run_ranks(_without_python_devices, size=1, backend=None)


def _default_and_asynchronous(rank):
    c10dplug_sim.register_device()
    dist.init_process_group(init_method=init_method(), rank=rank, world_size=2)
    assert backend_of().name() == "simccl"
    store, tensor = dist.distributed_c10d._get_default_store(), torch.ones(4, device="sim")
    with pytest.raises(ValueError if not HAS_PYTHON_BACKEND else RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1))
    if rank == 1:
        store.wait(["read"])
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        assert (tensor.tolist(), torch.sim.pinned_bytes()) == ([1] * 4, 16)
        store.set("read", "")
    work.wait()
    assert (tensor.tolist(), torch.sim.pinned_bytes()) == ([2] * 4, 0)


@has_device
def test_it_is_the_default_and_a_missing_wait_reads_stale_data():
    run_ranks(_default_and_asynchronous, backend=None)


def _mixed(rank):
    for device in "cpu", "sim":
        dist.all_reduce(tensor := torch.ones(2, device=device))
        assert tensor.tolist() == [2, 2]
    dist.barrier()
    assert backend_of(device="sim")._get_sequence_number_for_group() >= 1


@pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="a mixed group needs torch 2.14")
def test_mixed_with_gloo():
    run_ranks(_mixed, backend="cpu:gloo,sim:simccl")
