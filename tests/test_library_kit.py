"""The kit for C libraries against the real libnccl and nccl.h, which need no GPU, and against a small C double."""

import ctypes
import dataclasses
import gc
import re
import shutil
import subprocess
import types
from importlib import metadata

import pytest
import torch
import torch.distributed as dist

from c10dplug import PluginError, ReduceOp, backend_of, register_plugin
from c10dplug.kits import LibraryPlugin
from c10dplug.kits.binding import parameter_types
from c10dplug.loading.plugin import Plugin
from ranks import run_ranks

TABLES = {"device": "cpu", "streams": False, "dtypes": {torch.uint8: 1}, "reduce_ops": {ReduceOp.SUM: 0}}


@pytest.fixture(scope="module")
def nccl():
    wheels = (each for each in metadata.distributions() if each.name.startswith("nvidia-nccl"))
    files = {file.name: file.locate() for wheel in wheels for file in wheel.files}
    if "nccl.h" not in files:
        pytest.skip("this torch comes without NCCL")
    import nccl_library

    header = re.sub(r"/\*.*?\*/|//[^\n]*", "", files["nccl.h"].read_text(), flags=re.DOTALL)
    return dataclasses.replace(nccl_library.plugin, path=files["libnccl.so.2"]), header


def test_tables_match_the_header(nccl):
    plugin, header = nccl
    numbers = {name.lower(): int(value) for name, value in re.findall(r"nccl(\w+)\s*=\s*(\d+)", header)}
    assert plugin.dtypes == {dtype: numbers[str(dtype).removeprefix("torch.")] for dtype in plugin.dtypes}
    assert plugin.reduce_ops == {op: numbers[op.value.removesuffix("uct")] for op in plugin.reduce_ops}
    assert plugin.in_progress == numbers["inprogress"]
    assert re.search(rf"NCCL_UNIQUE_ID_BYTES {plugin.unique_id_bytes}\b", header)


def test_functions_match_the_header(nccl):
    plugin, header = nccl
    binding = plugin._binding

    def kind_in_c(parameter):
        if "*" in parameter or re.search("ncclComm_t|cudaStream_t", parameter):
            return "pointer"
        return "size" if re.search("size_t|nranks", parameter) else "id" if "ncclUniqueId" in parameter else "int"

    kinds = {ctypes.c_size_t: "size", ctypes.c_int: "int", binding.unique_id: "id"}
    for name, ours in parameter_types(binding.unique_id).items():
        declared = re.search(rf"\bnccl{name}\s*\(([^)]*)\)", header)
        assert binding.has(name) == bool(declared)
        assert declared or name in ("Gather", "Scatter", "AllToAllv")  # New in NCCL 2.28, and RCCL's.
        if declared:
            parameters = [each for each in declared[1].split(",") if each.strip() not in ("", "void")]
            assert [kinds.get(each, "pointer") for each in ours] == list(map(kind_in_c, parameters)), name


def test_real_library_answers(nccl):
    binding = nccl[0]._binding
    binding.call("GroupStart")
    binding.call("GroupEnd")
    assert "invalid argument" in binding.explain(4)
    assert {"all_reduce", "split", "abort", "start_coalescing"} <= Plugin("nccl", nccl[0]).variants[0].hooks


DOUBLE = """
#include <stdlib.h>
#include <string.h>
typedef struct { char data[128]; } id;
const char *toyGetErrorString(int status) { return "the toy is broken"; }
int toyGetUniqueId(id *out) { return 0; }
int toyCommInitRank(void **comm, int size, id unique, int rank) { *comm = malloc(1); return 0; }
int toyCommDestroy(void *comm) { free(comm); return 0; }
int toyAllgather(void *in, void *out, size_t n, int type, void *comm, void *stream) { memmove(out, in, n); return 0; }
int toyBroadcast(void *in, void *out, size_t n, int type, int root, void *comm, void *stream) { return 5; }
int toyAllReduce(void *in, void *out, size_t n, int type, int op, void *comm, void *stream) { return op; }
int toyMemAlloc(void **out, size_t n) { *out = malloc(n); return 0; }
int toyMemFree(void *memory) { free(memory); return 0; }
"""


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    path = tmp_path_factory.mktemp("toy") / "libtoy.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", path, "-"], input=DOUBLE, text=True, check=True)
    return str(path)


def _one_rank(rank, path):
    register_plugin("toy", LibraryPlugin(path=path, prefix="toy", spellings={"AllGather": "Allgather"}, **TABLES))
    dist.init_process_group("toy", store=dist.HashStore(), rank=0, world_size=1)
    allocator = backend_of().mem_allocator
    output = allocator.allocate(3, torch.float32)
    dist.all_gather_into_tensor(output, torch.arange(3.0))
    assert (output.tolist(), allocator.owns(output), allocator.live_bytes()) == ([0, 1, 2], True, 12)
    del output
    gc.collect()
    assert allocator.live_bytes() == 0
    with pytest.raises(dist.DistBackendError, match="toyBroadcast failed: the toy is broken; status 5"):
        dist.broadcast(torch.ones(1), 0)


def test_spellings_memory_and_error_strings(toy):
    run_ranks(_one_rank, toy, size=1, backend=None)


def _integer_average(rank, path):
    tables = {"dtypes": {torch.uint8: 1, torch.int64: 8}, "reduce_ops": {ReduceOp.SUM: 0, ReduceOp.AVG: 4}}
    register_plugin(
        "toy", LibraryPlugin(path=path, prefix="toy", spellings={"AllGather": "Allgather"}, **TABLES | tables)
    )
    dist.init_process_group("toy", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(tensor := torch.tensor([6]), dist.ReduceOp.AVG)  # The double fails on any op but SUM.
    assert tensor.item() == 6


def test_the_library_gets_no_integer_average(toy):
    run_ranks(_integer_average, toy, size=1, backend=None)


def test_missing_library_or_symbol_is_a_reason(toy):
    assert "cannot load libabsent.so" in LibraryPlugin(path="libabsent.so", prefix="x", **TABLES).unavailable_reason()
    assert "does not export toyAllGather" in LibraryPlugin(path=toy, prefix="toy", **TABLES).unavailable_reason()
    assert "'absent'" in LibraryPlugin(path=toy, prefix="toy", rank_imports=["absent"], **TABLES).unavailable_reason()
    with pytest.raises(PluginError, match="uses no function Allreduce"):
        LibraryPlugin(path=toy, prefix="toy", without=["Allreduce"], **TABLES)


def test_the_fields_reach_the_description(toy):
    def described(**fields):
        return Plugin("toy", LibraryPlugin(path=toy, prefix="toy", **TABLES | fields)).variants[0].info

    fields = {"rank_imports": ["json"], "max_count": 99, "alignment": 8, "exports": ["call"], "note": "slow"}
    assert {name: getattr(described(**fields), name) for name in fields} == fields
    assert described(streams=True, connects_lazily=True).connects_lazily
    assert described(sharing_variables={"TOY_HOST": "{rank}"}).sharing_variables == {"TOY_HOST": "{rank}"}
    with pytest.raises(PluginError, match="connects_lazily is for a device with streams"):
        described(connects_lazily=True)
    with pytest.raises(PluginError, match="leaves out tag"):
        Plugin("absent", LibraryPlugin(path="libabsent.so", prefix="x", tags=True, **TABLES))
    with pytest.raises(PluginError, match="any_source needs a hook recv of your own"):
        described(any_source=True)


def test_a_module_stands_for_its_plugin(toy):
    module = types.ModuleType("vendor")
    module.LibraryPlugin, module.mine = LibraryPlugin, LibraryPlugin(path=toy, prefix="toy", **TABLES)
    with pytest.raises(PluginError, match="name vendor:mine instead"):
        Plugin("toy", module)
    module.plugin = module.mine
    assert Plugin("toy", module).variants[0].library_version() == "libtoy.so"
