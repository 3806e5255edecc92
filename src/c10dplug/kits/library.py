"""A whole plugin from a C library with NCCL's API."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch

from c10dplug.errors import PluginError
from c10dplug.hookspec import BackendInfo, ReduceOp, hookimpl
from c10dplug.kits.binding import Binding, parameter_types, unique_id_type
from c10dplug.kits.library_communicator import LibraryCommunicator

_REQUIRED = ("CommDestroy", "AllGather")
_GROUPS = ("GroupStart", "GroupEnd")
_MEMORY = ("MemAlloc", "MemFree")
_FUNCTIONS_OF_HOOK = {
    "all_reduce": ("AllReduce",),
    "broadcast": ("Broadcast",),
    "reduce": ("Reduce",),
    "reduce_scatter": ("ReduceScatter",),
    "gather": ("Gather",),
    "scatter": ("Scatter",),
    "barrier": ("AllReduce",),
    "send": ("Send", "Recv"),
    "recv": ("Send", "Recv"),
    "supports_coalescing": _GROUPS,
    "start_coalescing": _GROUPS,
    "end_coalescing": _GROUPS,
    "mem_allocator": _MEMORY,
    "allocate_tensor": _MEMORY,
    "split": ("CommSplit",),
    "get_error": ("CommGetAsyncError",),
    "abort": ("CommAbort",),
}


@dataclass(kw_only=True, eq=False)
class LibraryPlugin:
    """Point an entry point at an instance. Functions are named as in NCCL, without the prefix: ``"AllReduce"``."""

    path: str | os.PathLike[str]
    """The shared library, as ``dlopen`` takes it."""

    prefix: str
    """What its symbols start with, such as ``"nccl"``."""

    device: str
    """The device type of the tensors."""

    streams: bool
    """Whether calls enqueue on the stream that they are given. Otherwise they get NULL, and return when finished."""

    dtypes: Mapping[torch.dtype, int]
    """The library's number for each dtype that it reduces correctly. ``torch.uint8`` is required."""

    reduce_ops: Mapping[ReduceOp, int]
    """The library's number for each op that it gets right on all those dtypes. ``SUM`` is required."""

    unique_id_bytes: int = 128

    in_progress: int = 7
    """The status from ``CommGetAsyncError`` that is no error."""

    spellings: Mapping[str, str] = field(default_factory=dict)
    """The library's own name for a function, without the prefix, where it differs from NCCL's."""

    without: Collection[str] = ()
    """Functions that the library exports but that must not be used."""

    communicator: type[LibraryCommunicator] = LibraryCommunicator
    """A subclass with hooks of its own. Those are kept whatever the library exports."""

    def __post_init__(self) -> None:
        if torch.uint8 not in self.dtypes or ReduceOp.SUM not in self.reduce_ops:
            raise PluginError(f"the tables of {self.path} need at least torch.uint8 and ReduceOp.SUM")
        if self.unique_id_bytes <= 0:
            raise PluginError(f"unique_id_bytes of {self.path} must be positive, not {self.unique_id_bytes}")
        known = parameter_types(unique_id_type(self.unique_id_bytes))
        if unknown := sorted({*self.spellings, *self.without} - known.keys()):
            raise PluginError(f"the kit uses no function {', '.join(unknown)}; it uses {', '.join(known)}")
        self._load = functools.cache(
            lambda: Binding(os.fspath(self.path), self.prefix, self.unique_id_bytes, self.spellings, self.without)
        )

    @hookimpl
    def describe_backend(self) -> BackendInfo:
        members: dict[str, object] = {"plugin": self, "__module__": self.communicator.__module__}
        for hook in self._unusable_hooks():
            if getattr(self.communicator, hook) is getattr(LibraryCommunicator, hook):
                members[hook] = None
        return BackendInfo(
            spec_version=1,
            device=self.device,
            communicator=type(self.communicator.__name__, (self.communicator,), members),
            blocking=True,
            dtypes=tuple(self.dtypes),
            reduce_ops=tuple(self.reduce_ops),
            streams=self.streams,
        )

    def _unusable_hooks(self) -> list[str]:
        try:
            has = self._load().has
        except OSError:  # A backend is described without its library too.

            def has(*names: str) -> bool:
                return not set(names).intersection(self.without)

        hooks = [hook for hook, functions in _FUNCTIONS_OF_HOOK.items() if not has(*functions)]
        if hasattr(getattr(torch, self.device, None), "MemPool"):  # Its pools take only an allocator written in C++.
            hooks.append("mem_allocator")
        return hooks

    @hookimpl
    def unavailable_reason(self) -> str | None:
        try:
            binding = self._load()
        except OSError as error:
            return f"cannot load {self.path}: {error}"
        connecting = ("GetUniqueId", "CommInitRank") if self.communicator.connect is LibraryCommunicator.connect else ()
        if missing := [binding.symbol(name) for name in (*connecting, *_REQUIRED) if not binding.has(name)]:
            return f"{self.path} does not export {', '.join(missing)}"
        module = getattr(torch, self.device, None)
        if module is None or not module.is_available():
            return f"torch finds no {self.device} device"
        return None
