"""The patches that bring a program to a plugin. Every `import torch` imports this, and no folder's rows."""

from c10dplug.bridge.patching import (
    ALL,
    FROM_2_13,
    FROM_2_14,
    GROUP,
    PYTHON,
    SYMMETRIC,
    Function,
    GroupMethod,
    Patch,
    StaticMethod,
    When,
    names_in,
)

GROUP_HELPER = f"{PYTHON}._new_process_group_helper"
REPLACE = "C10DPLUG_REPLACE"

PATCHES = (
    Patch(
        Function(GROUP_HELPER),
        ALL,
        "Registers a plugin at the moment it is named. Up to 2.13, registering earlier would change later "
        '`"cpu:gloo"` groups',
        "autoload.create_group",
        needs=(
            *names_in(f"{PYTHON}.Backend", "backend_list", "default_device_backend_map"),
            "torch.accelerator.current_accelerator",
        ),
        when=When.IMPORT,
    ),
    Patch(
        GroupMethod(*names_in(GROUP, "name", "_get_backend_name")),
        FROM_2_14,
        "They say `custom` where the program expects the backend that it named",
        "substitution.group_name",
        when=When.FIRST_REPLACEMENT,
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
)
