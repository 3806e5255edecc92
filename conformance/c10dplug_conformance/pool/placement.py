"""What a launcher tells a process through its environment."""

from __future__ import annotations

import datetime
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import UsageError

#: The variables that hold the rank and the size. A launcher that runs under a later one in this list comes first.
_PLACES = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
    "PMIX_RANK": "",
}
_OF_THIS_PROCESS = {
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE"),
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMI_SIZE", "PMI_FD", "PMI_PORT", "PMIX_RANK"),
}


def environment_without_a_place() -> dict[str, str]:
    """For the ranks that this process starts, which do not have its place in whatever launched it."""
    return {name: value for name, value in os.environ.items() if name not in _OF_THIS_PROCESS}


def torchrun_variables(addresses: Sequence[str], index: int, local_index: int) -> dict[str, str]:
    """What torchrun would tell one of the ranks, whose hosts have these addresses."""
    hosts = list(dict.fromkeys(addresses))
    numbers = {"RANK": index, "WORLD_SIZE": len(addresses), "LOCAL_RANK": local_index}
    numbers |= {"LOCAL_WORLD_SIZE": addresses.count(addresses[index])}
    numbers |= {"GROUP_RANK": hosts.index(addresses[index]), "GROUP_WORLD_SIZE": len(hosts)}
    return {name: str(number) for name, number in numbers.items()} | {"MASTER_ADDR": addresses[0]}


def launched_place() -> tuple[int, int | None] | None:
    """The rank and, if the launcher says it, the size."""
    for rank, size in _PLACES.items():
        if os.environ.get(rank, "").isdecimal():
            return int(os.environ[rank]), int(os.environ[size]) if os.environ.get(size, "").isdecimal() else None
    return None


def remark_on_copies(command: str) -> str | None:
    """What to tell a user whose launcher has started the command itself several times."""
    if "RANK" in os.environ or (copies := (launched_place() or (0, 1))[1] or 1) < 2:
        return None
    advice = f"c10dplug {command} NAME --launcher 'mpiexec -n {{n}}'"
    return f"c10dplug {command}: each of the {copies} copies of this command starts ranks of its own. Use: {advice}"


def is_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def rank_and_size(world_size: int | None) -> tuple[int, int] | None:
    """From the two variables that other launchers set too, or None without them. ``world_size`` is the user's flag."""
    rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if rank is None or size is None:
        return None
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise UsageError(f"RANK={rank} and WORLD_SIZE={size} in the environment name no rank")
    if world_size not in (None, int(size)):
        launcher = "torchrun" if is_torchrun() else "the launcher"
        raise UsageError(f"--world-size is {world_size}, but {launcher} started {size} ranks")
    return int(rank), int(size)


@dataclass(frozen=True)
class Placement:
    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str
    port: int

    @classmethod
    def from_environment(cls, world_size: int | None) -> Placement | None:
        """Where torchrun has put this process, or None without torchrun."""
        if not is_torchrun():
            return None
        incomplete = "TORCHELASTIC_RUN_ID is set, but not the rest of torchrun's variables"
        if (place := rank_and_size(world_size)) is None:
            raise UsageError(f"{incomplete}: 'RANK' and 'WORLD_SIZE'")
        try:
            local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
            return cls(*place, local_rank, local_size, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        except (KeyError, ValueError) as error:
            raise UsageError(f"{incomplete}: {error}") from None

    def own_address(self) -> str:
        """The one from which this host reaches the first. Connecting a datagram socket sends nothing."""
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((self.address, self.port))
            return probe.getsockname()[0]

    def store(self, seconds: float) -> Any:
        import torch.distributed as dist

        hosts_it = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        timeout = datetime.timedelta(seconds=seconds)
        store = dist.TCPStore(self.address, self.port, is_master=hosts_it, timeout=timeout, wait_for_workers=False)
        return dist.PrefixStore(f"c10dplug/conform/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
