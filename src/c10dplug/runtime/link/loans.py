"""Lends the program's memory to a library that cannot take a call back, so that a failure can still reclaim it.

The library gets a storage of its own over the same block. After a failure it keeps the block, and the program's storage
gets a copy, which every view follows. A healthy call copies nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping, Sequence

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


class Loans:
    """The storages of one operation's tensors."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        sharing: dict[torch.UntypedStorage, list[torch.Tensor]] = {}
        for tensor in tensors:
            if not tensor.is_sparse:  # Its values are copied anyway.
                sharing.setdefault(tensor.untyped_storage(), []).append(tensor)
        self._lendable = {storage: can_lend(each) for storage, each in sharing.items()}
        self._lent: set[torch.UntypedStorage] = set()
        self._old_blocks: list[torch.UntypedStorage] = []

    def lend(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return what the library may have in place of a flat tensor, or None if that has to be a copy."""
        lendable = self._lendable.get(storage := tensor.untyped_storage())
        if lendable is None:
            return tensor  # It is scratch memory.
        if not lendable:
            return None
        self._lent.add(storage)
        return _from_dlpack(_to_dlpack(tensor))

    def reclaim(self, swapped: MutableMapping[torch.UntypedStorage, torch.UntypedStorage]) -> None:
        """`swapped` has the old block of each storage that another operation has reclaimed, and gets those of this."""
        for storage in self._lent:
            if storage not in swapped:
                swapped[storage] = block = storage.clone()
                storage._swap_data_ptr_(block)  # type: ignore[attr-defined]
                storage.c10dplug_old_block = block  # type: ignore[attr-defined]  # Another group may be reading it.
            self._old_blocks.append(swapped[storage])
