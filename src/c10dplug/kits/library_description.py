"""What a plugin says about its C library."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from c10dplug.errors import PluginError
from c10dplug.hookspec import ReduceOp
from c10dplug.kits.binding import Binding, parameter_types, unique_id_type


@dataclass(kw_only=True, eq=False)
class LibraryDescription:
    """The fields of a ``LibraryPlugin``. Functions are named as in NCCL, without the prefix: ``"AllReduce"``."""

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
    """The library's number for each op that it gets right on all those dtypes, or for ``AVG`` on the floating-point
    ones. ``SUM`` is required."""

    unique_id_bytes: int = 128

    in_progress: int = 7
    """The status from ``CommGetAsyncError`` that is no error."""

    spellings: Mapping[str, str] = field(default_factory=dict)
    """The library's own name for a function, without the prefix, where it differs from NCCL's."""

    without: Collection[str] = ()
    """Functions that the library exports but that must not be used."""

    abort_ends_calls: bool | None = None
    """Whether ``CommAbort`` may be called while another thread is inside the library, to get it out. Otherwise it is
    put off until that call returns, as NCCL requires. By default it may only without ``streams``, where a call waits
    for its peers and nothing else could end it."""

    connects_lazily: bool = False
    """As in ``BackendInfo``. It also lets a group without ``device_id`` connect for the device of its first tensor."""

    sharing_variables: Mapping[str, str] | None = None
    """As in ``BackendInfo``."""

    variables: Sequence[str] | None = None
    """As in ``BackendInfo``."""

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
