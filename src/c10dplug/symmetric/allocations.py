"""This process's symmetric allocations, each known by its storage and forgotten with it."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence

import torch

from c10dplug.loading.plugin import Variant
from c10dplug.runtime.group import Group
from c10dplug.symmetric import blocks
from c10dplug.symmetric.meeting import Meeting


@dataclasses.dataclass
class Allocation:
    #: None until it meets, if it was made in ordinary memory because no plugin had been named.
    variant: Variant | None
    token: bytes
    nbytes: int
    address: int
    #: The group that was named when it was made.
    group_name: str | None
    meetings: weakref.WeakKeyDictionary[Group, Meeting] = dataclasses.field(default_factory=weakref.WeakKeyDictionary)
    _plugins_block: blocks.Storage | None = None

    def move_to(self, variant: Variant, storage: blocks.Storage) -> None:
        """Put a plugin's memory under the storage, with the same values. Its views follow."""
        blocks.check_in_place(variant.plugin.name, storage.data_ptr() == self.address)
        if not storage.resizable():
            raise RuntimeError(
                f"{variant.plugin.name}: the tensor was allocated before any group, and numpy has been given its "
                "address, which the first rendezvous changes. Make the group first"
            )
        block, self.token = blocks.allocate(variant, self.nbytes, storage.device)
        block.copy_(storage.resize_(block.nbytes()))
        storage._swap_data_ptr_(block)  # type: ignore[attr-defined]
        self._plugins_block = block.resize_(0)  # The plugin may have tied its memory to this object.
        self.variant, self.address = variant, storage.data_ptr()

    def meet(self, group: Group, block: blocks.Storage, pad_bytes: int) -> Meeting:
        """Only the first call for a group communicates."""
        blocks.check_in_place(group.name, block.data_ptr() == self.address)
        if (meeting := self.meetings.get(group)) is None:
            for old in [each for each in self.meetings if not each.is_open]:
                del self.meetings[old]  # It may be all that holds a dead rank's memory.
            meeting = self.meetings[group] = Meeting(group, block, self.token, self.nbytes, pad_bytes)
        return meeting


_allocations = weakref.WeakKeyDictionary[blocks.Storage, Allocation]()
_persistent: dict[int, blocks.Storage] = {}


def find(tensor: torch.Tensor) -> Allocation | None:
    return _allocations.get(tensor.untyped_storage()) if torch._C._has_storage(tensor) else None


def empty(
    variant: Variant | None,
    sizes: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    group_name: str | None = None,
    alloc_id: int | None = None,
) -> torch.Tensor:
    """With an `alloc_id`, the memory is kept for good, and given out again."""
    name = "c10dplug" if variant is None else variant.plugin.name
    if len(sizes) != len(strides) or min((*sizes, *strides), default=0) < 0:
        raise RuntimeError(f"{name}: a symmetric tensor cannot have the sizes {[*sizes]} and strides {[*strides]}")
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    nbytes = span * dtype.itemsize if all(sizes) else 0
    if alloc_id is None or (block := _persistent.get(alloc_id)) is None:
        block, token = blocks.allocate(variant, nbytes, device) if variant else (blocks.ordinary(nbytes), b"")
        _allocations[block] = Allocation(variant, token, nbytes, block.data_ptr(), group_name)
        if alloc_id is not None:
            _persistent[alloc_id] = block
    elif torch._C._storage_Use_Count(block._cdata) > 1:
        raise RuntimeError(f"{name}: the previous allocation with the alloc_id {alloc_id} is still active")
    elif (had := (_allocations[block].nbytes, block.device.type)) != (nbytes, device.type):
        raise RuntimeError(f"{name}: the alloc_id {alloc_id} has {had[0]} bytes on {had[1]}, not {nbytes} on {device}")
    return blocks.over(block, dtype, 0, sizes, strides)
