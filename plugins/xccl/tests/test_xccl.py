"""The XPU side has only its construction and its claims tested. The CPU side runs on the real oneCCL."""

import ast
import ctypes
import inspect
import sys
from datetime import timedelta
from importlib import metadata
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from c10dplug import GroupContext, ReduceOp, backend_of
from c10dplug.cli.backends import describe
from c10dplug.loading import catalog
from c10dplug.runtime.process.variables import waits_block
from c10dplug_xccl import ipex, xpu
from ranks import run_ranks


class Native(c10d.ProcessGroupGloo):
    """A real ``Backend``. It goes by way of Gloo because the base class has no constructor before torch 2.14."""

    def __init__(self, *arguments):
        super().__init__(dist.HashStore(), 0, 1, timedelta(seconds=60))
        self.arguments = arguments


class Xccl28(Native):
    def __init__(self, store, rank, size):
        super().__init__(store, rank, size)


class Xccl29(Native):
    class Options(c10d.Backend.Options):
        def __init__(self):
            super().__init__("xccl")

    def __init__(self, store, rank, size, options):
        assert isinstance(options, self.Options)
        super().__init__(store, rank, size, options)


class Xccl210(Xccl29):
    """And every later release."""

    class Options(c10d.Backend.Options):
        def __init__(self, is_high_priority_stream=False):
            super().__init__("xccl")
            self.is_high_priority_stream = is_high_priority_stream


@pytest.fixture
def construct(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def construct(native, device="xpu", options=None):
        monkeypatch.setattr(c10d, "ProcessGroupXCCL", native, raising=False)
        place = {"store": dist.HashStore(), "rank": 1, "size": 2, "global_ranks": (4, 5), "name": "g"}
        context = GroupContext(**place, device=torch.device(device), timeout=timedelta(seconds=1), options=options)
        store, rank, size, *options = xpu.XcclCommunicator(context).backend.arguments
        assert (store, rank, size) == (context.store, 1, 2)
        return options

    return construct


def test_the_installed_release_declares_the_signature_that_is_tested():
    stubs = ast.parse(Path(torch.__file__).with_name("_C").joinpath("_distributed_c10d.pyi").read_text())

    def member(node, name):
        return next((each for each in node.body if getattr(each, "name", None) == name), None)

    def declared(node):
        return [each.arg for each in member(node, "__init__").args.args]

    stub = member(stubs, "ProcessGroupXCCL")
    native = {"2.8": Xccl28, "2.9": Xccl29}.get(".".join(torch.__version__.split(".")[:2]), Xccl210)
    assert declared(stub) == list(inspect.signature(native.__init__).parameters)
    if options := member(stub, "Options"):
        assert declared(options) == list(inspect.signature(native.Options.__init__).parameters)
    assert (options is None) == (native.Options is c10d.Backend.Options)


@pytest.mark.parametrize("device", ["xpu", "xpu:1"])
def test_constructor_of_each_release(device, construct):
    assert construct(Xccl28, device) == []
    for native in Xccl29, Xccl210:
        (options,) = construct(native, device)
        assert (options.group_name, options.global_ranks_in_group) == ("g", [4, 5])


def test_options_are_passed_on_or_refused(construct):
    (options,) = construct(Xccl210, options=Xccl210.Options(is_high_priority_stream=True))
    assert options.is_high_priority_stream
    with pytest.raises(TypeError, match="takes no pg_options"):
        construct(Xccl28, options=c10d.Backend.Options("xccl"))
    with pytest.raises(TypeError, match=r"takes Xccl210\.Options as pg_options"):
        construct(Xccl210, options=c10d.Backend.Options("xccl"))


@pytest.mark.parametrize("variable", ["TORCH_XCCL_BLOCKING_WAIT", "XCCL_BLOCKING_WAIT"])
def test_a_blocking_wait_is_the_frameworks_and_not_the_backends(variable, construct, monkeypatch):
    (getenv := ctypes.CDLL(None).getenv).restype, seen = ctypes.c_char_p, []

    class Reading(Xccl210):
        def __init__(self, *arguments):
            seen.append(getenv(b"TORCH_XCCL_BLOCKING_WAIT") or getenv(b"XCCL_BLOCKING_WAIT"))
            super().__init__(*arguments)

    monkeypatch.setenv(variable, "1")
    construct(Reading)
    Reading(None, 0, 1, Reading.Options())  # As a group of stock XCCL.
    assert seen == [b"0", b"1"]
    assert (waits_block("xpu"), waits_block("cuda")) == (True, False)


def test_claims_only_what_xccl_has():
    variant = catalog.load("plug-xccl").variant("xpu")
    assert not variant.hooks & {"abort", "get_error", "split", "mem_allocator", "allocate_tensor"}
    assert variant.info.connects_lazily
    assert not variant.info.interruptible
    assert set(variant.info.reduce_ops) == {ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX}
    names = "uint8 int8 int32 int64 float16 bfloat16 float32 float64"
    assert set(variant.info.dtypes) == {getattr(torch, name) for name in names.split()}
    claims = set(describe("plug-xccl", "xpu")["capabilities"])
    assert claims >= {"streams", "p2p", "coalescing"}
    assert not claims & {"abort", "errors", "tags", "any-source", "concurrent-p2p", "mem-allocator"}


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
