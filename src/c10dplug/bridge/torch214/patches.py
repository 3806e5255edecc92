"""The patches for what torch's ProcessGroup does not pass on to a Backend written in Python, or back."""

from c10dplug.bridge.patching import (
    CPP,
    FROM_2_14,
    GROUP,
    PYTHON,
    CollectiveMethod,
    Function,
    GroupKernels,
    GroupMethod,
    Patch,
    Releases,
    StaticMethod,
    names_in,
)

ONLY_2_14_AND_2_15 = Releases((2, 14), (2, 15))

RETURN_A_WORK = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "scatter"),
    *("gather", "gather_single", "gather_into_tensor"),
    *("allgather", "all_gather_single", "_allgather_base"),
    *("allgather_coalesced", "all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
    *("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"),
    *("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
    *("alltoall", "all_to_all_single", "alltoall_base"),
    *("barrier", "send", "recv", "recv_anysource", "_end_coalescing"),
)

PATCHES = (
    Patch(
        GroupMethod(*names_in(GROUP, "_register_on_completion_hook", "_has_hooks")),
        FROM_2_14,
        "They do not reach a Python backend",
        "torch214.replacements.ask_our_backend",
    ),
    Patch(
        GroupKernels("Conjugate", "Negative"),
        FROM_2_14,
        "The dispatcher gives the backend a copy of such a view, and drops the result",
        "torch214.lazy_views.pass_through",
        needs=(f"{GROUP}.unbox",),
    ),
    Patch(
        GroupMethod(*names_in(GROUP, "gather_single", "gather_into_tensor")),
        ONLY_2_14_AND_2_15,
        "They do not reach a Python backend",
        "torch214.replacements.gather_single",
        needs=("torch.distributed._functional_collectives.AsyncCollectiveTensor.trigger_wait",),
    ),
    Patch(
        CollectiveMethod(*names_in(GROUP, *RETURN_A_WORK), label="The methods of `ProcessGroup` that return a work"),
        ONLY_2_14_AND_2_15,
        "The C++ wrapper around a Python work never reports completion, loses the source rank and stays in the "
        "registry. The caller gets the work itself, and a repeated call skips the dispatcher",
        "torch214.holders.unwrapping",
    ),
    Patch(
        GroupMethod(*names_in(GROUP, "register_pre_hook", "register_post_hook")),
        ONLY_2_14_AND_2_15,
        "Such hooks run in the dispatcher, so no call of the group may skip it from then on",
        "torch214.holders.add_hook",
    ),
    Patch(
        StaticMethod(*names_in(CPP, "FlightRecorderHook.attach", "NanCheckHook.attach")),
        ONLY_2_14_AND_2_15,
        "The same",
        "torch214.holders.add_hook",
    ),
    Patch(
        GroupMethod(f"{GROUP}._add_ephemeral_timeout"),
        ONLY_2_14_AND_2_15,
        "It does not reach a Python backend",
        "torch214.replacements.add_ephemeral_timeout",
    ),
    Patch(
        GroupMethod(f"{GROUP}.split_group"),
        FROM_2_14,
        "The subgroup needs these methods too. Up to 2.15 it fails for a rank that joins no subgroup",
        "torch214.replacements.split_group",
    ),
    Patch(
        Function(f"{PYTHON}._supports_encryption_psk"),
        Releases(first=(2, 16)),
        "`split_group` knows by its class which backend can encrypt, so it is shown the one that a plugin wraps",
        "torch214.replacements.ask_of_wrapped_backend",
    ),
)

NEEDS = (f"{CPP}.Backend.Options._timeout",)
