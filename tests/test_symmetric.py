"""Symmetric memory, beyond what the SYMM clauses ask of any backend."""

import contextlib
import ctypes.util
import functools
import gc
import importlib.util
import itertools
import os
import re
import signal
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm

import c10dplug
from c10dplug import BackendInfo, PluginError, UnsupportedError, hookimpl
from c10dplug.bridge.version import HAS_PYTHON_BACKEND, HAS_SYMMETRIC_MEMORY
from c10dplug.liveness import Process, own_place
from c10dplug.loading.checks import check_backend
from c10dplug.symmetric import ordering
from c10dplug_shm import symmetric as shm_hooks
from commands import ROOT
from demo import needs_demo, register_variant, run_on_demo
from ranks import await_post, init_method, post, run_ranks
from recording import eventually

pytestmark = pytest.mark.skipif(not HAS_SYMMETRIC_MEMORY, reason="it needs torch 2.13")
needs_sim = pytest.mark.skipif(not importlib.util.find_spec("c10dplug_sim"), reason="it needs c10dplug-sim")
ops, CPU = torch.ops.symm_mem, torch.device("cpu")
MIB = 1 << 20


def on_shm(function, *args, **options):
    return run_ranks(function, *args, **{"backend": "plug-shm", **options})


def shared(count=8, group=None, **options):
    tensor = symm.empty(count, **options).fill_(dist.get_rank() + 1)
    return tensor, symm.rendezvous(tensor, group or dist.group.WORLD)


def blocks_held(nbytes):
    """Count this process's mappings of that size in /dev/shm, and its descriptors of such files."""
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/" in line]
    spans = [int(stop, 16) - int(start, 16) for start, stop in (line[0].split("-") for line in lines)]
    files = [path.stat().st_size for path in list(Path("/proc/self/fd").iterdir()) if path.exists()]
    return spans.count(nbytes), files.count(nbytes)


# Who serves a device


def _before_any_group(rank):
    before = set(sys.modules)
    tensor = symm.empty(4).fill_(rank + 1)
    assert not [name for name in set(sys.modules) - before if name.startswith("c10dplug_")]
    view, known_to_numpy = tensor[:2], symm.empty(4)
    known_to_numpy.numpy()
    assert symm.is_symm_mem_tensor(tensor) and not symm.is_symm_mem_tensor(torch.ones(1))
    dist.init_process_group("plug-shm", init_method(), world_size=2, rank=rank)
    handle = symm.rendezvous(tensor, dist.group.WORLD)
    assert handle is symm.rendezvous(tensor[1:], dist.group.WORLD.group_name)
    assert ops.one_shot_all_reduce(tensor, "sum", dist.group.WORLD.group_name).tolist() == [3] * 4
    assert [each[0] for each in ops.get_remote_tensors(tensor[2:], dist.group.WORLD.group_name)] == [1, 2]
    assert view.data_ptr() == handle.buffer_ptrs[rank]
    with pytest.raises(RuntimeError, match="Make the group first"):
        symm.rendezvous(known_to_numpy, dist.group.WORLD)
    for backend in "plug-gloo", "gloo":
        with pytest.raises(UnsupportedError, match=r"does not support symmetric memory on cpu.*such as plug-shm"):
            symm.rendezvous(tensor, other := dist.new_group(backend=backend))
        assert not symm.is_symm_mem_enabled_for_group(other.group_name)
    with pytest.raises(RuntimeError, match="SymmetricMemory does not support device type meta"):  # torch's own error.
        symm.empty(4, device="meta")


def test_an_allocation_may_come_before_any_group():
    on_shm(_before_any_group, backend=None)


def _torchs_own_device(rank):
    from c10dplug.bridge import autoload
    from c10dplug.bridge.symmetric import api as symmetric_api

    def stock(*arguments):
        return "torch's"

    kernels = torch._C._dispatch_dump("symm_mem::one_shot_all_reduce")
    symmetric_api.serve(SimpleNamespace(info=SimpleNamespace(device="cuda")))
    assert torch._C._dispatch_dump("symm_mem::one_shot_all_reduce") == kernels
    assert autoload.empty_strided_p2p(stock, (1,), (1,), torch.float32, "cuda:0") == "torch's"
    assert symmetric_api.rendezvous(stock, torch.empty(1, device="meta")) == "torch's"


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="it needs a build of torch with CUDA")
def test_a_device_that_torch_serves_keeps_its_code():
    on_shm(_torchs_own_device, size=1)


class Communicator:
    def __init__(self, context):
        self.gloo = dist.ProcessGroupGloo(context.store, context.rank, context.size, context.timeout)

    @hookimpl
    def all_gather(self, output, input):
        self.gloo._allgather_base(output, input).wait()


class Moody:
    """plug-shm's hooks, with a failure on request."""

    mood = None

    @hookimpl
    def allocate_symmetric(self, nbytes):
        tensor, token = shm_hooks.allocate_symmetric(nbytes)
        return {"no token": tensor, "short": (tensor[:-1], token)}.get(self.mood, (tensor, token))

    @hookimpl
    def map_symmetric(self, token, nbytes):
        if self.mood == "no mapping":
            raise OSError("out of address space")
        return shm_hooks.map_symmetric(token, nbytes)


def info(**fields):
    usual = {"spec_version": 2, "device": "cpu", "communicator": Communicator, "blocking": True}
    return BackendInfo(**{**usual, "symmetric_memory": Moody(), **fields})


class Plugin:
    @hookimpl
    def describe_backend(self):
        return info()


def _second_plugin(rank):
    c10dplug.register_plugin("moody", Plugin())
    early = symm.empty(4).fill_(rank + 1)
    dist.init_process_group("moody", init_method(), world_size=2, rank=rank)
    assert symm.rendezvous(early, dist.group.WORLD).get_buffer(1 - rank, (4,), early.dtype).eq(2 - rank).all()
    for Moody.mood in "no token", "short":
        with pytest.raises(PluginError, match=r"'moody'.*hook allocate_symmetric returned"):
            symm.empty(4)
    Moody.mood = "no mapping" if rank else None
    with pytest.raises((OSError, RuntimeError), match="out of address" if rank else "failed on rank 1: OSError: out"):
        shared()
    Moody.mood = None
    tensor, _ = shared()
    assert ops.two_shot_all_reduce_(tensor, "sum", dist.group.WORLD.group_name).tolist() == [3] * 8

    other = dist.new_group(backend="plug-shm")
    with pytest.raises(RuntimeError, match=r"has the memory of moody\. Name the group"):
        symm.rendezvous(tensor, other)
    named = symm._SymmetricMemory.empty_strided_p2p((4,), (1,), torch.float32, CPU, other.group_name)
    symm._SymmetricMemory.rendezvous(named).barrier()


def test_two_hooks_are_enough_and_their_failures_reach_every_rank():
    on_shm(_second_plugin, backend=None)


class WithSignal(Communicator):
    @hookimpl
    def put_signal(self, word):
        pass


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"symmetric_memory": Moody}, "is a class"),
        ({"symmetric_memory": object()}, "without the hooks allocate_symmetric, map_symmetric"),
        ({"streams": True, "communicator": WithSignal}, "without the hooks abort, wait_signal"),
        ({"communicator": WithSignal}, "would never run"),
    ],
)
def test_a_wrong_claim_is_refused(fields, text):
    with pytest.raises(PluginError, match=text):
        check_backend("plugin", info(**fields))


# Memory


def _freeing(rank):
    tensor, handle = shared(3 * MIB, dtype=torch.uint8)
    theirs = handle.get_buffer(1 - rank, (3 * MIB,), torch.uint8)
    ops.two_shot_all_reduce_(tensor, "sum", dist.group.WORLD.group_name)
    gc.disable()  # References alone have to do it.
    assert blocks_held(3 * MIB) == (2, 1)
    del tensor, handle
    assert blocks_held(3 * MIB) == (1, 0)
    post(f"dropped {rank}")
    await_post(f"dropped {1 - rank}")
    if rank:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError):
        dist.barrier()
    assert theirs.eq(3).all()
    del theirs
    assert blocks_held(3 * MIB) == (0, 0)


def test_memory_goes_with_its_last_tensor_and_a_kill_leaves_no_file():
    before = set(os.listdir("/dev/shm"))
    on_shm(_freeing, exit_codes={1: -signal.SIGKILL})
    assert set(os.listdir("/dev/shm")) <= before


def _workspace(rank):
    group = dist.new_group()
    ops.fused_all_gather_matmul(torch.ones(1024, 512), [torch.ones(512, 1)], 0, group.group_name)
    assert blocks_held(2 * MIB) == (2, 1)
    dist.destroy_process_group(group)
    del group
    eventually(lambda: gc.collect() is not None and blocks_held(2 * MIB) == (0, 0))


def test_the_workspace_goes_with_its_group():
    on_shm(_workspace)


def _old_subgroups(rank):
    dist.init_process_group("plug-shm", init_method(), world_size=1, rank=0, enable_reconfigure=True)
    world, kept = dist.distributed_c10d._world, None
    for life in range(1, 5):
        dist._reconfigure(life, [dist._get_reconfigure_handle()]).wait()
        assert blocks_held(2 * MIB) == (0, 0)
        assert len(world.pg_map) == len(world.pg_names) == len(world.tags_to_pg[""]) == 1 + (life > 1)
        assert len(world.tags_to_pg) <= 3
        name = dist.new_group().group_name
        kept = kept or dist.distributed_c10d._resolve_process_group(name)
        ops.fused_all_gather_matmul(torch.ones(1024, 512), [torch.ones(512, 1)], 0, name)
    dist.destroy_process_group(kept)


@pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="it needs torch 2.14")
def test_a_reconfigure_frees_workspaces_and_the_subgroups_that_the_program_has_dropped():
    on_shm(_old_subgroups, size=1, backend=None)


def _detaching(rank):
    name = dist.group.WORLD.group_name
    for strategy in "file_descriptor", "file_system":
        torch.multiprocessing.set_sharing_strategy(strategy)
        tensor, handle = shared()
        for each in tensor, handle.get_buffer(1 - rank, (8,), torch.float32), handle.get_signal_pad(rank):
            each.share_memory_()
            with pytest.raises(RuntimeError, match="cannot be sent to another process"):
                torch.multiprocessing.reductions.reduce_storage(each.untyped_storage())
            with pytest.raises(RuntimeError, match="not resizable"):
                each.untyped_storage().resize_(0)
        assert ops.one_shot_all_reduce(tensor.fill_(10), "sum", name).tolist() == [20] * 8
    for detach in (
        lambda tensor: tensor.set_(torch.ones(8)),
        lambda tensor: setattr(tensor, "data", torch.ones(8)),
        lambda tensor: tensor.untyped_storage()._swap_data_ptr_(torch.ones(8).untyped_storage()),
    ):
        tensor, handle = shared()
        detach(tensor)
        with pytest.raises(RuntimeError, match=r"has left its symmetric memory|must be allocated with empty"):
            ops.one_shot_all_reduce(tensor, "sum", name)
        with pytest.raises(RuntimeError, match="has left its symmetric memory"):
            handle.barrier()


def test_a_tensor_cannot_leave_its_memory_in_silence():
    on_shm(_detaching)


def _persistent(rank):
    def allocate(count):
        return symm._SymmetricMemory.empty_strided_p2p((count,), (1,), torch.float32, CPU, "0", alloc_id=7)

    tensor = allocate(4)
    address, handle = tensor.data_ptr(), symm._SymmetricMemory.rendezvous(tensor)
    with pytest.raises(RuntimeError, match="still active"):
        allocate(4)
    del tensor
    with pytest.raises(RuntimeError, match="has 16 bytes on cpu, not 20"):
        allocate(5)
    assert (tensor := allocate(4)).data_ptr() == address and symm._SymmetricMemory.rendezvous(tensor) is handle


def test_a_persistent_allocation_comes_back():
    on_shm(_persistent, size=1)


# Operators


def _mistakes(rank):
    (tensor, handle), name, matrix = shared(), dist.group.WORLD.group_name, torch.ones(3, 4)
    for text, call in {
        "only sum": lambda: ops.one_shot_all_reduce(tensor, "max", name),
        "must be contiguous": lambda: ops.two_shot_all_reduce_(tensor[::2], "sum", name),
        "must be allocated with empty": lambda: ops.one_shot_all_reduce(torch.ones(8), "sum", name),
        "cannot be summed": lambda: ops.one_shot_all_reduce(tensor.view(torch.uint32), "sum", name),
        "overlaps the input": lambda: ops.one_shot_all_reduce_out(tensor[:4], "sum", name, tensor[2:6]),
        "like the input": lambda: ops.one_shot_all_reduce_out(tensor, "sum", name, torch.ones(7)),
        "does not fit": lambda: ops.one_shot_all_reduce_copy(tensor, torch.ones(9), "sum", name),
        "with 4 rows": lambda: ops.fused_all_gather_matmul(matrix, [matrix], 0, name),
        "a dimension 2": lambda: ops.fused_all_gather_matmul(matrix, [matrix.T], 2, name),
        "does not divide by 2": lambda: ops.fused_matmul_reduce_scatter(matrix, matrix.T, "sum", 0, name),
        "'sum', or for floats": lambda: ops.fused_matmul_reduce_scatter(matrix.T, matrix, "max", 0, name),
        "is negative": lambda: handle.get_buffer(0, (2,), torch.float32, -1),
        "uint32 tensor": lambda: symm._SymmetricMemory.memset32(tensor, 0, 0),
        "range of uint32": lambda: symm._SymmetricMemory.memset32(handle.get_signal_pad(0), 0, 1 << 32),
        "needs a group": lambda: symm._SymmetricMemory.rendezvous(tensor),
        "cannot have the sizes": lambda: symm._SymmetricMemory.empty_strided_p2p((-1,), (1,), torch.float32, CPU),
        "32 on rank 0, 36 on rank 1": lambda: shared(8 + rank),
    }.items():
        with pytest.raises((RuntimeError, ValueError), match=text):
            call()
    assert ops.one_shot_all_reduce(tensor, "sum", name).tolist() == [3] * 8
    assert ops.one_shot_all_reduce(symm.empty(0), "sum", name).tolist() == []
    with pytest.raises(
        dist.DistBackendError, match=r"rank 0 called one_shot_all_reduce\(8 x float32\); rank 1 .*\(7 x"
    ):
        ops.one_shot_all_reduce(tensor[rank:], "sum", name)


def test_mistakes_are_named_and_only_a_disagreement_fails_the_group():
    on_shm(_mistakes)


def _modes_and_rounding(rank):
    name = dist.group.WORLD.group_name
    with torch.inference_mode():
        ops.fused_matmul_reduce_scatter(torch.ones(3, 2), torch.ones(2, 2), "sum", 0, name)
    weight = torch.ones(2, 2, requires_grad=True)
    assert ops.fused_matmul_reduce_scatter(torch.ones(3, 2), weight, "sum", 0, name).tolist() == [[6, 6]]
    tensor = symm.empty(2, dtype=torch.bfloat16).fill_(1 if rank else 256)  # In bfloat16, 256 + 1 is 256.
    assert ops.one_shot_all_reduce(tensor, "sum", name).tolist() == [258] * 2
    assert ops.two_shot_all_reduce_(tensor, "sum", name).tolist() == [258] * 2
    for dtype in torch.bfloat16, torch.float32:  # In shares.
        parts = [torch.randn(100_001, generator=torch.Generator().manual_seed(seed)).to(dtype) for seed in range(3)]
        tensor = symm.empty(100_001, dtype=dtype).copy_(parts[rank])
        assert torch.equal(ops.two_shot_all_reduce_(tensor, "sum", name), sum(map(torch.Tensor.float, parts)).to(dtype))


def test_operators_work_across_modes_and_round_once():
    on_shm(_modes_and_rounding, size=3)


def _compile_fused(function, *arguments):
    """Return its result, and the code that Inductor generated, without comments."""
    from torch._inductor.utils import run_and_get_code

    torch._inductor.config.cpp.vec_isa_ok = False  # Trying out each instruction set takes half a minute.
    compiled = torch.compile(function, fullgraph=True, options={"_micro_pipeline_tp": True, "compile_threads": 1})
    result, (source,) = run_and_get_code(compiled, *arguments)
    calls = "\n".join(line for line in source.splitlines() if not line.lstrip().startswith("#"))
    assert "symm_mem.fused_all_gather_matmul" in calls and "symm_mem.fused_matmul_reduce_scatter" in calls
    assert "_c10d_functional" not in calls
    return result


def _collectives_and_matmuls(rank):
    functional, name = torch.ops._c10d_functional, dist.group.WORLD.group_name

    def products(shard, weight):  # Nothing here needs a C++ compiler.
        gathered = functional.wait_tensor(functional.all_gather_into_tensor(shard, 2, name)) @ weight
        return gathered, functional.wait_tensor(functional.reduce_scatter_tensor(shard @ weight, "sum", 2, name))

    torch.manual_seed(rank)
    arguments = torch.randn(4, 8), torch.randn(8, 16)
    torch.testing.assert_close(_compile_fused(products, *arguments), products(*arguments))

    def asks(tensor):
        return tensor + dist.is_nccl_available()

    truth = hasattr(torch._C._distributed_c10d, "ProcessGroupNCCL")
    assert asks(torch.zeros(1)) == torch.compile(asks, fullgraph=True, backend="eager")(torch.zeros(1)) == truth


def _sequence_parallel_layer(rank):
    from torch.distributed.tensor import Shard, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.manual_seed(0)
    layer = torch.nn.Sequential(torch.nn.Linear(8, 16, False), torch.nn.ReLU(), torch.nn.Linear(16, 8, False))
    expected = layer(batch := torch.randn(2, 6, 8)).detach()
    plan = {"0": ColwiseParallel(input_layouts=Shard(1)), "2": RowwiseParallel(output_layouts=Shard(1))}
    parallelize_module(layer, init_device_mesh("cpu", (2,)), plan)
    with torch.no_grad():
        result = _compile_fused(layer, batch.chunk(2, 1)[rank].contiguous())
    torch.testing.assert_close(result, expected.chunk(2, 1)[rank])


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")  # Inductor's own imports.
@pytest.mark.parametrize(
    "program", [_collectives_and_matmuls, pytest.param(_sequence_parallel_layer, marks=pytest.mark.slow)]
)
def test_inductor_puts_the_fused_operators_in_the_graph(program, tmp_path):
    on_shm(program, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})


# Waiting


def _peers_abort(rank):
    _tensor, handle = shared()
    dist.barrier()
    if rank:
        await_post("waiting")
        c10dplug.backend_of().abort()
        await_post("raised")  # It must not be its death that ends the wait.
    else:
        with pytest.raises(dist.DistBackendError, match="rank 1 failed first: the group was aborted"):
            post("waiting")
            handle.wait_signal(1)
        post("raised")


def test_a_peers_abort_ends_a_wait():
    on_shm(_peers_abort, timeout=600)


def _interrupted(rank):
    _tensor, handle = shared()
    if rank:
        eventually(lambda: handle.get_signal_pad(1, (1,)).item() == 1)
        os.kill(int(dist.distributed_c10d._get_default_store().get("process")), signal.SIGINT)
        return await_post("refused")
    dist.distributed_c10d._get_default_store().set("process", str(os.getpid()))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        handle.barrier()
    with pytest.raises(dist.DistBackendError, match="raised KeyboardInterrupt"):
        handle.barrier()
    post("refused")


def test_ctrl_c_ends_a_barrier_and_fails_the_group():
    on_shm(_interrupted)


def _paused(rank, backend, device):
    """Rank 1 stands still before each of its signals in turn, until rank 0 has given up and reused its tensor."""
    from c10dplug.symmetric.signalling import HostSignals

    put, matrix = HostSignals.put, torch.ones(2, 2, device=device)
    calls = [
        (1, lambda: handle.barrier()),
        (1, lambda: (handle.put_signal(1 - rank), handle.wait_signal(1 - rank))),
        (2, lambda: ops.one_shot_all_reduce(tensor, "sum", group.group_name)),
        (2, lambda: ops.two_shot_all_reduce_(tensor[:8], "sum", group.group_name)),
        (3, lambda: ops.two_shot_all_reduce_(tensor, "sum", group.group_name)),
        (2, lambda: ops.fused_all_gather_matmul(matrix, [matrix], 0, group.group_name)),
        (2, lambda: ops.fused_matmul_reduce_scatter(matrix, matrix, "sum", 0, group.group_name)),
    ]

    def pausing(*arguments):
        if next(countdown) == 0:
            post(f"paused {key}")
            await_post(f"reused {key}")
        put(*arguments)

    for key, (call, step) in enumerate((call, step) for steps, call in calls for step in range(steps)):
        HostSignals.put, group = put, dist.new_group(backend=backend)
        tensor, handle = shared(100_000, group, device=device)
        call()
        dist.all_reduce(torch.ones(1, device=device))
        if rank:
            HostSignals.put, countdown = pausing, itertools.count(step, -1)
        else:
            (thread := threading.Thread(target=_time_out_when, args=(group, f"paused {key}"))).start()
        with pytest.raises(dist.DistBackendError, match="timed out"):
            call()
        if rank == 0:
            thread.join()
            tensor.fill_(7)
            post(f"reused {key}")
        dist.all_reduce(torch.ones(1, device=device))
        assert rank or tensor.eq(7).all()
        dist.destroy_process_group(group)


def _time_out_when(group, key):
    await_post(key)
    c10dplug.backend_of(group).set_timeout(timedelta(milliseconds=50))


@pytest.mark.parametrize("where", [("plug-shm", "cpu"), pytest.param(("simccl", "sim"), marks=needs_sim)])
def test_a_paused_rank_fails_and_writes_to_no_peer(where):
    run_ranks(_paused, *where, backend=where[0])


def _second_signal(rank):
    _tensor, handle = shared()
    handle.put_signal(0)
    assert handle.get_signal_pad(0, (1,)).item() == 1
    with pytest.raises(dist.DistBackendError, match="waiting for the last signal to be taken by rank 0"):
        handle.put_signal(0, timeout_ms=10)


def test_a_signal_waits_for_the_one_before():
    on_shm(_second_signal, size=1)


def test_only_a_process_that_is_known_to_be_gone_has_died():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        here, elsewhere = Process(own_place(), child.pid), Process("another host", child.pid)
        assert not here.has_died()
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert here.has_died()  # Its parent has yet to notice.
    assert here.has_died() and not elsewhere.has_died()


def _fences(rank):
    seen, real = [], ordering.fence_for("aarch64")
    ordering.fence_for = lambda: lambda: (real(), seen.append(pad[0].item()))
    _tensor, handle = shared()
    pad = handle.get_signal_pad(0)
    handle.put_signal(0)
    handle.wait_signal(0)
    symm._SymmetricMemory.stream_write_value32(pad, 0, 5)
    return seen


@pytest.mark.skipif(not ctypes.util.find_library("atomic"), reason="it needs libatomic")
def test_a_fence_comes_before_a_signal_is_set_and_after_it_is_seen():
    assert on_shm(_fences, size=1) == [[0, 1, 0]]


def _reconfigured(rank):
    store = dist.FileStore(init_method().removeprefix("file://"), -1)
    dist.init_process_group("plug-shm", store=store, rank=rank, world_size=3, enable_reconfigure=True)
    store.set(f"handle/{rank}", dist._get_reconfigure_handle())
    handles, name = [store.get(f"handle/{peer}").decode() for peer in range(3)], dist.group.WORLD.group_name
    dist._reconfigure(1, handles).wait()
    tensor = symm.empty(3 * MIB, dtype=torch.uint8).fill_(rank + 1)
    assert ops.one_shot_all_reduce(tensor, "sum", name)[0] == 6
    store.set(f"reduced/{rank}", "")
    if rank == 0:
        store.wait(["reduced/1", "reduced/2"])
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="rank 0 has died"):
        ops.one_shot_all_reduce(tensor, "sum", name)
    dist._reconfigure(2, handles[1:]).wait()
    assert ops.one_shot_all_reduce(tensor, "sum", name)[0] == 5
    gc.collect()
    assert blocks_held(3 * MIB) == (2, 1)


@pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="it needs torch 2.14")
def test_an_allocation_meets_again_after_a_reconfigure():
    on_shm(_reconfigured, size=3, backend=None, exit_codes={0: -signal.SIGKILL})


# Streams


class DemoBlocks:
    """The C++ device's memory is the host's, so plug-shm's blocks serve it."""

    @hookimpl
    def allocate_symmetric(self, nbytes, device):
        assert device.index == torch.accelerator.current_device_index()
        block, token = shm_hooks.allocate_symmetric(nbytes)
        return self._on(device, block), token

    @hookimpl
    def map_symmetric(self, token, nbytes, device):
        return self._on(device, shm_hooks.map_symmetric(token, nbytes))

    def _on(self, device, block):
        tensor = torch.empty(0, dtype=torch.uint8, device=device)
        storage = torch._C._construct_storage_from_data_pointer(block.data_ptr(), tensor.device, block.nbytes)
        storage.block = block
        return tensor.set_(storage)


def _init_on_streams(rank):
    from torch_demo.controls import launch

    aborted = threading.Event()

    def flip(address, wanted):
        word = ctypes.c_int32.from_address(address)
        while bool(word.value) is not wanted and not aborted.wait(0.001):
            pass
        word.value = not wanted

    hooks = {
        "put_signal": hookimpl(lambda self, word: launch(functools.partial(flip, word.data_ptr(), False))),
        "wait_signal": hookimpl(lambda self, word: launch(functools.partial(flip, word.data_ptr(), True))),
        "abort": hookimpl(lambda self: aborted.set() or self.backend.abort()),
    }
    register_variant("signalling", hooks, symmetric_memory=DemoBlocks())
    torch.accelerator.set_device_index(rank)
    dist.init_process_group("signalling", init_method(), timedelta(seconds=60), 2, rank)


def _on_streams(rank):
    from torch_demo.controls import host_waits

    _init_on_streams(rank)
    (tensor, handle), name = shared(device="demo"), dist.group.WORLD.group_name
    waits = host_waits()
    results = [ops.one_shot_all_reduce(tensor.add_(1), "sum", name) for _ in range(2)]
    assert host_waits() == waits
    assert [result.tolist() for result in results] == [[5] * 8, [7] * 8]

    with (side := torch.Stream()):  # A wait holds up only its own stream.
        handle.wait_signal(1 - rank, channel=1)
    handle.put_signal(1 - rank, channel=1)
    torch.accelerator.current_stream().synchronize()
    side.synchronize()

    post(f"signalled {rank}")
    await_post(f"signalled {1 - rank}")
    with pytest.raises(dist.DistBackendError, match=r"wait_signal.*timed out after 0\.1 s"):
        handle.wait_signal(1 - rank, timeout_ms=100)
        torch.accelerator.current_stream().synchronize()
        handle.barrier()


@needs_demo
def test_with_streams_signals_are_enqueued_and_timed():
    run_on_demo(_on_streams, backend=None, env={"C10DPLUG_HANDLE_FAILURES": "1"})


def _disagrees_on_streams(rank, other):
    _init_on_streams(rank)
    (tensor, _), name = shared(1 << 14, device="demo"), dist.group.WORLD.group_name
    assert ops.one_shot_all_reduce(tensor, "sum", name).cpu().eq(3).all()
    if rank and other == "operator":
        result = ops.two_shot_all_reduce_(tensor, "sum", name)
    else:
        result = ops.one_shot_all_reduce(tensor[rank : rank + 8], "sum", name)
    with contextlib.suppress(RuntimeError):  # The device has stopped.
        print("has read", result[:8].tolist(), flush=True)
    threading.Event().wait(30)


@needs_demo
@pytest.mark.parametrize("other", ["offset", "operator"])
def test_with_streams_ranks_that_disagree_read_no_result(other, capsys):
    run_on_demo(_disagrees_on_streams, other, backend=None, exit_codes={0: 1, 1: 1})
    printed = capsys.readouterr().out
    assert "the ranks disagree: rank 0 called one_shot_all_reduce(" in printed and "has read" not in printed


# The docs


def _examples(rank):
    for page in "reference/symmetric-memory.md", "how-to/elastic.md":
        exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1], {})


def test_the_examples_in_the_docs_run():
    on_shm(_examples)


def test_the_guide_shows_the_hooks_of_simccl():
    section = (ROOT / "docs/how-to/write-hooks.md").read_text().partition("\n## Add symmetric memory")[2]
    shown = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    assert shown in (ROOT / "plugins/privateuse1/src/c10dplug_sim/plugin.py").read_text()


def _modes(rank):
    name = dist.group.WORLD.group_name
    with torch.inference_mode():
        tensor, handle = shared()
    assert ops.two_shot_all_reduce_(tensor, "sum", name).tolist() == [3] * 8
    with torch.autocast("cpu"):
        for dim in 0, 1:
            _, (product,) = ops.fused_all_gather_matmul(torch.ones(2, 2), [torch.ones(2 + 2 * dim, 2)], dim, name)
            assert product.dtype is torch.float32
    handle.memset32(pad := handle.get_signal_pad(rank), 8, 7, 2)
    handle.stream_write_value32(pad, 10, 9)
    assert pad[8:12].tolist() == [7, 7, 9, 0]


def test_operators_ignore_the_callers_modes():
    on_shm(_modes)


def _only_one_outgrows_the_workspace(rank):
    name = dist.group.WORLD.group_name
    ops.fused_all_gather_matmul(torch.ones(2, 2), [torch.eye(2)], 0, name)
    with pytest.raises(RuntimeError, match=r"rank 0 called fused_all_gather_matmul\(4 x.*rank 1 .*\(40004 x"):
        ops.fused_all_gather_matmul(torch.ones(2 + 20_000 * rank, 2), [torch.eye(2)], 0, name)


def test_sizes_that_differ_are_named_also_when_one_needs_more_room():
    on_shm(_only_one_outgrows_the_workspace)


def _two_threads(rank):
    tensor, handle = shared()
    if rank:
        await_post("refused")
        return

    def reduce():
        with pytest.raises(RuntimeError, match="another thread is in an operator"):
            ops.one_shot_all_reduce(tensor, "sum", dist.group.WORLD.group_name)

    (thread := threading.Thread(target=reduce)).start()
    eventually(handle._meeting.turn.locked)
    reduce()
    thread.join()
    post("refused")


def test_two_threads_do_not_mix_their_data():
    on_shm(_two_threads)


def _allocated_while_unconnected(rank):
    dist.init_process_group("plug-shm", init_method(), world_size=1, rank=0, enable_reconfigure=True)
    tensor = symm.empty(4)
    dist._reconfigure(1, [dist._get_reconfigure_handle()]).wait()
    assert symm.rendezvous(tensor, dist.group.WORLD).world_size == 1


@pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="it needs torch 2.14")
def test_an_allocation_may_come_before_the_first_reconfigure():
    on_shm(_allocated_while_unconnected, size=1, backend=None)
