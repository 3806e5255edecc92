"""The functions of a C library with NCCL's API, through ctypes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Collection, Mapping
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import torch.distributed as dist

_COUNT_TYPE = (c_size_t, c_int)
_BUFFERS = (c_void_p, c_void_p, *_COUNT_TYPE)
_BLOCKS = (c_void_p, POINTER(c_size_t), POINTER(c_size_t))
_COMM_STREAM = (c_void_p, c_void_p)


@functools.cache
def unique_id_type(size: int) -> Any:
    return type("UniqueId", (ctypes.Structure,), {"_fields_": [("data", ctypes.c_ubyte * size)]})


def parameter_types(unique_id: Any) -> dict[str, tuple[Any, ...]]:
    """Map NCCL's name for each function that the kit uses, without the prefix, to its parameters."""
    return {
        "GetErrorString": (c_int,),
        "GetLastError": (c_void_p,),
        "GetVersion": (POINTER(c_int),),
        "GetUniqueId": (POINTER(unique_id),),
        # The size is an int in NCCL and a size_t in oneCCL. It travels in a register, so the wider type serves both.
        "CommInitRank": (POINTER(c_void_p), c_size_t, unique_id, c_int),
        "CommSplit": (c_void_p, c_int, c_int, POINTER(c_void_p), c_void_p),
        "CommGetAsyncError": (c_void_p, POINTER(c_int)),
        "CommAbort": (c_void_p,),
        "CommDestroy": (c_void_p,),
        "AllReduce": (*_BUFFERS, c_int, *_COMM_STREAM),
        "Broadcast": (*_BUFFERS, c_int, *_COMM_STREAM),
        "Reduce": (*_BUFFERS, c_int, c_int, *_COMM_STREAM),
        "AllGather": (*_BUFFERS, *_COMM_STREAM),
        "ReduceScatter": (*_BUFFERS, c_int, *_COMM_STREAM),
        "AllToAllv": (*_BLOCKS, *_BLOCKS, c_int, *_COMM_STREAM),  # RCCL's. NCCL has none for unequal blocks.
        "Gather": (*_BUFFERS, c_int, *_COMM_STREAM),
        "Scatter": (*_BUFFERS, c_int, *_COMM_STREAM),
        "Send": (c_void_p, *_COUNT_TYPE, c_int, *_COMM_STREAM),
        "Recv": (c_void_p, *_COUNT_TYPE, c_int, *_COMM_STREAM),
        "GroupStart": (),
        "GroupEnd": (),
        "MemAlloc": (POINTER(c_void_p), c_size_t),
        "MemFree": (c_void_p,),
    }


FUNCTIONS = tuple(parameter_types(c_void_p))


class Binding:
    """A loaded library. Calls release the GIL."""

    def __init__(
        self, path: str, prefix: str, unique_id_bytes: int, spellings: Mapping[str, str], without: Collection[str]
    ) -> None:
        self.unique_id = unique_id_type(unique_id_bytes)
        self._library = ctypes.CDLL(path)
        self._prefix, self._spellings, self._without = prefix, spellings, frozenset(without)
        self._types = parameter_types(self.unique_id)
        self.function = functools.cache(self._look_up)

    def symbol(self, name: str) -> str:
        return self._prefix + self._spellings.get(name, name)

    def has(self, *names: str) -> bool:
        return all(name not in self._without and hasattr(self._library, self.symbol(name)) for name in names)

    def _look_up(self, name: str) -> Callable[..., Any]:
        function = self._library[self.symbol(name)]
        if name in self._types:
            function.argtypes = self._types[name]
        if name in ("GetErrorString", "GetLastError"):
            function.restype = c_char_p
        return function

    def call(self, name: str, *args: Any) -> None:
        if status := self.function(name)(*args):
            raise self.error(name, status)

    def error(self, name: str, status: int) -> Exception:
        return dist.DistBackendError(f"{self.symbol(name)} failed: {self.explain(status)}")

    def explain(self, status: int) -> str:
        texts = [
            self.function(name)(argument)
            for name, argument in (("GetErrorString", status), ("GetLastError", None))
            if self.has(name)
        ]
        words = dict.fromkeys(" ".join(text.decode(errors="replace").split()) for text in texts if text)
        return "; ".join([*words, f"status {status}"])
