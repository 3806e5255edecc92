"""The environment variables that the runtime reads."""

from __future__ import annotations

import os

HANDLE_FAILURES = "C10DPLUG_HANDLE_FAILURES"

_BOOLEANS = dict.fromkeys(("1", "y", "yes", "t", "true"), True) | dict.fromkeys(("0", "n", "no", "f", "false"), False)


def setting(*variables: str) -> tuple[str, str]:
    """Return the first of these variables that is set, and its value."""
    return next(((name, value) for name in variables if (value := os.environ.get(name, "").strip())), ("", ""))


def flag(*variables: str) -> bool | None:
    """Read a boolean as torch does. None means that it is not set."""
    name, value = setting(*variables)
    if name and value.lower() not in _BOOLEANS:
        raise ValueError(f"{name} must be 1 or 0, not {value!r}")
    return _BOOLEANS.get(value.lower())


def waits_block(device_type: str) -> bool:
    library = {"cuda": "NCCL", "xpu": "XCCL"}.get(device_type)
    return bool(library and flag(f"TORCH_{library}_BLOCKING_WAIT", f"{library}_BLOCKING_WAIT"))


def variables_spare_the_process(device_type: str) -> bool:
    mode = setting("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING")[1] if device_type == "cuda" else ""
    return flag(HANDLE_FAILURES) or mode in ("0", "2") or waits_block(device_type)
