"""What a run measures. This does not import torch, so that a mistake in the flags is reported at once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "gather", "scatter")
REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")
OPS = ("sum", "prod", "min", "max", "avg")
DTYPES = ("float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32", "int64")
ALLOCATOR_SUFFIX = "+allocator"


class Shape(NamedTuple):
    pattern: Literal["all_reduce", "round_trip", "exchange"]
    size: int
    """Bytes in each tensor."""

    tensors: int = 1


#: The calls that training makes, on float32.
CALLS = {
    "async": Shape("all_reduce", 4),
    "future": Shape("all_reduce", 4),
    "functional": Shape("all_reduce", 4),
    "in_flight_100": Shape("all_reduce", 1 << 10, 100),
    "coalesced_100": Shape("all_reduce", 1 << 10, 100),
    "ping_pong_4B": Shape("round_trip", 4),
    "ping_pong_1MiB": Shape("round_trip", 1 << 20),
    "exchange_1MiB": Shape("exchange", 1 << 20),
    "beside_kernels": Shape("all_reduce", 16 << 20),
    "beside_python": Shape("all_reduce", 16 << 20),
}


class BenchError(Exception):
    """The run cannot start as it was asked for."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    sizes: tuple[int, ...] = ()
    """Bytes in each collective's larger buffer."""

    collectives: tuple[str, ...] = ("all_reduce",)
    dtypes: tuple[str, ...] = ("float32",)
    ops: tuple[str, ...] = ("sum",)
    root: int = 0
    calls: tuple[str, ...] = ()
    warmup: int = 5
    rounds: int = 9

    iterations: int | None = None
    """Calls per round. By default, as many as fill `round_seconds`."""

    round_seconds: float = 0.025


def bus_factor(collective: str, ranks: int) -> float:
    """Return nccl-tests' factor from the algorithm's bandwidth to that of the busiest link."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return 1.0 if collective in ("broadcast", "reduce") else (ranks - 1) / ranks


def format_size(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"
