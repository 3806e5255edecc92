"""Every patch of torch. Each leaves the groups of other backends to the stock code.

After a change to the table, run ``python docs/make_patches.py``. Every `import torch` imports this module, so it holds
only names.
"""

from __future__ import annotations

import contextlib
import threading

from c10dplug.bridge import probing
from c10dplug.bridge.patching import (
    ALL,
    CompilersFunction,
    Function,
    GroupKernels,
    GroupMethod,
    Method,
    NewKernels,
    OperatorCalls,
    Patch,
    Releases,
    StaticMethod,
    TracedFunction,
    When,
)

PYTHON = "torch.distributed.distributed_c10d"
CPP = "torch._C._distributed_c10d"
GROUP = f"{CPP}.ProcessGroup"
DDP = "torch.nn.parallel.DistributedDataParallel"
SYMMETRIC = f"{CPP}._SymmetricMemory"
GROUP_HELPER = f"{PYTHON}._new_process_group_helper"

TO_2_13 = Releases(last=(2, 13))
FROM_2_13 = Releases(first=(2, 13))
FROM_2_14 = Releases(first=(2, 14))
ONLY_2_14_AND_2_15 = Releases((2, 14), (2, 15))

RETURN_A_WORK = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "scatter"),
    *("gather", "gather_single", "gather_into_tensor"),
    *("allgather", "all_gather_single", "_allgather_base"),
    *("allgather_coalesced", "all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
    *("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"),
    *("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
    *("alltoall", "all_to_all_single", "alltoall_base"),
    *("send", "recv", "recv_anysource", "_end_coalescing"),
)

# The methods of a group, by the operators of `c10d` that call them.
OPERATORS = {
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "allgather_": "allgather",
    "_allgather_base_": "all_gather_single",
    "allgather_coalesced_": "allgather_coalesced",
    "allgather_into_tensor_coalesced_": "all_gather_single_coalesced",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_single_coalesced",
    "alltoall_": "alltoall",
    "alltoall_base_": "all_to_all_single",
    "gather_": "gather",
    "scatter_": "scatter",
    "barrier": "barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv_anysource",
}


def _in(owner: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{owner}.{name}" for name in names)


# Rows are applied in order, so of two with one target the later wraps the earlier.
PATCHES: tuple[Patch, ...] = (
    Patch(
        Function(GROUP_HELPER),
        ALL,
        "Registers a plugin at the moment it is named. Up to 2.13, registering earlier would change later "
        '`"cpu:gloo"` groups',
        "autoload.create_group",
        needs=(
            *_in(f"{PYTHON}.Backend", "backend_list", "default_device_backend_map"),
            "torch.accelerator.current_accelerator",
        ),
        when=When.IMPORT,
    ),
    Patch(
        Function("torch.distributed.init_process_group"),
        ALL,
        "Says why a plugin cannot run, where torch would call its name unknown",
        "autoload.refuse_default_group",
        when=When.INSTEAD,
    ),
    Patch(
        Function("torch.distributed.new_group"),
        ALL,
        "Says why a plugin cannot run, where torch would call its name unknown",
        "autoload.refuse_new_group",
        when=When.INSTEAD,
    ),
    Patch(
        TracedFunction(f"{PYTHON}._coalescing_manager"),
        ALL,
        "torch leaves a batch open when its block raises, and captures the calls of other threads while it is open",
        "common.coalescing.coalescing_manager",
        needs=(f"{PYTHON}._world._pg_coalesce_state",),
    ),
    Patch(
        TracedFunction(f"{PYTHON}.batch_isend_irecv"),
        ALL,
        "Up to 2.13 it coalesces only for groups of the exact type `ProcessGroup`. Later a signal's handler could "
        "interrupt it with the batch open",
        "common.coalescing.batch_isend_irecv",
        needs=(f"{PYTHON}._check_p2p_op_list",),
    ),
    Patch(
        Function(f"{PYTHON}.destroy_process_group"),
        ALL,
        "A failure that no call has raised is raised after torch has forgotten the groups, so that it can start anew",
        "common.replacements.destroy_process_group",
        needs=(f"{PYTHON}._world.pg_names",),
    ),
    Patch(
        Function(f"{PYTHON}._abort_process_group"),
        ALL,
        "It forgets groups without shutting them down, which would keep these patches in place",
        "common.replacements.abort_process_group",
    ),
    Patch(
        Function(f"{PYTHON}._get_split_source"),
        Releases(last=(2, 15)),
        "Under a bound default group, `new_group` splits that group's communicator whatever the new one's backend. "
        "That fails or hangs if only one of the two is a plugin",
        "common.replacements.split_source",
    ),
    Patch(
        Function(f"{PYTHON}.shrink_group"),
        Releases((2, 11), (2, 13)),
        "Says which release a plugin's group needs for it",
        "elastic.shrinking.shrink_group",
    ),
    Patch(
        Function(f"{PYTHON}.shrink_group"),
        FROM_2_14,
        "It files the new group as Gloo's and under the CPU, lists its members wrongly, and lets the parent wait for "
        "the dead",
        "elastic.shrinking.shrink_group",
        needs=(
            *_in(PYTHON, "_validate_shrink_inputs", "_prepare_shrink_target_group", "_abort_process_group"),
            *_in(PYTHON, "_validate_and_process_excluded_ranks", "_update_default_pg", "_register_pg_in_world"),
        ),
    ),
    Patch(
        Method("torch._C.Future.wait"),
        ALL,
        "A plugin's futures complete in order, so a callback that waits for a later one has to let it pass. Only waits "
        "inside such callbacks change",
        "common.replacements.wait_for_future",
    ),
    Patch(
        OperatorCalls("_c10d_functional.wait_tensor"),
        ALL,
        "A work leaves torch's registry only with all others of its storage, which are then put back. A call on "
        "another thread in between would wait for nothing",
        "common.registry.wait_tensor",
        needs=("torch._C._has_storage",),
    ),
    Patch(
        OperatorCalls("_c10d_functional.wait_tensors", optional=ALL),
        FROM_2_14,
        "The same. Early releases lack the operator",
        "common.registry.wait_tensor",
    ),
    Patch(
        Function("torch._C._autograd._disable_profiler"),
        ALL,
        "Ends the events of a plugin's pending operations first, which would otherwise end in freed memory",
        "common.profiler.stop",
    ),
    Patch(
        Function(f"{CPP}._dump_fr_trace"),
        ALL,
        "Adds the plugins' entries, since Python cannot write to torch's flight recorder",
        "common.flight_recorder.dump",
        stays=True,
    ),
    Patch(Function(f"{CPP}._dump_fr_trace_json"), ALL, "The same", "common.flight_recorder.dump_json", stays=True),
    Patch(
        Function(f"{PYTHON}._maybe_attach_flight_recorder"),
        Releases(first=(2, 16)),
        "torch's recorder would show each blocking call of a plugin as hung",
        "common.flight_recorder.attach",
    ),
    Patch(
        Method(f"{DDP}._register_builtin_comm_hook"),
        ALL,
        "The C++ `FP16_COMPRESS` hook cannot read a future made in Python, so torch's Python hook takes its place",
        "common.ddp.register_builtin_hook",
        needs=("torch.distributed._register_comm_hook",),
    ),
    Patch(
        Method(f"{DDP}._get_ddp_logging_data"),
        FROM_2_14,
        "It calls every third-party backend `custom`",
        "common.ddp.logging_data",
    ),
    Patch(
        GroupMethod(*_in(GROUP, "name", "_get_backend_name")),
        FROM_2_14,
        "They say `custom` where the program expects the backend that it named",
        "substitution.group_name",
        when=When.FIRST_REPLACEMENT,
    ),
    Patch(
        OperatorCalls(*_in("c10d", *OPERATORS), label="The operators of `c10d`, where Python calls them"),
        TO_2_13,
        "Their kernels need a C++ backend. With this, `make_fx`, `CommDebugMode` and other modes see a plugin's "
        "collectives, and a traced graph can run them",
        "torch213.dispatch.to_our_group",
    ),
    Patch(
        TracedFunction(f"{PYTHON}.monitored_barrier"),
        TO_2_13,
        "It accepts only Gloo",
        "common.replacements.monitored_barrier",
    ),
    Patch(
        TracedFunction(f"{PYTHON}._set_pg_timeout"),
        TO_2_13,
        "It accepts only torch's own backends",
        "common.replacements.set_pg_timeout",
    ),
    Patch(
        OperatorCalls("_c10d_functional.all_gather_into_tensor_out"),
        TO_2_13,
        "C++ cannot bring it to a Python group. Inductor emits it",
        "torch213.functional.all_gather_out",
        needs=(f"{CPP}._resolve_process_group",),
    ),
    Patch(
        OperatorCalls("_c10d_functional.batch_p2p_ops", optional=Releases(last=(2, 12))),
        TO_2_13,
        "C++ cannot bring it to a Python group. Early releases lack the operator",
        "torch213.functional.batch_p2p",
        needs=(f"{CPP}._resolve_process_group",),
    ),
    Patch(
        Function("torch.distributed._symmetric_memory.rendezvous"),
        Releases((2, 11), (2, 13)),
        "It takes the store from C++, where a Python group has none. Not run on a GPU",
        "torch213.symmetric_memory.rendezvous",
        needs=_in(CPP, "_resolve_process_group", "_register_process_group"),
        devices=("cuda", "xpu"),
    ),
    Patch(
        GroupMethod(*_in(GROUP, "_register_on_completion_hook", "_has_hooks")),
        FROM_2_14,
        "They do not reach a Python backend",
        "common.replacements.ask_our_backend",
    ),
    Patch(
        GroupKernels("Conjugate", "Negative"),
        FROM_2_14,
        "The dispatcher gives the backend a copy of such a view, and drops the result",
        "torch214.lazy_views.pass_through",
        needs=(f"{GROUP}.unbox",),
    ),
    Patch(
        GroupMethod(*_in(GROUP, "gather_single", "gather_into_tensor")),
        ONLY_2_14_AND_2_15,
        "They do not reach a Python backend",
        "common.replacements.gather_single",
        needs=("torch.distributed._functional_collectives.AsyncCollectiveTensor.trigger_wait",),
    ),
    Patch(
        GroupMethod(*_in(GROUP, *RETURN_A_WORK), label="The methods of `ProcessGroup` that return a work"),
        ONLY_2_14_AND_2_15,
        "The C++ wrapper around a Python work never reports completion, loses the source rank and stays in the "
        "registry. The caller gets the work itself",
        "torch214.holders.unwrap",
    ),
    Patch(
        GroupMethod(f"{GROUP}.barrier"),
        ONLY_2_14_AND_2_15,
        "The same wrapper, which torch here registers under a tensor that nobody can reach",
        "torch214.holders.unwrap_barrier",
    ),
    Patch(
        GroupMethod(f"{GROUP}._add_ephemeral_timeout"),
        ONLY_2_14_AND_2_15,
        "It does not reach a Python backend",
        "common.replacements.add_ephemeral_timeout",
    ),
    Patch(
        GroupMethod(f"{GROUP}.split_group"),
        FROM_2_14,
        "The subgroup needs these methods too. Up to 2.15 it fails for a rank that joins no subgroup",
        "common.replacements.split_group",
    ),
    Patch(
        TracedFunction(f"{PYTHON}.get_global_rank"),
        ALL,
        "`recv` and `P2POp` call it, and a group of `create_group` is not in its table",
        "standalone.get_global_rank",
        when=When.FIRST_STANDALONE,
    ),
    Patch(
        TracedFunction(f"{PYTHON}.get_backend"),
        ALL,
        "The same, for `monitored_barrier` and the object collectives",
        "standalone.get_backend",
        when=When.FIRST_STANDALONE,
    ),
    Patch(
        Function("torch.distributed.c10d_logger._get_msg_dict"),
        ALL,
        "It looks such a group up to log an error, and so raises another in its place",
        "standalone.describe_call",
        when=When.FIRST_STANDALONE,
    ),
    Patch(
        Function(f"{PYTHON}._unregister_all_process_groups"),
        ALL,
        "The end of the default group would take the names of those groups too, which functional collectives need",
        "standalone.unregister_all",
        when=When.FIRST_STANDALONE,
    ),
    Patch(
        StaticMethod(f"{SYMMETRIC}.empty_strided_p2p"),
        FROM_2_13,
        "Python cannot register an allocator, and an allocation may come before any group. A device for which torch "
        "has one keeps it",
        "autoload.empty_strided_p2p",
        needs=(f"{SYMMETRIC}.get_backend",),
        when=When.IMPORT_IF_ABLE,
    ),
    Patch(
        StaticMethod(f"{SYMMETRIC}.rendezvous"),
        FROM_2_13,
        "The same",
        "symmetric.api.rendezvous",
        needs=(f"{SYMMETRIC}.signal_pad_size", *_in("torch._C", "_has_storage", "_storage_Use_Count")),
        when=When.FIRST_SYMMETRIC,
    ),
    Patch(
        StaticMethod(f"{SYMMETRIC}.is_symm_mem_tensor"),
        FROM_2_13,
        "The same",
        "symmetric.api.is_symm_mem_tensor",
        when=When.FIRST_SYMMETRIC,
    ),
    Patch(
        Function("torch.distributed._symmetric_memory.is_symm_mem_enabled_for_group"),
        FROM_2_13,
        "Inductor silently fuses nothing unless it says yes",
        "symmetric.api.is_enabled_for_group",
        when=When.FIRST_SYMMETRIC,
    ),
    Patch(
        CompilersFunction(f"{PYTHON}.is_nccl_available"),
        FROM_2_13,
        "The same. Only that pass of Inductor's gets another answer, and then still asks of each group",
        "symmetric.api.is_nccl_available",
        when=When.FIRST_SYMMETRIC_WITHOUT_NCCL,
    ),
    Patch(
        NewKernels(
            "symm_mem",
            *("one_shot_all_reduce", "one_shot_all_reduce_out", "two_shot_all_reduce_", "two_shot_all_reduce_out"),
            *("one_shot_all_reduce_copy", "one_shot_all_reduce_copy_out", "memset32_", "stream_write_value32_"),
            *("fused_all_gather_matmul", "fused_matmul_reduce_scatter", "get_remote_tensors"),
            label="Kernels of [`symm_mem` operators](symmetric-memory.md#what-there-is)",
        ),
        FROM_2_13,
        "torch has them only for its own accelerators",
        "symmetric.kernels.run",
        needs=_in("torch._C", "_dispatch_key_for_device", "_AutoDispatchBelowADInplaceOrView", "_DisableAutocast"),
        when=When.FIRST_SYMMETRIC,
    ),
)

# What the rest of the bridge reads only once a group is made or used. What it reads on import shows by itself.
_BRIDGE_NEEDS = (
    (ALL, _in(f"{PYTHON}.Backend", "register_backend", "backend_type_map")),
    (ALL, _in(f"{CPP}._DistributedBackendOptions", "store", "group_rank", "group_size", "group_id", "timeout")),
    (ALL, _in(CPP, "_DistributedBackendOptions.global_ranks_in_group", "_register_work", "OpType")),
    (ALL, _in(GROUP, "_device_types", "_get_backend")),
    (ALL, _in("torch._C", "_DisableTorchDispatch", "DisableTorchFunction")),
    (ALL, _in("torch._C", "_len_torch_dispatch_stack", "_len_torch_function_stack", "_current_graph_task_id")),
    (ALL, _in("torch.autograd", "Variable._execution_engine", "profiler._is_profiler_enabled")),
    (ALL, ("torch.ops._c10d_functional.wait_tensor", f"{PYTHON}._get_default_group")),
    (ALL, ("torch.distributed._functional_collectives.traceable_collective_remaps",)),
    (TO_2_13, _in("torch._C", "_get_dispatch_mode", "_TorchDispatchModeKey.FAKE")),
    (TO_2_13, (f"{PYTHON}.Backend._plugins",)),
    (TO_2_13, ("torch.distributed._functional_collectives.AsyncCollectiveTensor.trigger_wait",)),
    (ALL, _in("torch._C._autograd", "_record_function_with_args_enter", "_record_function_with_args_exit")),
    (ALL, _in(CPP, "_set_allow_inflight_collective_as_graph_input")),
    (TO_2_13, _in(CPP, "ProcessGroup.unbox", "Work.boxed")),
    (FROM_2_14, _in(CPP, "Backend.Options._timeout")),
    (FROM_2_14, _in(PYTHON, "SHRINK_ABORT", "_world.pg_group_ranks")),
    (ALL, _in(CPP, "_register_process_group", "_unregister_process_group")),
)

lock = threading.RLock()
_applied: dict[tuple[Patch, str], contextlib.ExitStack] = {}  # With what takes each out again.
_checked: set[tuple[When, str]] = set()


def due(when: When, device_type: str = "") -> list[Patch]:
    """Return the rows for this release and moment. With no device type, those that every plugin needs."""
    # A row for all releases does not ask for the version, so that it applies if that cannot be read.
    rows = (row for row in PATCHES if row.when is when and (not row.devices or device_type in row.devices))
    return [row for row in rows if row.releases is ALL or probing.release() in row.releases]


def needed_by_the_bridge() -> list[str]:
    return [path for releases, paths in _BRIDGE_NEEDS if probing.release() in releases for path in paths]


def check(when: When, device_type: str = "") -> None:
    """Raise Mismatch with every name that torch lacks."""
    if (when, device_type) in _checked:
        return
    missing = [path for row in due(when, device_type) for path in row.missing()]
    if when is When.FIRST_GROUP:
        missing += probing.missing(needed_by_the_bridge())
    if missing:
        raise probing.Mismatch(f"lacks {', '.join(dict.fromkeys(missing))}")
    _checked.add((when, device_type))


def apply(when: When, device_type: str = "") -> None:
    """Apply the rows that are due and not applied yet: all of them or, if this raises, none."""
    check(when, device_type)
    with lock, contextlib.ExitStack() as on_failure:
        keys = ((row, device_type if row.target.per_device else "") for row in due(when, device_type))
        replacements = {key: key[0].load() for key in keys if key not in _applied}
        undos = {key: on_failure.enter_context(contextlib.ExitStack()) for key in replacements}
        for key, replacement in replacements.items():
            key[0].target.replace(replacement, device_type, undos[key])
        _applied.update((key, each.pop_all()) for key, each in undos.items())


def undo(when: When) -> None:
    """Give torch back what the rows of this moment have replaced."""
    with lock:
        for key in reversed(list(_applied)):
            if key[0].when is when and not key[0].stays:
                _applied.pop(key).close()
