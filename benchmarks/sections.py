"""The tables of docs/performance.md. Each section takes the number of rounds for each number of ranks."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from launching import Unavailable, bench, in_ranks, two_hosts, under_mpiexec

from c10dplug.bench.plan import format_size
from c10dplug.bench.plot import plot
from c10dplug.bench.results import CallRow, Ratio, Row, mean_ratio, worst_row

Rounds = Mapping[int, int]


def calls(rounds: Rounds) -> None:
    backends = {
        "plug-gloo": "`plug-gloo`",
        "plug-shm": "`plug-shm`",
        "wrapped": "Stock behind `NativeCommunicator`",
        "wrapped-in-flight": "The same, with `collectives_in_flight`",
    }
    indices = range(1, 1 + len(backends))
    for ranks, count in rounds.items():
        found = bench("gloo", *backends, "--calls=all", "-w2", f"--world-size={ranks}", f"--rounds={count}")
        rows = [CallRow.from_json(row) for row in found["calls"]]
        if refused := [(row.call, timing) for row in rows for timing in row.timings if timing.unsupported]:
            raise SystemExit(f"not measured: {refused}")
        cells = [
            [f"`{row.call}`", microseconds(row.timings[0].rounds), *(spread(row.ratio(index)) for index in indices)]
            for row in rows
        ]
        cells.append(["Geometric mean", "", *(f"{mean_ratio(rows, index):.2f}" for index in indices)])
        worst = {index: worst_row(rows, index) for index in indices}
        cells.append(["Worst", "", *(f"{row.ratio(index).median:.2f} (`{row.call}`)" for index, row in worst.items())])
        table(f"The calls that training makes, {ranks} ranks", ["Call", "Stock Gloo (µs)", *backends.values()], cells)


def blocking(rounds: Rounds, picture: Path | None = None) -> None:
    names = "`plug-gloo`", "Stock with the thread policy", "`plug-shm`"
    runs = dict(_blocking_runs(rounds))
    first, rows = next(iter(runs.items()))
    cells = [
        [row.collective, format_size(row.nominal_size), microseconds(row.timings[0].rounds)]
        + [spread(row.ratio(index)) for index in (1, 2, 3)]
        for row in rows
    ]
    table(f"Blocking collectives, {first}", ["Collective", "Size", "Stock Gloo (µs)", *names], cells)
    if picture:
        panels = {row.collective: [each for each in rows if each.collective == row.collective] for row in rows}
        picture.write_bytes(plot(panels, picture.suffix))

    cells = []
    for where, found in runs.items():
        for index, name in enumerate(names[: len(found[0].timings) - 1], 1):
            worst = worst_row(found, index)
            scatters = [row for row in found if row.collective == "reduce_scatter"]
            means = (f"{mean_ratio(each, index):.2f}" for each in (found, scatters))
            cell = f"{worst.ratio(index).median:.2f} ({worst.collective}, {format_size(worst.nominal_size)})"
            cells.append([where, name, *means, cell])
    table("Over all 20 cells", ["Run", "Backend", "Geometric mean", "Of reduce-scatter", "Worst cell"], cells)


def _blocking_runs(rounds: Rounds) -> Iterator[tuple[str, list[Row]]]:
    def run(*arguments: str, hosts: object = None) -> list[Row]:
        cells = "--collective=all_reduce,all_gather,reduce_scatter,broadcast,all_to_all", "--sizes=4,64K,1M,16M"
        found = bench("gloo", "plug-gloo", "gloo-batch", *arguments, *cells, hosts=hosts)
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
            gloo, shm, _, rival = timings
            faster = (spread(Ratio.of(other.rounds, shm.rounds)) for other in (gloo, rival))
            cells.append([name, *(microseconds(timing.rounds) for timing in timings), *faster])
        table(f"Shared memory, {ranks} ranks", ["Blocking call", *times, "Gloo ÷ shm", "MPICH ÷ shm"], cells)
        if ranks > len(os.sched_getaffinity(0)):
            print("MPICH spins while it waits, so with more ranks than cores its times are the scheduler's.\n")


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
    plugins = "Blocking hooks", "Hooks that return a handle", "Hooks that return `FINISHED`"
    for ranks, count in rounds.items():
        cells = [
            [name, microseconds(hand), *(spread(Ratio.of(each, hand)) for each in others)]
            for name, (hand, *others) in in_ranks("overhead", ranks, count).items()
        ]
        table(f"A plugin that does nothing, {ranks} ranks", ["Call", "Hand-written `Backend` (µs)", *plugins], cells)

    without, added = _import_seconds(min(3, *rounds.values()))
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


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in (headings, *rows)]
    print(f"### {title}\n", lines[0], "|---" * len(headings) + "|", *lines[1:], "", sep="\n", flush=True)


def spread(ratio: Ratio) -> str:
    return f"{ratio.median:.2f} ({ratio.low:.2f} to {ratio.high:.2f})"


def microseconds(rounds: Sequence[float]) -> str:
    median = statistics.median(rounds) * 1e6
    return f"{median:.1f}" if median < 100 else f"{median:.0f}"
