"""Symmetric memory."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from c10dplug.liveness import Process
from c10dplug.runtime.health import Health
from c10dplug.symmetric import blocks, matmuls
from c10dplug.symmetric.allocations import Allocation
from c10dplug.symmetric.exchange import Exchange
from c10dplug.symmetric.handle import SymmetricMemory
from c10dplug.symmetric.meeting import Meeting
from c10dplug_faults.model import around, disable, fault

_ON_SHM: dict[str, Any] = {"backend": "plug-shm", "since": (2, 13)}


@fault("SYMM-1[empty]", **_ON_SHM)
def peer_buffer_is_a_copy() -> None:
    """get_buffer fetches the peer's data, so writes are lost."""
    around(SymmetricMemory, "get_buffer")(lambda good, *args: good(*args).clone())


@fault("SYMM-2", **_ON_SHM)
def one_handle_for_all_groups() -> None:
    """An allocation keeps the handle of its first rendezvous."""
    around(Allocation, "meet")(lambda good, self, *args: next(iter(self.meetings.values()), None) or good(self, *args))


@fault("SYMM-3[signal]", "SYMM-3[barrier]", **_ON_SHM)
def waits_return_at_once() -> None:
    """No wait for a signal waits."""
    disable(SymmetricMemory, "wait_signal", "put_signal", "barrier")


@fault("SYMM-4", **_ON_SHM)
def memset32_counts_bytes() -> None:
    """The offset of memset32 is taken for bytes."""
    from c10dplug.bridge.symmetric import kernels as symmetric_kernels

    around(symmetric_kernels, "memset32_")(lambda good, input, offset, *args: good(input, offset // 4, *args))


@fault("SYMM-5[one_shot-float32-size8]", "SYMM-5[two_shot_-float32-size8]", **_ON_SHM)
def all_reduce_awaits_no_input() -> None:
    """An all-reduce reads its peers' inputs without waiting for them."""
    disable(Exchange, "meet")


@fault("SYMM-6[all_gather-dim1]", **_ON_SHM)
def fused_gather_ignores_the_dimension() -> None:
    """The pieces are gathered along the first dimension, and given the right shape."""

    @around(matmuls, "all_gather_matmul")
    def gather(good: Any, group: Any, shard: torch.Tensor, weights: Any, dim: int, returns_whole: bool) -> Any:
        whole, products = good(group, shard, weights, 0, returns_whole)
        return whole.view(len(shard), -1, whole.shape[-1]), [p.view(len(shard), -1, p.shape[-1]) for p in products]


@fault("SYMM-7[access]", **_ON_SHM)
def negative_rank_accepted() -> None:
    """Ranks are not checked, so -1 is the last."""
    around(SymmetricMemory, "_checked")(lambda good, self, what, rank: rank)


@fault("SYMM-7[unequal_sizes]", **_ON_SHM)
def unequal_allocations_meet() -> None:
    """Allocations of different sizes meet, and count as the smallest."""

    @around(Meeting, "_check_sizes")
    def settle(good: Any, self: Meeting, group: Any, cards: Any) -> None:
        self.nbytes = min(card["sizes"]["allocation"] for card in cards)


@fault("SYMM-8", **_ON_SHM)
def block_reused_under_a_peer() -> None:
    """A block is given out again as soon as its owner has dropped it."""
    free: dict[int, Any] = {}

    @around(blocks, "allocate")
    def allocate(good: Any, variant: Any, nbytes: int, device: torch.device) -> Any:
        kept, token = free.pop(nbytes, None) or good(variant, nbytes, device)
        weakref.finalize(block := blocks.attach(variant, token, nbytes, device), free.update, {nbytes: (kept, token)})
        return block, token


@fault("SYMM-9[timeout_ms]", "SYMM-9[group_timeout]", **_ON_SHM)
def signal_waits_have_no_limit() -> None:
    """A wait for a signal never times out."""
    disable(Health, "time_out")


@fault("SYMM-10", **_ON_SHM)
def signal_waits_for_the_dead() -> None:
    """A wait for a signal does not notice that its peer has died."""
    disable(Process, "has_died", result=False)
