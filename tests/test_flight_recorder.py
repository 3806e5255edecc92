"""The flight recorder's dumps, as torch's own analyser reads them."""

import _thread
import gc
import importlib.util
import json
import os
import pickle
import sys
import threading
import time
import tracemalloc
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from c10dplug import backend_of
from c10dplug.bridge.version import HAS_PYTHON_BACKEND
from commands import run
from ranks import await_post, init_method, post, run_ranks
from recording import eventually

ANALYSER = "torch.distributed.flight_recorder"
needs_analyser = pytest.mark.skipif(not importlib.util.find_spec(ANALYSER), reason="this torch has no torchfrtrace")
pytestmark = pytest.mark.filterwarnings("ignore:.*_coalesced. will be deprecated:FutureWarning")


def variables(folder):
    return {"TORCH_FR_DUMP_TEMP_FILE": str(folder / "trace_")}


def torchfrtrace(folder):
    return run(sys.executable, "-c", f"from {ANALYSER}.fr_trace import main; main()", folder)


def dump_of(rank):
    return Path(f"{os.environ['TORCH_FR_DUMP_TEMP_FILE']}{rank}")


def await_dumps():
    paths = [dump_of(rank) for rank in range(dist.get_world_size())]
    eventually(lambda: all(path.exists() for path in paths))


def every_kind_of_call(rank):
    """On three ranks. The analyser has to find nothing in these."""
    one, many, right, left = torch.ones(2), torch.ones(6), (rank + 1) % 3, (rank - 1) % 3
    blocks, uneven = [torch.ones(2) for _ in range(3)], [torch.ones(size + 1) for size in range(3)]
    pair = dist.new_group([1, 2], group_desc="pair")
    dist.all_reduce(one, async_op=True).wait()
    dist.broadcast(one, 1)
    dist.reduce(one, 2)
    dist.all_gather(blocks, one)
    dist.all_gather(uneven, torch.ones(rank + 1))
    dist.all_gather_into_tensor(many, one)
    dist.reduce_scatter(one, blocks)
    dist.reduce_scatter(torch.ones(rank + 1), uneven)
    dist.reduce_scatter_tensor(one, many)
    dist.all_to_all([torch.ones(rank + 1) for _ in range(3)], uneven)
    dist.all_to_all_single(torch.ones(6), many)
    dist.gather(one, blocks if rank == 1 else None, 1)
    dist.scatter(one, blocks if rank == 0 else None, 0)
    dist.all_reduce_coalesced([one, many])
    if rank:
        dist.all_reduce(one, group=pair)
        dist.send(one, 1, pair) if rank == 2 else dist.recv(one, group=pair)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, one, right), dist.P2POp(dist.irecv, blocks[0], left)]):
        work.wait()
    dist.barrier()


def _one_hangs(rank, call):
    every_kind_of_call(rank)
    if rank != 1 and (call == "all_reduce" or rank == 2):
        backend_of().set_timeout(timedelta(seconds=1))
        with pytest.raises(dist.DistBackendError, match="Timed out waiting 1000ms for recv operation to complete"):
            dist.all_reduce(torch.ones(5)) if call == "all_reduce" else dist.recv(torch.ones(5), 1)
    await_dumps()  # Rank 1 makes no call meanwhile.


@needs_analyser
@pytest.mark.parametrize(("backend", "call"), [("plug-gloo", "all_reduce"), ("plug-shm", "recv")])
def test_torchfrtrace_names_the_rank_that_hangs(backend, call, tmp_path):
    run_ranks(_one_hangs, call, size=3, backend=backend, env=variables(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["trace_0", "trace_1", "trace_2"]
    output = torchfrtrace(tmp_path)
    assert output.count("sequence number") == 1, output
    assert "missing ranks: {1}" in output and f"gloo:{call}" in output and "[[5]]" in output
    assert "_one_hangs" in output  # The stack of the call.


def _pipeline_then_subgroup_hangs(rank):
    pair = dist.new_group([0, 1])
    for _ in range(40):  # The middle rank records more than the others, and every buffer overflows.
        if rank > 0:
            dist.recv(torch.ones(1), rank - 1)
        if rank < 2:
            dist.send(torch.ones(1), rank + 1)
        dist.all_reduce(torch.ones(1))
    if rank == 0:
        backend_of(pair).set_timeout(timedelta(seconds=0.5))
        with pytest.raises(dist.DistBackendError):
            dist.all_reduce(torch.ones(1), group=pair)
        assert dump_of(0).exists()
    await_dumps()


@needs_analyser
def test_torchfrtrace_with_full_buffers_and_a_rank_outside_the_group(tmp_path):
    env = variables(tmp_path) | {"TORCH_FR_BUFFER_SIZE": "50"}
    run_ranks(_pipeline_then_subgroup_hangs, size=3, backend="plug-shm", env=env)
    output = torchfrtrace(tmp_path)
    assert output.count("sequence number") == 1 and "missing ranks: {1}" in output, output


def _slow_hook(rank):
    ended = []
    backend_of().register_abort_hook(1, lambda: ended.append(time.sleep(0.3)))
    threading.Timer(0.05, backend_of().abort).start()
    with pytest.raises(dist.DistBackendError):
        while True:
            dist.barrier()
    assert ended


def test_no_call_raises_before_the_hooks_have_ended():
    run_ranks(_slow_hook, size=1, backend="plug-shm")


def _sizes_differ(rank):
    with pytest.raises(dist.DistBackendError):
        dist.all_reduce(torch.ones(5 if rank == 2 else 4))
    await_dumps()


@needs_analyser
def test_torchfrtrace_names_the_size_that_differs(tmp_path):
    run_ranks(_sizes_differ, size=3, backend="plug-shm", env=variables(tmp_path))
    output = torchfrtrace(tmp_path)
    assert "SIZE_OR_SYNTAX_MISMATCH" in output and "[[4]]" in output and "[[5]]" in output, output


def fail_alone():
    backend_of().set_timeout(timedelta(seconds=0.05))
    with pytest.raises(dist.DistBackendError, match="timed out"):
        dist.irecv(torch.ones(1), 0).wait()


def _fails(rank):
    dist.all_reduce(torch.ones(3))
    path, seen = dump_of(0), []
    group = dist.group.WORLD if hasattr(dist.ProcessGroup, "register_abort_hook") else backend_of()
    group.register_abort_hook(1, lambda: 1 / 0)
    group.register_abort_hook(2, lambda: seen.append(path.exists()))
    group.register_abort_hook(3, lambda: seen.append("unregistered"))
    group.unregister_abort_hook(3)
    fail_alone()
    return seen, [entry["state"] for entry in pickle.loads(path.read_bytes())["entries"]] if path.exists() else None


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, ([True], ["completed", "scheduled"])),
        ({"TORCH_FR_BUFFER_SIZE": "0"}, ([False], None)),
        ({"TORCH_NCCL_DUMP_ON_TIMEOUT": "False"}, ([False], None)),
    ],
)
def test_a_failure_dumps_and_calls_the_hooks(more, expected, tmp_path):
    assert run_ranks(_fails, size=1, env=variables(tmp_path / "new folder") | more) == [expected]


def _abort(rank):
    pair, hooks = dist.new_group([0, 1]), []
    if rank < 2:
        backend_of(pair).register_abort_hook(1, lambda: hooks.append(rank))
        work = dist.irecv(torch.ones(1), 1 - rank, pair)
    dist.barrier()
    if rank == 0:
        backend_of(pair).abort()
    if rank < 2:
        with pytest.raises(dist.DistBackendError, match="aborted"):
            work.wait()
        assert hooks == [rank]
    dist.barrier()
    backend_of().get_error()  # Rank 2 reads the notices too.


@pytest.mark.parametrize("backend", ["plug-gloo", "plug-shm"])
def test_an_abort_calls_the_hooks_and_no_rank_dumps(backend, tmp_path):
    run_ranks(_abort, size=3, backend=backend, env=variables(tmp_path))
    assert not list(tmp_path.iterdir())


def _restart(rank):
    store, path = dist.FileStore(init_method().removeprefix("file://"), -1), dump_of(rank)
    dist.init_process_group("plug-shm", store=store, rank=rank, world_size=2)
    alone = dist.new_group([0], timeout=timedelta(seconds=0.05))
    dist.barrier()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="timed out"):
            dist.irecv(torch.ones(1), 0, alone).wait()
    await_dumps()
    evidence = path.read_bytes()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("plug-shm", store=store, rank=rank, world_size=2)
    backend_of().get_error()
    dist.barrier()
    dist.destroy_process_group()
    return evidence


def test_a_restart_keeps_the_dump(tmp_path):
    dumps = run_ranks(_restart, backend=None, env=variables(tmp_path))
    assert dumps == [(tmp_path / f"trace_{rank}").read_bytes() for rank in range(2)]


def _reconfigure_with_a_receive_standing(rank):
    store = dist.FileStore(init_method().removeprefix("file://"), -1)
    dist.init_process_group("plug-gloo", store=store, rank=rank, world_size=2, enable_reconfigure=True)
    store.set(f"handle/{rank}", dist._get_reconfigure_handle())
    handles = [store.get(f"handle/{peer}").decode() for peer in range(2)]
    dist._reconfigure(1, handles).wait()
    dist.barrier()
    if rank == 1:  # Rank 0 is idle, and closes its connections in good order.
        with pytest.raises(dist.DistBackendError, match="closed for reconfigure 2"):
            dist.recv(torch.ones(1), 0)
    dist._reconfigure(2, handles).wait()


@pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="it needs torch 2.14")
def test_a_reconfigure_dumps_on_no_rank(tmp_path):
    run_ranks(_reconfigure_with_a_receive_standing, backend=None, env=variables(tmp_path))
    assert not list(tmp_path.iterdir())


def _long_lists(rank):
    even, uneven = [torch.ones(2) for _ in range(300)], [torch.ones(1 + index % 2) for index in range(300)]

    def run_and_measure(times):
        for tensors in [even, uneven] * times:
            dist.all_reduce_coalesced(tensors)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    before = run_and_measure(1)
    assert run_and_measure(10) - before < 20 * 4096
    sizes = [entry["input_sizes"] for entry in pickle.loads(c10d._dump_fr_trace())["entries"][-2:]]
    assert sizes == [[[600]], [[1], [2], [1], [2], [1], [2], [1], [440]]]


def test_an_entry_is_small_however_long_the_list():
    run_ranks(_long_lists, size=1, backend="plug-shm")


def _stuck_hook(rank):
    backend_of().register_abort_hook(1, (released := threading.Event()).wait)
    fail_alone()
    released.set()


def test_neither_a_stuck_hook_nor_a_bad_path_keeps_a_group_from_failing():
    run_ranks(_stuck_hook, size=1, env={"TORCH_FR_DUMP_TEMP_FILE": "/dev/null/trace_"})


def _dump_while_collecting(rank):
    def start_a_thread(phase, info):  # Like a finaliser, or any other thread that a finaliser lets run.
        if phase == "start":
            _thread.start_new_thread(int, ())

    work, released = dist.irecv(torch.ones(1), 0), threading.Event()
    for _ in range(20):
        threading.Thread(target=released.wait).start()
    gc.callbacks.append(start_a_thread)
    gc.set_threshold(10, 10**6)
    (entry,) = pickle.loads(c10d._dump_fr_trace())["entries"]
    gc.callbacks.remove(start_a_thread)
    released.set()
    dist.isend(torch.ones(1), 0).wait()
    work.wait()
    assert gc.isenabled() and entry["frames"][0]["name"] == "_dump_while_collecting"
    gc.disable()
    c10d._dump_fr_trace()
    assert not gc.isenabled()


def test_a_garbage_collection_during_a_dump_does_not_freeze_the_process():
    run_ranks(_dump_while_collecting, size=1, backend="plug-shm")


def _in_torchs_dump(rank):
    stock = dist.new_group(backend="gloo")
    for size in range(1, 6):
        dist.all_reduce(torch.ones(size << 16))
    dist.broadcast(torch.ones(7), 0, stock)
    if rank == 1:
        await_post("looked")
    work = dist.all_reduce(torch.ones(6), async_op=True)
    time.sleep(0.1)
    dumps = pickle.loads(c10d._dump_fr_trace()), json.loads(c10d._dump_fr_trace_json())
    active = pickle.loads(c10d._dump_fr_trace(onlyActive=True))["entries"]
    post("looked")
    work.wait()
    for dump in dumps:
        ours = [entry["input_sizes"] for entry in dump["entries"] if entry["process_group"][0] == "0"]
        assert ours == [[[4 << 16]], [[5 << 16]], [[6]]]
        assert {entry["process_group"][0] for entry in dump["entries"]} == {"0", stock.group_name}
        assert dump["pg_config"]["0"] == {"name": "0", "desc": "default_pg", "ranks": "[0, 1]"}
    assert rank == 1 or [entry["state"] for entry in active if entry.get("backend")] == ["scheduled"]


def test_torchs_own_dump_has_the_latest_entries_beside_stock_ones():
    run_ranks(_in_torchs_dump, env={"TORCH_FR_BUFFER_SIZE": "3"})


def _bad_variable(rank, name):
    with pytest.raises(ValueError, match=f"{name} must be .* not 'many'"):
        dist.init_process_group("plug-shm", init_method(), world_size=1, rank=0)


@pytest.mark.parametrize("name", ["TORCH_FR_BUFFER_SIZE", "TORCH_FR_DUMP_ON_TIMEOUT"])
def test_bad_variable_is_named(name):
    run_ranks(_bad_variable, name, size=1, backend=None, env={name: "many"})
