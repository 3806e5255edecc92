"""Where a group's ranks are, and a wire among some of them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from c10dplug.derive.wire import Transfers, Wire


class Layout:
    """A *lane* is the first rank of every host, or the second of every host, and so on. Data crosses in lanes."""

    def __init__(self, hosts: Sequence[Hashable], rank: int) -> None:
        members: dict[Hashable, list[int]] = {}
        for each, host in enumerate(hosts):
            members.setdefault(host, []).append(each)
        self.hosts = list(members.values())  # The ranks of each.
        self.neighbours = members[hosts[rank]]  # This rank is among them.
        self.host, self.position = self.hosts.index(self.neighbours), self.neighbours.index(rank)
        self.lanes = min(map(len, self.hosts))
        #: This rank's lane. On a host that is larger than another, the last ranks have none.
        self.lane = [ranks[self.position] for ranks in self.hosts] if self.position < self.lanes else []

    def place_of(self, rank: int) -> tuple[int, int]:
        """Return the host and the position."""
        return next((host, ranks.index(rank)) for host, ranks in enumerate(self.hosts) if rank in ranks)


class Among:
    """The wire of some ranks, numbered from 0."""

    def __init__(self, wire: Wire, members: Sequence[int]) -> None:
        self.rank, self.size = members.index(wire.rank), len(members)
        self._wire, self._members = wire, members

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        members = self._members
        self._wire.exchange(*([(tensor, members[peer]) for tensor, peer in each] for each in (sends, receives)))
