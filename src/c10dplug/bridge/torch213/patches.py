"""The patches that take calls to a ProcessGroup written in Python."""

from c10dplug.bridge.patching import (
    CPP,
    PYTHON,
    Function,
    OperatorCalls,
    Patch,
    Releases,
    TracedFunction,
    names_in,
)

TO_2_13 = Releases(last=(2, 13))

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

PATCHES = (
    Patch(
        OperatorCalls(*names_in("c10d", *OPERATORS), label="The operators of `c10d`, where Python calls them"),
        TO_2_13,
        "Their kernels need a C++ backend. With this, `make_fx`, `CommDebugMode` and other modes see a plugin's "
        "collectives, and a traced graph can run them",
        "torch213.dispatch.to_our_group",
    ),
    Patch(
        TracedFunction(f"{PYTHON}.monitored_barrier"),
        TO_2_13,
        "It accepts only Gloo",
        "torch213.replacements.monitored_barrier",
    ),
    Patch(
        TracedFunction(f"{PYTHON}._set_pg_timeout"),
        TO_2_13,
        "It accepts only torch's own backends",
        "torch213.replacements.set_pg_timeout",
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
        needs=names_in(CPP, "_resolve_process_group", "_register_process_group"),
        devices=("cuda", "xpu"),
    ),
)

NEEDS = (
    *names_in("torch._C", "_get_dispatch_mode", "_TorchDispatchModeKey.FAKE"),
    *names_in(CPP, "ProcessGroup.unbox", "Work.boxed"),
    f"{PYTHON}.Backend._plugins",
    "torch.distributed._functional_collectives.AsyncCollectiveTensor.trigger_wait",
)
