"""Print the tables of docs/performance.md: ``python benchmarks/run.py [PLOT.png]``.

It needs torch 2.14 or later, the wheels mpich and mpi4py, a quiet machine, and root for the table of two hosts.
"""

from __future__ import annotations

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from c10dplug.bench.plan import format_size
from c10dplug.bench.plot import plot
from c10dplug.bench.results import Ratio, Row, environment, mean_ratio

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests/support"))
from hosts import Unavailable, torchrun_on, two_hosts  # noqa: E402

CELLS = ["--collective=all_reduce,all_gather,reduce_scatter,broadcast,all_to_all", "--sizes=4,64K,1M,16M"]


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (headings, *rows)]
    print(f"### {title}\n", lines[0], "|---" * len(headings) + "|", *lines[1:], "", sep="\n", flush=True)


def spread(ratio: Ratio) -> str:
    return f"{ratio.median:.2f} ({ratio.low:.2f} to {ratio.high:.2f})"


def bench(folder: Path, *arguments: str, hosts: Any = None) -> list[Row]:
    command = ["-m", "c10dplug", "bench", *arguments, *CELLS, "--import=contestants", f"--json={folder / 'bench.json'}"]
    if hosts is None:
        subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL, timeout=1800)
    elif failed := [output for status, output in torchrun_on(hosts, command) if status]:
        raise SystemExit(failed[0])
    return [Row.from_json(row) for row in json.loads((folder / "bench.json").read_text())["rows"]]


def against_gloo(folder: Path) -> list[Row]:
    rows = bench(folder, "gloo", "plug-gloo", "gloo-batch", "plug-shm", "--rounds=21")
    cells = [
        [row.collective, format_size(row.nominal_size), f"{row.timings[0].seconds * 1e6:.0f}"]
        + [spread(row.ratio(index)) for index in (1, 2, 3)]
        for row in rows
    ]
    names = "`plug-gloo`", "Stock with the thread policy", "`plug-shm`"
    table("Two ranks", ["Collective", "Size", "Stock Gloo (µs)", *names], cells)

    runs = {"2 ranks": rows, "4 ranks": bench(folder, "gloo", "plug-gloo", "gloo-batch", "plug-shm", "--world-size=4")}
    try:
        with two_hosts() as hosts:
            runs["2 network namespaces"] = bench(folder, "gloo", "plug-gloo", "gloo-batch", "--rounds=15", hosts=hosts)
    except Unavailable as error:
        print(f"No run across hosts: {error}\n")
    summaries = []
    for where, found in runs.items():
        for index, name in list(enumerate(names, 1))[: len(found[0].timings) - 1]:
            worst = max(found, key=lambda row, index=index: row.ratio(index).median)
            scatters = [row for row in found if row.collective == "reduce_scatter"]
            means = (f"{mean_ratio(each, index):.2f}" for each in (found, scatters))
            cell = f"{worst.ratio(index).median:.2f} ({worst.collective}, {format_size(worst.nominal_size)})"
            summaries.append([where, name, *means, cell])
    table("Over all 20 cells", ["Run", "Backend", "Geometric mean", "Of reduce-scatter", "Worst cell"], summaries)
    return rows


def under_mpiexec(folder: Path) -> None:
    launcher = [str(Path(sys.executable).with_name("mpiexec")), "-hosts", "127.0.0.1", "-iface", "lo", "-n", "2"]
    subprocess.run([*launcher, sys.executable, str(HERE / "ranks_side.py"), str(folder)], check=True, timeout=1800)
    results = json.loads((folder / "results.json").read_text())

    cells = []
    for row in map(Row.from_json, results["shm"]):
        if any(timing.wrong for timing in row.timings):
            raise SystemExit(f"wrong results: {row}")
        gloo, shm, _, mpich = row.timings
        times = (f"{timing.seconds * 1e6:.0f}" for timing in row.timings)
        faster = (spread(Ratio.of(other.rounds, shm.rounds)) for other in (gloo, mpich))
        cells.append([format_size(row.nominal_size), *times, *faster])
    headings = (
        "Stock Gloo (µs)",
        "`plug-shm` (µs)",
        "With its allocator (µs)",
        "MPICH (µs)",
        "Gloo ÷ shm",
        "MPICH ÷ shm",
    )
    table("All-reduce in shared memory", ["Size", *headings], cells)

    cells = [
        [name, f"{statistics.median(stock) * 1e3:.0f} ms", *(spread(Ratio.of(each, stock)) for each in others)]
        for name in ("DDP step", "FSDP2 step", "160 MiB all-reduce")
        for stock, *others in [results[name]]
    ]
    cells.append(["Its peak memory beyond the tensor", *(f"{kib / 1024:.1f} MiB" for kib in results["extra_kib"])])
    table("Training, and a large tensor", ["", "Stock Gloo", "`plug-gloo`", "`plug-shm`"], cells)

    hand, plugin = results["idle"]
    times = (f"{statistics.median(each) * 1e6:.1f} µs" for each in (hand, plugin))
    cells = [["A blocking `all_reduce` that does nothing", *times, spread(Ratio.of(plugin, hand))], import_cost()]
    table("The framework's cost", ["", "Without c10dplug", "With", "Ratio"], cells)


def import_cost() -> list[str]:
    """Time both parts in one process: the difference between two processes would drown in noise."""
    program = (
        "import time; a = time.perf_counter(); import torch; b = time.perf_counter(); "
        "torch._import_device_backends(); print(b - a, time.perf_counter() - b)"
    )
    variables = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    outputs = (subprocess.check_output([sys.executable, "-c", program], env=variables, text=True) for _ in range(7))
    without, added = map(
        statistics.median, zip(*(map(float, re.split(r"\s+", o.strip())) for o in outputs), strict=True)
    )
    return [
        "`import torch`",
        f"{without * 1e3:.0f} ms",
        f"at most {added * 1e3:.1f} ms more",
        f"{1 + added / without:.3f}",
    ]


def main() -> None:
    os.environ |= {"PYTHONPATH": str(HERE), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    print(", ".join(f"{name} {value}" for name, value in environment().items()), "\n")
    with tempfile.TemporaryDirectory() as folder:
        under_mpiexec(Path(folder))
        rows = against_gloo(Path(folder))
    if len(sys.argv) > 1:
        path, names = Path(sys.argv[1]), dict.fromkeys(row.collective for row in rows)
        path.write_bytes(plot({name: [row for row in rows if row.collective == name] for name in names}, path.suffix))


if __name__ == "__main__":
    main()
