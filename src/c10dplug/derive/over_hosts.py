"""Collectives over sends and receives, for a group on several hosts."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from c10dplug.derive.layout import Among, Layout
from c10dplug.derive.over_p2p import OverP2P
from c10dplug.derive.two_level import TwoLevel
from c10dplug.derive.wire import Wire


class OverHosts(OverP2P):
    """Some hosts have several ranks. Gather, scatter and all-to-all repeat no data, so they need no levels."""

    def __init__(self, wire: Wire, layout: Layout) -> None:
        super().__init__(wire, crosses_hosts=True)
        self._within, self._is_first = OverP2P(Among(wire, layout.neighbours)), layout.position == 0
        self._firsts = OverP2P(Among(wire, layout.lane if self._is_first else [wire.rank]), crosses_hosts=True)
        levels = TwoLevel(layout, self._within, wire)
        for name in "all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter":
            setattr(self, name, getattr(levels, name))

    def goes_by_blocks(self, block: torch.Tensor) -> bool:
        return False

    def barrier(self, token: torch.Tensor) -> None:
        self._within.barrier(token)
        self._firsts.barrier(token)
        self._within.barrier(token)


def derived_for(wire: Wire, hosts: Sequence[Hashable]) -> OverP2P:
    if (count := len(set(hosts))) <= 1:
        return OverP2P(wire)
    return OverP2P(wire, crosses_hosts=True) if count == wire.size else OverHosts(wire, Layout(hosts, wire.rank))
