"""A whole plugin from a C library with NCCL's API."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import importlib
import inspect
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from c10dplug.errors import PluginError
from c10dplug.hookspec import SPEC_VERSION, BackendInfo, ReduceOp, hookimpl
from c10dplug.kits.binding import FUNCTIONS, Binding
from c10dplug.kits.library_communicator import STEPS, LibraryCommunicator
from c10dplug.operations import OPERATIONS

CONNECTING = ("GetUniqueId", "CommInitRank")
REQUIRED = ("CommDestroy", "AllGather")
_GROUPS = ("GroupStart", "GroupEnd")
_MESSAGES = ("Send", "Recv")
_MEMORY = ("MemAlloc", "MemFree")
_MINDING_IT_THEMSELVES = "all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "send", "recv"
_FUNCTIONS_OF_HOOK = {
    "all_reduce": ("AllReduce",),
    "broadcast": ("Broadcast",),
    "reduce": ("Reduce",),
    "reduce_scatter": ("ReduceScatter",),
    "all_to_all": ("AllToAllv",),
    "gather": ("Gather",),
    "scatter": ("Scatter",),
    "barrier": ("AllReduce",),
    "send": _MESSAGES,
    "recv": _MESSAGES,
    "supports_coalescing": _GROUPS,
    "start_coalescing": _GROUPS,
    "end_coalescing": _GROUPS,
    "mem_allocator": _MEMORY,
    "allocate_tensor": _MEMORY,
    "split": ("CommSplit",),
    "get_error": ("CommGetAsyncError",),
    "abort": ("CommAbort",),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class LibraryPlugin(BackendInfo):
    """A whole plugin over a C library with NCCL's API. Point an entry point at an instance.

    It takes every field of ``BackendInfo`` too. Functions are named as in NCCL, without the prefix: ``"AllReduce"``.
    """

    path: str | os.PathLike[str]
    """The shared library, as ``dlopen`` takes it."""

    prefix: str
    """What its symbols start with, such as ``"nccl"``."""

    streams: bool = field()
    """Whether calls enqueue on the stream that they are given. Otherwise they get NULL, and return when finished."""

    dtypes: Mapping[torch.dtype, int] = field()
    """The library's number for each dtype that it reduces correctly. ``torch.uint8`` is required."""

    reduce_ops: Mapping[ReduceOp, int] = field()
    """The library's number for each op that it gets right on all those dtypes, or for ``AVG`` on the floating-point
    ones. ``SUM`` is required."""

    communicator: type[LibraryCommunicator] = LibraryCommunicator
    """A subclass with hooks of its own. Those are kept whatever the library exports."""

    unique_id_bytes: int = 128
    """The size of the id that ``GetUniqueId`` writes."""

    in_progress: int = 7
    """The status from ``CommGetAsyncError`` that is no error."""

    spellings: Mapping[str, str] = field(default_factory=dict)
    """The library's own name for a function, without the prefix, where it differs from NCCL's."""

    without: Collection[str] = ()
    """Functions that the library exports but that must not be used."""

    abort_ends_calls: bool | None = None
    """Whether ``CommAbort`` may be called while another thread is inside the library, to get it out. By default it is
    called at once without ``streams``, and with them only as a last resort."""

    pool_allocator: Callable[[], object] | None = None
    """Returns the library's memory as the device's ``MemPool`` takes it. It serves ``mem_allocator`` and
    ``allocate_tensor``."""

    spec_version: int = SPEC_VERSION
    blocking: bool = True

    __eq__, __hash__ = object.__eq__, object.__hash__  # pluggy keeps its plugins in a set.

    def __post_init__(self) -> None:
        if not isinstance(self.dtypes, Mapping) or not isinstance(self.reduce_ops, Mapping):
            raise PluginError(f"dtypes and reduce_ops of {self.path} have to be mappings to the library's numbers")
        if torch.uint8 not in self.dtypes or ReduceOp.SUM not in self.reduce_ops:
            raise PluginError(f"the tables of {self.path} need at least torch.uint8 and ReduceOp.SUM")
        if self.unique_id_bytes <= 0:
            raise PluginError(f"unique_id_bytes of {self.path} must be positive, not {self.unique_id_bytes}")
        if unknown := sorted({*self.spellings, *self.without} - {*FUNCTIONS}):
            raise PluginError(f"the kit uses no function {', '.join(unknown)}; it uses {', '.join(FUNCTIONS)}")
        if self.any_source and self.communicator.recv is LibraryCommunicator.recv:
            raise PluginError(f"Recv of {self.path} names its peer, so any_source needs a hook recv of your own")

    @functools.cached_property
    def _binding(self) -> Binding:
        for module in self.rank_imports:  # The library may link to what they load.
            importlib.import_module(module)
        return Binding(os.fspath(self.path), self.prefix, self.unique_id_bytes, self.spellings, self.without)

    @hookimpl
    def describe_backend(self) -> BackendInfo:
        members: dict[str, object] = {"plugin": self, "__module__": self.communicator.__module__}
        for hook in self._unusable_hooks():
            if getattr(self.communicator, hook) is getattr(LibraryCommunicator, hook):
                members[hook] = None
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(BackendInfo)}
        fields |= {"dtypes": tuple(self.dtypes), "reduce_ops": tuple(self.reduce_ops)}
        fields["communicator"] = _guarded(self.communicator, members)
        return BackendInfo(**fields)

    def _unusable_hooks(self) -> set[str]:
        try:
            has = self._binding.has
        except Exception:  # A backend is described without its library too, and `unavailable_reason` says why.

            def has(*names: str) -> bool:
                return not set(names).intersection(self.without)

        hooks = {hook for hook, functions in _FUNCTIONS_OF_HOOK.items() if not has(*functions)}
        if has(*_GROUPS, *_MESSAGES) and self.alignment == 1:  # A block inside a tensor may start anywhere.
            hooks -= {"all_to_all", "gather", "scatter"}
        if self.pool_allocator is not None:
            hooks -= {"mem_allocator", "allocate_tensor"}
        elif hasattr(getattr(torch, self.device, None), "MemPool"):  # Its pools take only an allocator written in C++.
            hooks.add("mem_allocator")
        return hooks

    @hookimpl
    def unavailable_reason(self) -> str | None:
        try:
            binding = self._binding
        except Exception as error:
            return f"cannot load {self.path}: {error}"
        connecting = CONNECTING if self.communicator.connect is LibraryCommunicator.connect else ()
        if missing := [binding.symbol(name) for name in (*connecting, *REQUIRED) if not binding.has(name)]:
            return f"{self.path} does not export {', '.join(missing)}"
        if (module := getattr(torch, self.device, None)) is None:
            return f"torch has no device {self.device}: name the module that registers it in rank_imports"
        if self.pool_allocator is not None and not hasattr(module, "MemPool"):
            return f"pool_allocator is set, and there is no torch.{self.device}.MemPool"
        return None if module.is_available() else f"torch finds no {self.device} device"

    @hookimpl
    def library_version(self) -> str:
        name, code = os.path.basename(self.path), ctypes.c_int()
        if not self._binding.has("GetVersion"):
            return name
        self._binding.call("GetVersion", ctypes.byref(code))
        major, minor, patch = code.value // 10000, code.value // 100 % 100, code.value % 100  # As NCCL packs them.
        return f"{name} {major}.{minor}.{patch} ({code.value})"


def _guarded(communicator: type[LibraryCommunicator], members: dict[str, object]) -> type:
    """Return a subclass with these members, so that what the kit puts around its own methods holds for a plugin's."""
    guards: dict[str, object] = {}
    for name, member in inspect.getmembers(communicator, inspect.isfunction):
        if name in (*_MINDING_IT_THEMSELVES, *STEPS) and member is getattr(LibraryCommunicator, name):
            continue
        options = getattr(inspect.getattr_static(communicator, name), "c10dplug_impl", None)
        if options is not None and (options["specname"] or name) in OPERATIONS:
            guards[name] = _minding_the_device(member)
        elif name in ("call", "transfer"):
            guards[name] = _keeping_the_handle(member)
    return type(communicator.__name__, (communicator,), guards | members)


def _minding_the_device(hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def call(self: LibraryCommunicator, *args: Any, **kwargs: Any) -> Any:
        tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
        self._serve_device(next((tensor.device for tensor in tensors), None))
        outer_batches = self._open_batches
        try:
            return hook(self, *args, **kwargs)
        except BaseException:
            for _ in range(self._open_batches - outer_batches):  # Left open, they would put off the abort for good.
                with contextlib.suppress(Exception):
                    LibraryCommunicator.end_coalescing(self)
            raise

    return call


def _keeping_the_handle(method: Callable[..., None]) -> Callable[..., None]:
    def call(self: LibraryCommunicator, name: str, *args: Any) -> None:
        with self._guard:
            method(self, name, *args)

    return call
