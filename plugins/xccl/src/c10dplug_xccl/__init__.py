"""``plug-xccl``: XPU tensors over torch's ``ProcessGroupXCCL``, and CPU tensors over oneCCL's C API."""

from __future__ import annotations

from c10dplug import BackendInfo, hookimpl
from c10dplug_xccl import cpu, xpu


@hookimpl
def describe_backend() -> list[BackendInfo]:
    return [xpu.INFO, cpu.plugin.describe_backend()]


@hookimpl
def unavailable_reason(device: str) -> str | None:
    if device == "cpu":
        return cpu.unavailable_reason()
    reason = xpu.unavailable_reason()
    if reason and (other := cpu.unavailable_reason()):  # With no device named, the user sees only this answer.
        return f"{reason}; and for CPU tensors, {other}"
    return reason
