"""Print the tables of docs/performance.md and docs/clusters.md.

It needs torch 2.14 or later, a quiet machine, the wheels mpich and mpi4py for the sections mpich and mpi, and root
for the runs across two hosts.
"""

from __future__ import annotations

import argparse
import functools
import os
import sys
import time
from pathlib import Path

import sections

from c10dplug.bench.results import environment

#: Each section's rounds at two and at four ranks.
ROUNDS = {
    "overhead": {2: 25},
    "streams": {2: 25},
    "importing": {2: 3},
    "calls": {2: 11, 4: 5},
    "blocking": {2: 15, 4: 7},
    "mpich": {2: 15},
    "mpi": {2: 9},
    "symmetric": {2: 15},
    "training": {2: 9, 4: 5},
    "cluster": {2: 3},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", nargs="?", type=Path, help="draw the section blocking into this PNG, SVG or PDF")
    parser.add_argument("--only", action="append", choices=ROUNDS, help="a section to run (default: all)")
    parser.add_argument("--ranks", type=int, choices=(2, 4), help="only this many ranks (default: both)")
    parser.add_argument("--rounds", type=int, metavar="N", help="turns of each backend (default: 3 to 25)")
    options = parser.parse_args()
    chosen = [name for name in options.only or ROUNDS if options.ranks in (None, *ROUNDS[name])]
    if not chosen:
        parser.error(f"{', '.join(options.only)} runs only at 2 ranks")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"{options.plot} is no PNG, SVG or PDF; a section is chosen with --only")
    if options.plot and "blocking" not in chosen:
        parser.error("the plot is of the section blocking")

    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    os.environ |= {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    print(", ".join(f"{name} {value}" for name, value in environment().items()), "\n", flush=True)
    for name in chosen:
        section = (
            functools.partial(sections.blocking, picture=options.plot)
            if name == "blocking"
            else getattr(sections, name)
        )
        start = time.monotonic()
        section(
            {ranks: options.rounds or count for ranks, count in ROUNDS[name].items() if options.ranks in (None, ranks)}
        )
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
