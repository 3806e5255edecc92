"""Every private torch call that the suite makes, so that a new torch release is met in one place."""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d
from torch.distributed import _functional_collectives, distributed_c10d
from torch.multiprocessing.reductions import StorageWeakRef

#: The operators behind ``torch.distributed._functional_collectives``, and the ones that Inductor emits.
functional: Any = torch.ops._c10d_functional
#: Their Python wrappers, which return tensors that wait when they are first used.
wrappers: Any = _functional_collectives

#: Whether ``new_group`` can number its ranks in another order than the world's.
CAN_REORDER_RANKS = "sort_ranks" in inspect.signature(dist.new_group).parameters
SPLITS_KEEP_ORDER = "order of ranks within each split is preserved" in (dist.split_group.__doc__ or "")

_c10d: Any = _distributed_c10d
Backend: Any = _c10d.Backend
_NEW_NAMES = {
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}
#: The methods of ``Backend`` that have a new name in this release.
RENAMED_METHODS = {old: new for old, new in _NEW_NAMES.items() if hasattr(Backend, new)}


def wait_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return functional.wait_tensor(tensor)


def registry_size() -> int:
    """How many works the calling thread's registry holds."""
    return _c10d._get_work_registry_size()


def in_flight_context() -> AbstractContextManager[None]:
    """Inside it, eager collectives register their works so that ``wait_tensor`` finds them."""
    return wrappers.allow_inflight_collective_as_graph_input_ctx()


def coalescing_manager(
    group: dist.ProcessGroup, device: torch.device | None, async_ops: bool
) -> AbstractContextManager[Any]:
    return distributed_c10d._coalescing_manager(group, device, async_ops)


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    return group._get_backend(device)


def group_over(group_class: Any, backend: Any) -> Any:
    """A group of one rank for CPU tensors, which torch.distributed knows nothing of."""
    group, kind = group_class(0, 1), dist.ProcessGroup.BackendType.CUSTOM
    group._register_backend(torch.device("cpu"), kind, backend)
    group._set_default_backend(kind)
    return group


def fake_backend() -> Any:
    """A C++ backend of one rank, with no threads."""
    return getattr(_c10d.FakeProcessGroup, "_create_internal", _c10d.FakeProcessGroup)(0, 1)


def finished_work(value: object) -> Any:
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(value)
    return _c10d._create_work_from_future(future)


def abort_process_group() -> None:
    distributed_c10d._abort_process_group()


def source_rank(work: Any) -> int:
    return work._source_rank()


def premul_sum(factor: float | torch.Tensor) -> Any:
    return _c10d._make_nccl_premul_sum(factor)


def register_completion_hook(group: Any, hook: Any) -> None:
    group._register_on_completion_hook(hook)


def enable_timing(group: Any) -> None:
    """NCCL wants it before a completion hook."""
    group._enable_collectives_timing()


def wait_for_pending_works(group: Any) -> None:
    group._wait_for_pending_works()


def negative_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def watch_storage(tensor: torch.Tensor) -> StorageWeakRef:
    """Its ``expired()`` says whether the memory was freed, whichever tensors or native code held it."""
    return StorageWeakRef(tensor.untyped_storage())


@contextlib.contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """It fills new memory with NaN, too. The public switch would import Inductor."""
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def fake_tensor_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode()


@contextlib.contextmanager
def listing_operators() -> Iterator[list[str]]:
    """A dispatch mode, which notes the name of each operator that it sees."""
    from torch.utils._python_dispatch import TorchDispatchMode

    names: list[str] = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            names.append(operator.name())
            return operator(*args, **kwargs or {})

    with Listing():
        yield names


def flight_recorder_entries(backend: str, group_name: str) -> list[dict[str, Any]]:
    """torch has one recorder for NCCL, one for XCCL and one for the rest, or from 2.16 one for each backend."""
    dumps = [getattr(_c10d, f"_dump_{kind}_trace_json", lambda: "{}")() for kind in ("fr", "nccl", "xccl")]
    with contextlib.suppress(TypeError):
        dumps.append(_c10d._dump_fr_trace_json(backend=backend.rpartition(":")[2]))
    for dump in dumps:
        if found := [each for each in json.loads(dump).get("entries", ()) if each["process_group"][0] == group_name]:
            return found
    return []


def local_tensor_module() -> Any:
    import importlib

    return importlib.import_module("torch.distributed._local_tensor")


def inductor_supports(device: torch.device) -> bool:
    from torch._inductor.codegen.common import get_scheduling_for_device, init_backend_registration

    # Trying out each vector instruction set costs a cold run half a minute, and has no bearing on communication.
    torch._inductor.config.cpp.vec_isa_ok = False
    init_backend_registration()
    return get_scheduling_for_device(device.type) is not None


def run_and_get_code(function: Any, *arguments: Any) -> tuple[Any, list[str]]:
    """Call a compiled function, and also return the source that Inductor generated for it."""
    from torch._inductor.utils import run_and_get_code

    return run_and_get_code(function, *arguments)


def split_below(parent: Any, members: list[int]) -> Any:
    """What ``dist.split_group`` does once it has checked for an accelerator."""
    return parent.split_group(members, group_name="split " + "_".join(map(str, members)))


def listed_split(members: list[int]) -> Any:
    """A split of the world with this rank in it, entered in torch's tables as ``dist.split_group`` would."""
    world, tables = dist.group.WORLD, distributed_c10d._world
    group = split_below(world, members)
    tables.pg_map[group], tables.pg_names[group] = tables.pg_map[world], group.group_name
    tables.pg_backend_config[group] = tables.pg_backend_config[world]
    tables.pg_group_ranks[group] = {member: index for index, member in enumerate(members)}
    _c10d._register_process_group(group.group_name, group)
    return group


def group_from_store(
    backend: str, name: str, store: dist.Store, rank: int, size: int, timeout: timedelta, options: object
) -> Any:
    """A group apart from the default one, made as inference servers make theirs."""
    prefixed = dist.PrefixStore(name, store)
    create = distributed_c10d._new_process_group_helper
    group, _ = create(size, rank, [], dist.Backend(backend), prefixed, name, options, timeout)
    distributed_c10d._world.pg_group_ranks[group] = {member: member for member in range(size)}
    return group


def set_timeout(group: dist.ProcessGroup, device: torch.device, seconds: float) -> None:
    backend = backend_of(group, device)
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timedelta(seconds=seconds))


def error_state(group: dist.ProcessGroup, device: torch.device) -> str:
    """SUCCESS, TIMEOUT, COMM_ERROR or REMOTE_ERROR."""
    return backend_of(group, device).get_error().name


def work_result(work: Any) -> str:
    """SUCCESS, TIMEOUT or COMM_ERROR. It blocks until the work has ended."""
    return _c10d.WorkResult(work.get_future_result().wait()).name


def barrier_on(group: Any, device: torch.device) -> None:
    options = _c10d.BarrierOptions()
    options.device, options.asyncOp = device, True
    group.barrier(options).wait()


def operations_served(backend: Any) -> int:
    return backend._get_sequence_number_for_group()


def devices_with_context(device: torch.device) -> set[int]:
    """Those of its type on which this process has a context. Empty if torch cannot tell."""
    has_context = getattr(torch._C, f"_{device.type}_hasPrimaryContext", lambda index: False)
    return set(filter(has_context, range(torch.accelerator.device_count())))
