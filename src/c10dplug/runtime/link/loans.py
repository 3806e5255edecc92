"""Lends the program's memory to a library that cannot take a call back, so that a failure can still reclaim it.

The library gets a storage of its own over the same block. After a failure it keeps the block, and the program's storage
gets a copy, which every view follows. A healthy call copies nothing.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable, Sequence

import torch

from c10dplug.runtime.plan.staging import are_apart

_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
_to_dlpack, _from_dlpack = torch._C._to_dlpack, torch._C._from_dlpack


def can_lend(tensors: Sequence[torch.Tensor]) -> bool:
    """Say whether the storage that these share may get another block.

    It may not if numpy, a file, another process or an allocator knows the address, or if the tensors are only a part of
    it: another group may be writing the rest.
    """
    first = tensors[0]
    storage = first.untyped_storage()
    if not (_CAN_SWAP and first.is_cpu and storage.resizable()) or storage.is_shared():
        return False
    size = storage.nbytes()
    if any(tensor.nbytes == size and tensor.is_contiguous() for tensor in tensors):
        return True
    return sum(tensor.nbytes for tensor in tensors if tensor.is_contiguous()) == size and are_apart(tensors)


class _Block:
    """Memory that libraries have been lent. It lives as long as any of their operations, of whatever group."""

    def __init__(self, owner: torch.UntypedStorage) -> None:
        self.owner = owner  # The program's storage, until that is reclaimed.


_blocks = weakref.WeakValueDictionary[int, _Block]()  # Those that the program still has, by the id of the storage.
_swapping = threading.RLock()
os.register_at_fork(before=_swapping.acquire, after_in_parent=_swapping.release, after_in_child=_swapping.release)


class Loans:
    """The storages of one operation's tensors."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        sharing: dict[torch.UntypedStorage, list[torch.Tensor]] = {}
        for tensor in tensors:
            if not tensor.is_sparse:  # Its values are copied anyway.
                sharing.setdefault(tensor.untyped_storage(), []).append(tensor)
        self._lendable = {storage: can_lend(each) for storage, each in sharing.items()}
        self._lent: set[_Block] = set()

    def lend(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return what the library may have in place of a flat tensor, or None if that has to be a copy."""
        lendable = self._lendable.get(storage := tensor.untyped_storage())
        if lendable is None:
            return tensor  # It is scratch memory.
        if not lendable:
            return None
        with _swapping:
            self._lent.add(_blocks.setdefault(id(storage), _Block(storage)))
            return _from_dlpack(_to_dlpack(tensor))

    def reclaim(self) -> None:
        with _swapping:
            for block in self._lent:
                if _blocks.get(id(storage := block.owner)) is block:  # Or another operation has reclaimed it.
                    block.owner = storage.clone()
                    storage._swap_data_ptr_(block.owner)  # type: ignore[attr-defined]
                    vars(storage)["c10dplug_old_block"] = block  # A library that has raised may still use it.
                    del _blocks[id(storage)]
