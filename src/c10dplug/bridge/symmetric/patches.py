"""The patches that give torch's symmetric memory to a plugin. The one for allocating is made at import."""

from c10dplug.bridge.patching import (
    FROM_2_13,
    PYTHON,
    SYMMETRIC,
    CompilersFunction,
    Function,
    NewKernels,
    Patch,
    StaticMethod,
    When,
    names_in,
)

PATCHES = (
    Patch(
        StaticMethod(f"{SYMMETRIC}.rendezvous"),
        FROM_2_13,
        "torch does not know a plugin's allocations",
        "symmetric.api.rendezvous",
        needs=(f"{SYMMETRIC}.signal_pad_size", *names_in("torch._C", "_has_storage", "_storage_Use_Count")),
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
            label="Kernels of [`symm_mem` operators](symmetric-memory.md#supported-api)",
        ),
        FROM_2_13,
        "torch has them only for its own accelerators",
        "symmetric.kernels.run",
        needs=names_in("torch._C", "_dispatch_key_for_device", "_AutoDispatchBelowADInplaceOrView", "_DisableAutocast"),
        when=When.FIRST_SYMMETRIC,
    ),
)
