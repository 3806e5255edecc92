"""The patches that both generations of torch need."""

from c10dplug.bridge.patching import (
    ALL,
    CPP,
    FROM_2_14,
    GROUP,
    PYTHON,
    Function,
    GraphMethod,
    Method,
    OperatorCalls,
    Patch,
    Releases,
    TracedFunction,
    names_in,
)

PATCHES = (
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
        GraphMethod("capture_begin"),
        ALL,
        "A capture fails if c10dplug's threads query an event during it, or free a tensor as it begins or ends. "
        "They pause, and so does Python's collector for that moment",
        "common.replacements.capture_begin",
        stays=True,
    ),
    Patch(GraphMethod("capture_end"), ALL, "The same", "common.replacements.capture_end", stays=True),
    Patch(
        GraphMethod("replay"),
        ALL,
        "A graph with a plugin's calls must not run once their group has ended, nor the group close while it runs",
        "common.replacements.replay",
        stays=True,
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
        Releases(first=(2, 15)),
        "torch's recorder would show each blocking call of a plugin as hung",
        "common.flight_recorder.attach",
    ),
    Patch(
        Method("torch.nn.parallel.DistributedDataParallel._register_builtin_comm_hook"),
        ALL,
        "The C++ `FP16_COMPRESS` hook cannot read a future made in Python, so torch's Python hook takes its place",
        "common.ddp.register_builtin_hook",
        needs=("torch.distributed._register_comm_hook",),
    ),
)

NEEDS = (
    *names_in(f"{PYTHON}.Backend", "register_backend", "backend_type_map"),
    *names_in(f"{CPP}._DistributedBackendOptions", "store", "group_rank", "group_size", "group_id", "timeout"),
    *names_in(CPP, "_DistributedBackendOptions.global_ranks_in_group", "_register_work", "OpType"),
    *names_in(
        CPP, "_register_process_group", "_unregister_process_group", "_set_allow_inflight_collective_as_graph_input"
    ),
    *names_in(GROUP, "_device_types", "_get_backend"),
    *names_in("torch._C", "_DisableTorchDispatch", "DisableTorchFunction"),
    *names_in("torch._C", "_len_torch_dispatch_stack", "_len_torch_function_stack", "_current_graph_task_id"),
    *names_in("torch._C._autograd", "_record_function_with_args_enter", "_record_function_with_args_exit"),
    *names_in("torch.autograd", "Variable._execution_engine", "profiler._is_profiler_enabled"),
    "torch.ops._c10d_functional.wait_tensor",
    f"{PYTHON}._get_default_group",
    "torch.distributed._functional_collectives.traceable_collective_remaps",
)
