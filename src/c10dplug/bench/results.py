"""The figures of a run, and their JSON form."""

from __future__ import annotations

import os
import platform
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from c10dplug.bench.plan import bus_factor

SCHEMA = 1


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

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)


@dataclass(frozen=True)
class Row:
    """One case, on every backend."""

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

    def ratio(self, index: int) -> Ratio:
        """Compare a backend's time with that of the first."""
        return Ratio.of(self.timings[index].rounds, self.timings[0].rounds)

    def as_json(self) -> dict[str, Any]:
        backends = [
            {
                "backend": timing.backend,
                "time_us": timing.seconds * 1e6,
                "algbw_gb_per_s": self.algbw(timing),
                "busbw_gb_per_s": self.busbw(timing),
                "wrong": timing.wrong,
                "ratio": vars(self.ratio(index)),
                "rounds_us": [round(seconds * 1e6, 3) for seconds in timing.rounds],
            }
            for index, timing in enumerate(self.timings)
        ]
        return {name: value for name, value in vars(self).items() if name != "timings"} | {"backends": backends}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Row:
        timings = [Timing(b["backend"], [us / 1e6 for us in b["rounds_us"]], b["wrong"]) for b in data["backends"]]
        return cls(**{name: value for name, value in data.items() if name != "backends"}, timings=timings)


def mean_ratio(rows: Sequence[Row], index: int) -> float:
    return statistics.geometric_mean(row.ratio(index).median for row in rows)


def environment() -> dict[str, Any]:
    return {
        "c10dplug": metadata.version("c10dplug"),
        "torch": metadata.version("torch"),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
    }
