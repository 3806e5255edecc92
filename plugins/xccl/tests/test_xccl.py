"""The XPU side runs against a double, which shows the wiring only. The CPU side runs on the real oneCCL."""

import sys
from datetime import timedelta
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from c10dplug import GroupContext, backend_of
from c10dplug_xccl import ipex, xpu
from ranks import run_ranks


@pytest.mark.parametrize("has_options", [False, True])
def test_constructor_of_each_release(has_options, monkeypatch):
    native = mock.Mock(spec=["Options"] if has_options else [], Options=SimpleNamespace)
    if not has_options:
        del native.Options
    monkeypatch.setattr(xpu.c10d, "ProcessGroupXCCL", native, raising=False)
    place = {"store": dist.HashStore(), "rank": 1, "size": 2, "global_ranks": (4, 5), "name": "g"}
    xpu.XcclCommunicator(GroupContext(**place, device=torch.device("xpu"), timeout=timedelta(seconds=1)))
    store, rank, size, *options = native.call_args.args
    assert (store, rank, size) == (place["store"], 1, 2)
    assert [(each.group_name, each.global_ranks_in_group) for each in options] == [("g", [4, 5])] * has_options


@pytest.mark.parametrize(("release", "note"), [("1.0.0", "was not built for"), (torch.__version__, "failed to import")])
def test_unusable_ipex_gives_a_note(release, note, monkeypatch, tmp_path):
    (tmp_path / "intel_extension_for_pytorch.py").write_text("raise AttributeError('crash')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ipex.metadata, "version", lambda name: release)
    with pytest.warns(UserWarning, match=note):
        assert not ipex.import_if_usable()
    assert "intel_extension_for_pytorch" not in sys.modules


def _on_oneccl(rank):
    tensor = torch.full((5,), rank + 1.0, dtype=torch.bfloat16)
    dist.all_reduce(tensor, dist.ReduceOp.AVG)
    with open("/proc/self/maps") as maps:
        return tensor.tolist(), "libccl.so.2" in maps.read(), backend_of().get_error().name


@pytest.mark.skipif(not any(metadata.distributions(name="oneccl")), reason="oneCCL is not installed")
def test_cpu_tensors_go_through_oneccl():
    assert run_ranks(_on_oneccl, backend="plug-xccl") == [([1.5] * 5, True, "SUCCESS")] * 2
