"""What ``rendezvous`` returns. It has the members of torch's ``_SymmetricMemory``, which Python cannot construct."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import NoReturn

import torch

from c10dplug.errors import UnsupportedError
from c10dplug.symmetric import blocks
from c10dplug.symmetric.meeting import WORD_BYTES, Meeting

_handles = weakref.WeakValueDictionary[int, "SymmetricMemory"]()


def handle_for(meeting: Meeting, tensor: torch.Tensor, group_name: str) -> SymmetricMemory:
    """The same one for as long as the program keeps it."""
    if (handle := _handles.get(id(meeting))) is None:
        handle = _handles[id(meeting)] = SymmetricMemory(meeting, tensor.untyped_storage(), group_name)
    handle._tensor = weakref.ref(tensor if tensor._base is None else tensor._base)
    return handle


class SymmetricMemory:
    """Keeps every rank's block alive. A tensor from it keeps the block that it lies in."""

    offset = multicast_ptr = 0
    _tensor: weakref.ref[torch.Tensor]  # That of the latest rendezvous.

    def __init__(self, meeting: Meeting, own: blocks.Storage, group_name: str) -> None:
        self._meeting, self._name, self.group_name = meeting, meeting.health.backend, group_name
        self._blocks = [meeting.block(rank, own) for rank in range(meeting.size)]
        self.rank, self.world_size, self.device = meeting.rank, meeting.size, meeting.device
        self.buffer_size, self.signal_pad_size = meeting.nbytes, meeting.pad_bytes
        self.buffer_ptrs = [block.data_ptr() for block in self._blocks]
        self.signal_pad_ptrs = [pad.data_ptr() for pad in meeting.pads]

    @functools.cached_property
    def _pointers(self) -> torch.Tensor:
        return torch.tensor([self.buffer_ptrs, self.signal_pad_ptrs], dtype=torch.int64, device=self.device)

    @property
    def buffer_ptrs_dev(self) -> int:
        return self._pointers[0].data_ptr()

    @property
    def signal_pad_ptrs_dev(self) -> int:
        return self._pointers[1].data_ptr()

    def get_buffer(self, rank: int, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0) -> torch.Tensor:
        self._check_attached()
        block = self._blocks[self._checked("get_buffer", rank)]
        return self._part("get_buffer", block, self.buffer_size, sizes, dtype, storage_offset)

    def get_remote_tensor(self, peer: int, sizes: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self.get_buffer(peer, sizes, dtype)

    def get_signal_pad(
        self, rank: int, sizes: Sequence[int] = (), dtype: torch.dtype | None = None, storage_offset: int = 0
    ) -> torch.Tensor:
        pad, dtype = self._meeting.pads[self._checked("get_signal_pad", rank)], dtype or torch.uint32
        sizes = sizes or (self.signal_pad_size // dtype.itemsize,)
        return self._part("get_signal_pad", pad, self.signal_pad_size, sizes, dtype, storage_offset)

    def put_signal(self, dst_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        what = "put_signal"
        self._meeting.signals.put(what, self._checked(what, dst_rank), *self._row_and_limit(what, channel, timeout_ms))

    def wait_signal(self, src_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        what = "wait_signal"
        self._meeting.signals.wait(what, self._checked(what, src_rank), *self._row_and_limit(what, channel, timeout_ms))

    def barrier(self, channel: int = 0, timeout_ms: int = 0) -> None:
        what = "the barrier of symmetric memory"
        self._meeting.signals.barrier(what, *self._row_and_limit(what, channel, timeout_ms))

    @staticmethod
    def memset32(input: torch.Tensor, offset: int, val: int, count: int = 1) -> torch.Tensor:
        return torch.ops.symm_mem.memset32_(input, offset, val, count)

    @staticmethod
    def stream_write_value32(input: torch.Tensor, offset: int, val: int) -> torch.Tensor:
        return torch.ops.symm_mem.stream_write_value32_(input, offset, val)

    def boxed(self) -> NoReturn:
        raise UnsupportedError(
            f"{self._name}: its symmetric memory is written in Python, so C++ cannot take the handle"
        )

    def _check_attached(self) -> None:
        """Or the program would signal that data is ready which it has written elsewhere."""
        own, tensor = self._blocks[self.rank], self._tensor()
        is_its_own = tensor is None or tensor.untyped_storage() is own
        blocks.check_in_place(self._name, is_its_own and own.data_ptr() == self.buffer_ptrs[self.rank])

    def _checked(self, what: str, rank: int) -> int:
        if not 0 <= rank < self.world_size:
            raise RuntimeError(f"{self._name}: {what}: the rank must be in [0, {self.world_size}), and is {rank}")
        return rank

    def _row_and_limit(self, what: str, channel: int, timeout_ms: int) -> tuple[int, float]:
        self._check_attached()
        channels = self.signal_pad_size // WORD_BYTES // self.world_size
        if not 0 <= channel < channels:
            raise RuntimeError(f"{self._name}: {what}: the channel must be in [0, {channels}), and is {channel}")
        if timeout_ms < 0:
            raise RuntimeError(f"{self._name}: {what}: the timeout of {timeout_ms} ms is negative")
        return channel * self.world_size, timeout_ms / 1000

    def _part(
        self, what: str, block: blocks.Storage, nbytes: int, sizes: Sequence[int], dtype: torch.dtype, offset: int
    ) -> torch.Tensor:
        if min((offset, *sizes)) < 0:
            raise RuntimeError(f"{self._name}: {what}: the offset {offset} or one of the sizes {[*sizes]} is negative")
        if (end := (offset + math.prod(sizes)) * dtype.itemsize) > nbytes:
            raise RuntimeError(
                f"{self._name}: {what}: the requested size ({end} bytes, with the offset) "
                f"exceeds the allocated size ({nbytes} bytes)"
            )
        return blocks.over(block, dtype, offset, sizes)
