"""Memory from a plugin's hooks. Nothing else calls those two."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from c10dplug.errors import PluginError
from c10dplug.hookspec import SymmetricMemoryHooks
from c10dplug.loading.plugin import Manager, Variant

Storage = torch.UntypedStorage


def allocate(variant: Variant, nbytes: int, device: torch.device) -> tuple[Storage, bytes]:
    """Return a block of at least one byte, and the token with which peers map it."""
    nbytes = max(nbytes, 1)
    match _hooks(variant.info.symmetric_memory).allocate_symmetric(nbytes=nbytes, device=device):
        case tensor, bytes(token):
            return _storage_of(variant, "allocate_symmetric", tensor, nbytes, device), token
        case other:
            raise PluginError(
                f"{variant.plugin.label}: hook allocate_symmetric returned {other!r}, not tensor and bytes"
            )


def ordinary(nbytes: int) -> Storage:
    return _fixed(Storage(max(nbytes, 1), device="cpu"))


def attach(variant: Variant, token: bytes, nbytes: int, device: torch.device) -> Storage:
    nbytes = max(nbytes, 1)
    tensor = _hooks(variant.info.symmetric_memory).map_symmetric(token=token, nbytes=nbytes, device=device)
    return _storage_of(variant, "map_symmetric", tensor, nbytes, device)


def over(
    block: Storage, dtype: torch.dtype, offset: int, sizes: Sequence[int], strides: Sequence[int] = ()
) -> torch.Tensor:
    """Return a tensor that keeps the block alive. The caller has checked that it lies inside."""
    return torch.empty(0, dtype=dtype, device=block.device).set_(block, offset, sizes, strides)


@functools.cache
def _hooks(holder: object) -> Any:
    manager = Manager(SymmetricMemoryHooks)
    manager.register(holder, "symmetric memory")
    return manager.hook


def _fixed(block: Storage) -> Storage:
    """Keep torch.multiprocessing from moving the block to memory of its own, where no peer would see it."""
    vars(block).update(
        share_memory_=functools.partial(_already_shared, weakref.ref(block)),
        _share_fd_cpu_=_refuse_to_move,
        _share_filename_cpu_=_refuse_to_move,
    )
    return block


def _already_shared(block: weakref.ref[Storage]) -> Storage | None:
    return block()


def _refuse_to_move() -> NoReturn:
    raise RuntimeError(
        "a symmetric tensor cannot be sent to another process, as it would leave its peers. Send a clone"
    )


def check_in_place(name: str, is_in_place: bool) -> None:
    if not is_in_place:
        raise RuntimeError(
            f"{name}: the tensor has left its symmetric memory, as after set_, resize_ or an assignment to .data, "
            "so its peers no longer see it. Use copy_, or allocate another"
        )


def _storage_of(variant: Variant, hook: str, tensor: object, nbytes: int, device: torch.device) -> Storage:
    if not isinstance(tensor, torch.Tensor):
        found = repr(tensor)
    elif tensor.device.type != device.type or tensor.storage_offset() or tensor.nbytes < nbytes:
        found = f"{tensor.nbytes} bytes on {tensor.device}, at offset {tensor.storage_offset()} of their storage"
    else:
        return _fixed(tensor.untyped_storage())
    raise PluginError(
        f"{variant.plugin.label}: hook {hook} returned {found}, not {nbytes} bytes on {device} with their own storage"
    )
