"""A whole plugin from a C library with NCCL's API."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from c10dplug.hookspec import BackendInfo, hookimpl
from c10dplug.kits.library_communicator import LibraryCommunicator
from c10dplug.kits.library_description import LibraryDescription
from c10dplug.kits.library_guards import guarded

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
class LibraryPlugin(LibraryDescription):
    """Point an entry point at an instance. It takes the fields of ``LibraryDescription`` too."""

    communicator: type[LibraryCommunicator] = LibraryCommunicator
    """A subclass with hooks of its own. Those are kept whatever the library exports."""

    @hookimpl
    def describe_backend(self) -> BackendInfo:
        members: dict[str, object] = {"plugin": self, "__module__": self.communicator.__module__}
        for hook in self._unusable_hooks():
            if getattr(self.communicator, hook) is getattr(LibraryCommunicator, hook):
                members[hook] = None
        return BackendInfo(
            spec_version=2,
            device=self.device,
            communicator=guarded(self.communicator, members),
            blocking=True,
            dtypes=tuple(self.dtypes),
            reduce_ops=tuple(self.reduce_ops),
            streams=self.streams,
            connects_lazily=self.connects_lazily,
            sharing_variables=self.sharing_variables,
            variables=self.variables,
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
