"""C10DPLUG_REPLACE."""

import logging
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from c10dplug import PluginError, backend_of
from c10dplug.bridge.version import HAS_PYTHON_BACKEND
from commands import c10dplug
from ranks import init_method, run_ranks
from simulated import needs_stand_in, run_simulated


def init(backend, rank, size=2):
    dist.init_process_group(backend, init_method(), timedelta(seconds=60), size, rank)


def plugin_of(group, device=None):
    return backend_of(group, device)._group.name


def _names(rank, backend, replaced):
    records = []
    logging.getLogger("c10dplug").addFilter(records.append)
    init(backend, rank)
    mesh = init_device_mesh("cpu", (2, 1))
    groups = [dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo"), *mesh.get_all_groups()]
    alone = dist.new_group([1])
    for group in groups + [alone] * rank:
        dist.all_reduce(tensor := torch.ones(1), group=group)
        assert tensor.item() == group.size()
        assert not replaced or plugin_of(group) == "plug-shm"
    dist.monitored_barrier(groups[2])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.ones(1)).backward()
    ours = "custom" if HAS_PYTHON_BACKEND else "plug-shm"  # Were it "gloo", the logger would cast the backend.
    assert model._get_ddp_logging_data()["backend_name"] == (ours if replaced else "gloo")
    assert [record.getMessage() for record in records] == [
        "C10DPLUG_REPLACE: plug-shm runs in place of gloo"
    ] * replaced
    assert "cpu:gloo" in dist.get_backend_config()
    return [(dist.get_backend(group), group._get_backend_name()) for group in groups[:3]]


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo", "cpu:gloo,cuda:gloo", None])
def test_a_program_runs_on_the_plugin_and_sees_the_name_that_it_gave(backend):
    if backend is None and torch.accelerator.current_accelerator() is not None and not HAS_PYTHON_BACKEND:
        pytest.skip("this torch then wants a GPU")
    stock = run_ranks(_names, backend, False, backend=None, env={"C10DPLUG_REPLACE": ""})
    typed = {"C10DPLUG_REPLACE": " NCCL = plug-nccl, Gloo=Plug-SHM ,"}
    assert run_ranks(_names, backend, True, backend=None, env=typed) == stock


def _alone_with_the_variable(rank):
    with pytest.raises(dist.DistStoreError, match="This rank has C10DPLUG_REPLACE=gloo=plug-gloo, and every rank"):
        dist.init_process_group("gloo", None, timedelta(seconds=0.2), 2, 0, dist.HashStore())


def test_a_rank_whose_peers_do_not_come_names_the_variable():
    run_ranks(_alone_with_the_variable, size=1, backend=None, env={"C10DPLUG_REPLACE": "gloo=plug-gloo"})


def _mistakes(rank):
    for value, message in [
        ("plug-shm", "not of the form BACKEND=PLUGIN"),
        ("gloo=", "not of the form"),
        ("glo=plug-shm", "'glo' cannot be replaced.*gloo"),
        ("plug-shm=gloo", "'plug-shm' cannot be replaced"),
        ("gloo=plug-smh", "'plug-smh' is no installed plugin.*plug-shm"),
        ("gloo=plug-shm,gloo=plug-gloo", "replaced twice"),
    ]:
        os.environ["C10DPLUG_REPLACE"] = value
        with pytest.raises(PluginError, match=f"C10DPLUG_REPLACE={value}: .*{message}"):
            init("gloo", 0, 1)
        assert not dist.is_initialized()
    os.environ["C10DPLUG_REPLACE"] = "nccl=plug-nccl"
    init("gloo", 0, 1)
    assert isinstance(dist.group.WORLD._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
    assert dist.get_backend(dist.new_group(backend="plug-gloo")) == "plug-gloo"


def test_a_bad_value_is_a_clear_error_and_other_backends_stay():
    run_ranks(_mistakes, size=1, backend=None)


def _both(rank):
    for device, plugin in ("cpu", "plug-shm"), ("cuda", "plug-nccl"):
        dist.all_reduce(tensor := torch.ones(1, device=device))
        assert tensor.item() == 2 and plugin_of(None, device) == plugin
    assert (dist.get_backend(), dist.group.WORLD.name()) == ("cpu:gloo,cuda:nccl", "nccl")
    assert plugin_of(dist.new_group(backend="nccl")) == "plug-nccl"
    group = dist.split_group(split_ranks=[[1]])
    if rank == 1:
        dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    dist.barrier()


@needs_stand_in
@pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="a plugin has its group to itself")
@pytest.mark.filterwarnings("ignore:barrier... using the device under current context")
def test_two_plugins_in_one_group():
    run_simulated(_both, backend="cpu:gloo,cuda:nccl", env={"C10DPLUG_REPLACE": "gloo=plug-shm,nccl=plug-nccl"})


def test_the_commands_judge_the_backend_that_is_named():
    output = c10dplug(
        "conform",
        "gloo",
        "--world-size=2",
        "-k",
        "ARG-5[reduce_scatter-float32-band]",
        status=1,
        C10DPLUG_REPLACE="gloo=plug-shm",
    )
    assert "nonconformant" in output
