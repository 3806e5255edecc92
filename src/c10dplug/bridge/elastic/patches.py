"""The patches for shrinking, and for groups that are in none of torch's tables."""

from c10dplug.bridge.patching import (
    ALL,
    FROM_2_14,
    PYTHON,
    Function,
    Patch,
    TracedFunction,
    When,
    names_in,
)

PATCHES = (
    Patch(
        Function(f"{PYTHON}.shrink_group"),
        FROM_2_14,
        "It files the new group as Gloo's and under the CPU, lists its members wrongly, and lets the parent wait for "
        "the dead",
        "elastic.shrinking.shrink_group",
        needs=(
            *names_in(PYTHON, "_validate_shrink_inputs", "_prepare_shrink_target_group", "_abort_process_group"),
            *names_in(PYTHON, "_validate_and_process_excluded_ranks", "_update_default_pg", "_register_pg_in_world"),
        ),
    ),
    Patch(
        TracedFunction(f"{PYTHON}.get_global_rank"),
        ALL,
        "`recv` and `P2POp` call it, and a group of `create_group` is not in its table",
        "elastic.unlisted.get_global_rank",
        when=When.FIRST_STANDALONE,
    ),
    Patch(
        TracedFunction(f"{PYTHON}.get_backend"),
        ALL,
        "The same, for `monitored_barrier` and the object collectives",
        "elastic.unlisted.get_backend",
        when=When.FIRST_STANDALONE,
    ),
    Patch(
        Function("torch.distributed.c10d_logger._get_msg_dict"),
        ALL,
        "It looks such a group up to log an error, and so raises another in its place",
        "elastic.unlisted.describe_call",
        when=When.FIRST_STANDALONE,
    ),
    Patch(
        Function(f"{PYTHON}._unregister_all_process_groups"),
        ALL,
        "The end of the default group would take the names of those groups too, which functional collectives need",
        "elastic.unlisted.unregister_all",
        when=When.FIRST_STANDALONE,
    ),
)

NEEDS = names_in(PYTHON, "SHRINK_ABORT", "_world.pg_group_ranks")
