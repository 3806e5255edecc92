"""The figures of a run, and their JSON form."""

from __future__ import annotations

import os
import platform
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar

from c10dplug.bench.plan import bus_factor

SCHEMA = 1
#: The JSON form of a run, or a part of it.
Document = dict[str, Any]


@dataclass(frozen=True)
class Ratio:
    """The median and the quartiles, over the rounds, of one time divided by another from the same round."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, times: Sequence[float], baseline: Sequence[float]) -> Ratio:
        ratios = [time / base for time, base in zip(times, baseline, strict=True)]
        low, median, high = statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
        return cls(median, low, high)


@dataclass(frozen=True)
class Timing:
    backend: str
    rounds: Sequence[float]
    wrong: int

    unsupported: str | None = None
    """Why the backend cannot make the call. There are no rounds then."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    def as_json(self, baseline: Timing) -> dict[str, Any]:
        data: dict[str, Any] = {"backend": self.backend, "wrong": self.wrong}
        if self.unsupported:
            return data | {"unsupported": self.unsupported}
        data["time_us"] = self.seconds * 1e6
        if not baseline.unsupported:
            data["ratio"] = vars(Ratio.of(self.rounds, baseline.rounds))
        return data | {"rounds_us": [round(seconds * 1e6, 3) for seconds in self.rounds]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Timing:
        rounds = [microseconds / 1e6 for microseconds in data.get("rounds_us", ())]
        return cls(data["backend"], rounds, data["wrong"], data.get("unsupported"))


class Comparison:
    """One measurement, on every backend."""

    timings: Sequence[Timing]

    def has_ratio(self, index: int) -> bool:
        return not (self.timings[0].unsupported or self.timings[index].unsupported)

    def ratio(self, index: int) -> Ratio:
        """Compare a backend's time with that of the first."""
        return Ratio.of(self.timings[index].rounds, self.timings[0].rounds)

    def as_json(self) -> dict[str, Any]:
        backends = [timing.as_json(self.timings[0]) for timing in self.timings]
        return {name: value for name, value in vars(self).items() if name != "timings"} | {"backends": backends}

    @classmethod
    def from_json(cls: type[_Row], data: dict[str, Any]) -> _Row:
        fields = {name: value for name, value in data.items() if name != "backends"}
        return cls(**fields | {"timings": [Timing.from_json(backend) for backend in data["backends"]]})


_Row = TypeVar("_Row", bound=Comparison)


@dataclass(frozen=True)
class Row(Comparison):
    """A blocking collective at one size."""

    collective: str
    nominal_size: int
    size: int
    count: int
    dtype: str
    op: str | None
    ranks: int
    timings: Sequence[Timing]

    def algbw(self, timing: Timing) -> float:
        return self.size / timing.seconds / 1e9

    def busbw(self, timing: Timing) -> float:
        return self.algbw(timing) * bus_factor(self.collective, self.ranks)

    def as_json(self) -> dict[str, Any]:
        data = super().as_json()
        for backend, timing in zip(data["backends"], self.timings, strict=True):
            if not timing.unsupported:
                backend |= {"algbw_gb_per_s": self.algbw(timing), "busbw_gb_per_s": self.busbw(timing)}
        return data


@dataclass(frozen=True)
class CallRow(Comparison):
    """One of the calls that training makes, on `tensors` tensors of `size` bytes."""

    call: str
    size: int
    tensors: int
    ranks: int
    timings: Sequence[Timing]


def mean_ratio(rows: Sequence[Comparison], index: int) -> float:
    return statistics.geometric_mean(row.ratio(index).median for row in rows)


def worst_row(rows: Sequence[_Row], index: int) -> _Row:
    return max(rows, key=lambda row: row.ratio(index).median)


def environment() -> dict[str, Any]:
    return {
        "c10dplug": metadata.version("c10dplug"),
        "torch": metadata.version("torch"),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
    }


def hosts_of(ranks: Sequence[tuple[str, Document]]) -> list[Document]:
    """From each rank's host and environment. A host has the environment of its first rank."""
    hosts: dict[str, Document] = {}
    for name, found in ranks:
        hosts.setdefault(name, {"name": name, "ranks": 0} | found)["ranks"] += 1
    return list(hosts.values())


def caveats(document: Document) -> list[str]:
    """What a reader of the figures has to know."""
    said = []
    if simulation := document.get("simulation"):
        said.append(f"the device was simulated: {simulation['description']}")
    if sharing := document.get("sharing"):
        said.append(f"ranks shared a device: up to {sharing['ranks_per_device']} on one")
    first, *others = document["environment"]["hosts"]
    for fact, value in first.items():
        other = next((host for host in others if host.get(fact) != value), None)
        if other and fact not in ("name", "ranks"):
            said.append(f"hosts differ in {fact}: {value} on {first['name']}; {other.get(fact)} on {other['name']}")
    return said
