"""The tables of docs/performance.md. Each section takes the number of rounds for each number of ranks."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from launching import Unavailable, bench, bench_under_mpiexec, in_ranks, two_hosts, under_mpiexec
from tables import judged, table

from c10dplug.bench.plan import format_size
from c10dplug.bench.plot import plot
from c10dplug.bench.results import CallRow, Ratio, Row, mean_ratio, worst_row

Rounds = Mapping[int, int]

#: The most that a backend may take of stock Gloo's time: over all the calls, and on its worst one.
CALL_TARGETS = {
    "plug-gloo": (0.8, 1.25),
    "plug-shm": (0.25, 0.8),
    "wrapped": (1.15, 1.4),
    "wrapped-in-flight": (1.15, 1.4),
}
#: The most that plug-shm may take of MPICH's time.
MPICH_TARGETS = {"All-reduce, 4 B": 6.5, "Round trip, 1 MiB": 1.2}
LARGER_ALL_REDUCE_TARGET = 1.0
BLOCKING_CELLS = "--collective=all_reduce,all_gather,reduce_scatter,broadcast,all_to_all", "--sizes=4,64K,1M,16M"


def calls(rounds: Rounds) -> None:
    backends = {
        "plug-gloo": "`plug-gloo`",
        "plug-shm": "`plug-shm`",
        "wrapped": "Stock behind `NativeCommunicator`",
        "wrapped-in-flight": "The same, with `collectives_in_flight`",
    }
    targets = {index: CALL_TARGETS[name] for index, name in enumerate(backends, 1)}
    for ranks, count in rounds.items():
        found = bench("gloo", *backends, "--calls=all", "-w2", f"--world-size={ranks}", f"--rounds={count}")
        rows = [CallRow.from_json(row) for row in found["calls"]]
        if refused := [(row.call, timing) for row in rows for timing in row.timings if timing.unsupported]:
            raise SystemExit(f"not measured: {refused}")
        cells = []
        for row in rows:
            ratios = (spread(row.ratio(index), most) for index, (_, most) in targets.items())
            cells.append([f"`{row.call}`", microseconds(row.timings[0].rounds), *ratios])
        means = (judged(mean_ratio(rows, index), most) for index, (most, _) in targets.items())
        worst = (judged(worst_row(rows, index).ratio(index).median, most) for index, (_, most) in targets.items())
        cells += [
            ["Geometric mean", "", *means],
            ["Worst", "", *worst],
            ["Targets for those two", "", *(f"{mean} and {most}" for mean, most in targets.values())],
        ]
        table(f"The calls that training makes, {ranks} ranks", ["Call", "Stock Gloo (µs)", *backends.values()], cells)


def blocking(rounds: Rounds, picture: Path | None = None) -> None:
    names = "`plug-gloo`", "Stock with the thread policy", "`plug-shm`"
    runs = dict(_blocking_runs(rounds))
    if picture:
        picture.write_bytes(plot(by_collective(next(iter(runs.values()))), picture.suffix))

    cells = []
    for where, found in runs.items():
        for index, name in enumerate(names[: len(found[0].timings) - 1], 1):
            worst = worst_row(found, index)
            scatters = [row for row in found if row.collective == "reduce_scatter"]
            means = (f"{mean_ratio(each, index):.2f}" for each in (found, scatters))
            cell = f"{worst.ratio(index).median:.2f} ({worst.collective}, {format_size(worst.nominal_size)})"
            cells.append([where, name, *means, cell])
    table("Blocking collectives", ["Run", "Backend", "Geometric mean", "Of reduce-scatter", "Worst cell"], cells)


def _blocking_runs(rounds: Rounds) -> Iterator[tuple[str, list[Row]]]:
    def run(*arguments: str, hosts: object = None) -> list[Row]:
        found = bench("gloo", "plug-gloo", "gloo-batch", *arguments, *BLOCKING_CELLS, hosts=hosts)
        return [Row.from_json(row) for row in found["rows"]]

    for ranks, count in rounds.items():
        yield f"{ranks} ranks", run("plug-shm", f"--world-size={ranks}", f"--rounds={count}")
    if 2 in rounds:
        try:
            with two_hosts() as hosts:
                yield "2 network namespaces", run(f"--rounds={min(rounds.values())}", hosts=hosts)
        except Unavailable as error:
            print(f"No run across hosts: {error}\n")


def mpich(rounds: Rounds) -> None:
    times = "Stock Gloo (µs)", "`plug-shm` (µs)", "With its allocator (µs)", "MPICH (µs)"
    for ranks, count in rounds.items():
        found = under_mpiexec("mpich", ranks, count)
        rows = {f"All-reduce, {format_size(row.size)}": row.timings for row in map(Row.from_json, found["rows"])}
        rows |= {f"Round trip, {format_size(row.size)}": row.timings for row in map(CallRow.from_json, found["calls"])}
        cells = []
        for name, timings in rows.items():
            if any(timing.wrong or timing.unsupported for timing in timings):
                raise SystemExit(f"{name} is wrong or was refused: {timings}")
            _, shm, _, rival = timings
            target = MPICH_TARGETS.get(name, LARGER_ALL_REDUCE_TARGET)
            ratio = spread(Ratio.of(shm.rounds, rival.rounds), target)
            cells.append([name, *(microseconds(timing.rounds) for timing in timings), ratio, f"{target}"])
        table("Shared memory beside MPICH", ["Blocking call", *times, "`plug-shm` ÷ MPICH", "Target"], cells)
        if ranks > len(os.sched_getaffinity(0)):
            print("MPICH spins while it waits, so with more ranks than cores its times are the scheduler's.\n")


def mpi(rounds: Rounds) -> None:
    for ranks, count in rounds.items():
        found = bench_under_mpiexec("gloo", "plug-mpi", *BLOCKING_CELLS, f"--world-size={ranks}", f"--rounds={count}")
        rows = [Row.from_json(row) for row in found["rows"]]
        cells = [
            [f"`{name}`", *(f"{row.ratio(1).median:.2f}" for row in each)] for name, each in by_collective(rows).items()
        ]
        sizes = dict.fromkeys(format_size(row.nominal_size) for row in rows)
        table("plug-mpi", ["Blocking call", *sizes], cells)
        print(f"The geometric mean is {mean_ratio(rows, 1):.2f}.\n")


def by_collective(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {row.collective: [each for each in rows if each.collective == row.collective] for row in rows}


def symmetric(rounds: Rounds) -> None:
    headings = "All-reduce", "`all_reduce` (µs)", "With its allocator", "One-shot", "Two-shot"
    for ranks, count in rounds.items():
        cells = [
            [size, microseconds(plain), *(spread(Ratio.of(each, plain)) for each in others)]
            for size, (plain, *others) in in_ranks("symmetric", ranks, count).items()
        ]
        table(f"Symmetric memory on `plug-shm`, {ranks} ranks", headings, cells)


def training(rounds: Rounds) -> None:
    for ranks, count in rounds.items():
        found = in_ranks("training", ranks, count)
        cells = [
            [name, f"{statistics.median(stock) * 1e3:.1f} ms", *(spread(Ratio.of(each, stock)) for each in others)]
            for name, (stock, *others) in found["seconds"].items()
        ]
        cells.append(["Its peak memory beyond the tensor", *(f"{kib / 1024:.1f} MiB" for kib in found["extra_kib"])])
        table(f"Steps, and a large tensor, {ranks} ranks", ["", "Stock Gloo", "`plug-gloo`", "`plug-shm`"], cells)


def overhead(rounds: Rounds) -> None:
    for count in rounds.values():  # In a process of its own, since it forks and keeps to one core.
        subprocess.run([sys.executable, Path(__file__).with_name("host_cost.py"), f"--rounds={count}"], check=True)


def streams(rounds: Rounds) -> None:
    here = Path(__file__).parent
    for count in rounds.values():
        command = [sys.executable, str(here / "stream_cost.py"), f"--rounds={count}"]
        subprocess.run([sys.executable, str(here.parent / "stand_in/run.py"), *command, "nccl"], check=True)
        subprocess.run([*command, "demo"], check=True)


def cluster(rounds: Rounds) -> None:
    from link_cost import BACKENDS, STEPS, Cell, Cluster, measure

    calls = "all_reduce", "broadcast", "all_gather", "reduce_scatter"
    cells = [Cell(call, *size) for size in ((256 << 10, 4), (4 << 20, 1)) for call in calls]
    cells += [Cell(step, 16 << 20) for step in STEPS]
    headings = ["Call", "Ranks a host", "Stock Gloo", *(f"`{name}`" for name in BACKENDS[1:])]
    with tempfile.TemporaryDirectory() as folder, Cluster(2, shared=[Path(folder)]) as hosts:
        hosts.limit(200e6)
        found = {each: measure(hosts, [each] * 2, cells, rounds[2], Path(folder)) for each in (2, 4, 8)}
        hosts.limit(None)
        hosts.delay(0.025)
        small = [Cell(call, 4096, 2) for call in (*calls, "all_to_all", "barrier")]
        delayed = measure(hosts, [4, 4], small, rounds[2], Path(folder))
    rows = [
        [
            STEPS.get(cell.call) or f"`{cell.call}`, {format_size(cell.nbytes)}",
            str(each),
            *(f"{cost.sent / cell.nbytes:.2f}, {cost.seconds * 1e3:,.0f} ms" for cost in costs[cell].values()),
        ]
        for cell in cells
        for each, costs in found.items()
    ]
    table("Two hosts at 200 Mbit/s", headings, rows)
    rows = [[f"`{cell.call}`", *(f"{cost.seconds / 0.025:.0f}" for cost in delayed[cell].values())] for cell in small]
    table("Delays of a slow link", [headings[0], *headings[2:]], rows)
    alone = "plug-shm", "plug-hybrid", f"--rounds={3 * rounds[2]}"
    both = [*map(Row.from_json, bench(*alone, *BLOCKING_CELLS)["rows"])]
    both += map(CallRow.from_json, bench(*alone, "--calls=all")["calls"])
    worst = worst_row(both, 1).ratio(1).median
    print(f"On one host plug-hybrid takes {mean_ratio(both, 1):.2f} of plug-shm's time, and {worst:.2f} at worst.\n")


def importing(rounds: Rounds) -> None:
    without, added = _import_seconds(rounds[2])
    cells = [
        [
            "`import torch`",
            f"{without * 1e3:.0f} ms",
            f"at most {added * 1e3:.1f} ms more",
            f"{1 + added / without:.3f}",
        ]
    ]
    table("Importing", ["", "Without c10dplug", "With", "Ratio"], cells)


def _import_seconds(repeats: int) -> Iterable[float]:
    """Time both parts in one process: the difference between two processes would drown in noise."""
    program = (
        "import time; a = time.perf_counter(); import torch; b = time.perf_counter(); "
        "torch._import_device_backends(); print(b - a, time.perf_counter() - b)"
    )
    variables = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    outputs = [subprocess.check_output([sys.executable, "-c", program], env=variables) for _ in range(repeats)]
    return map(statistics.median, zip(*(map(float, output.split()) for output in outputs), strict=True))


def spread(ratio: Ratio, target: float | None = None) -> str:
    return f"{judged(ratio.median, target)} ({ratio.low:.2f} to {ratio.high:.2f})"


def microseconds(rounds: Sequence[float]) -> str:
    median = statistics.median(rounds) * 1e6
    return f"{median:.1f}" if median < 100 else f"{median:.0f}"
