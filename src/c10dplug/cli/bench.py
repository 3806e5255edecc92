"""``c10dplug bench``: time collectives, with the flags and columns of nccl-tests, or the calls that training makes."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from c10dplug.bench.job import Job
from c10dplug.bench.plan import ALLOCATOR_SUFFIX, CALLS, COLLECTIVES, DTYPES, OPS, BenchError, Plan
from c10dplug.bench.plot import panels_of, plot
from c10dplug.bench.results import Document, Row, caveats
from c10dplug.cli import launching
from c10dplug.errors import PluginError
from c10dplug_conformance.errors import CannotRunError, UsageError
from c10dplug_conformance.formats import files
from c10dplug_conformance.pool import placement
from c10dplug_conformance.pool.calling import call_on_ranks
from c10dplug_conformance.simulation import current_simulation
from c10dplug_conformance.status import ExitStatus

if TYPE_CHECKING:
    from c10dplug_conformance.kit.rank import Rank

_DEFAULT_SIZE = 2
_LONGEST_TIMEOUT = 10**6
_PLOT_SUFFIXES = ".png", ".svg", ".pdf"
_NCCL_NAMES = {"float": "float32", "double": "float64", "half": "float16"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A LIST is separated by commas, or is 'all'. Under torchrun each process is one rank. "
        "Exit status: 0 all results right, 1 wrong results or a failure, 2 usage error."
    )
    add = parser.add_argument
    add(
        "backends",
        nargs="+",
        metavar="NAME",
        help="any name that init_process_group takes; the others are compared with the first. "
        f"NAME{ALLOCATOR_SUFFIX} takes its tensors from the plugin's allocator",
    )
    add("-b", "--minbytes", type=_size, default=4, metavar="SIZE", help="first size, such as 64K (default: 4)")
    add("-e", "--maxbytes", type=_size, metavar="SIZE", help="last size (default: 16M)")
    add("-f", "--stepfactor", type=_at_least(2), default=4, metavar="N", help="factor between sizes (default: 4)")
    add("--sizes", type=_sizes, metavar="SIZE,...", help="these sizes, in place of -b, -e and -f")
    add("-n", "--iters", type=_at_least(1), metavar="N", help="calls per round (default: as many as fill 25 ms)")
    add("-w", "--warmup-iters", type=_at_least(0), default=5, metavar="N", help="untimed calls first (default: 5)")
    add("-o", "--op", type=_list_of(OPS), default="sum", metavar="LIST", help=_choices(OPS))
    add("-d", "--datatype", type=_list_of(DTYPES), default="float32", metavar="LIST", help=_choices(DTYPES))
    add("-r", "--root", type=_at_least(0), default=0, metavar="RANK", help="root of rooted collectives (default: 0)")
    add("--collective", type=_list_of(COLLECTIVES), default="all_reduce", metavar="LIST", help=_choices(COLLECTIVES))
    add(
        "--calls",
        type=_list_of(list(CALLS)),
        default=(),
        metavar="LIST",
        help=f"time the calls that training makes, in place of blocking collectives: of {', '.join(CALLS)}",
    )
    add("--rounds", type=_at_least(1), default=9, metavar="N", help="turns of each backend per size (default: 9)")
    add("--world-size", type=_at_least(1), metavar="N", help="ranks to start on this host (default: 2)")
    add("--device", type=str.lower, help="the device type to put tensors on (default: the first backend's own)")
    add("--share-device", action="store_true", help="if accelerators are too few, let several ranks use one")
    add("--import", dest="imports", action="append", default=[], metavar="MODULE", help="import first in every rank")
    launching.add_arguments(parser)
    add(
        "--timeout",
        type=_at_least(1, _LONGEST_TIMEOUT),
        default=120,
        metavar="SECONDS",
        help="limit for one call (default: 120)",
    )
    add("--json", type=Path, metavar="FILE", help="write the results as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw time against size, as PNG, SVG or PDF (needs matplotlib)")


def run(options: argparse.Namespace) -> int:
    try:
        place = None if options.launcher is not None else placement.rank_and_size(options.world_size)
        if place is None:
            return _launch(options)
        job = _job(options, place[1])
        if place[0] == 0:
            _check_outputs(job)
        return _measure(job, "env://", *place, int(os.environ.get("LOCAL_RANK", place[0])), partial(_write_files, job))
    except (BenchError, PluginError, UsageError) as error:
        _complain(error)
        return ExitStatus.USAGE_ERROR
    except CannotRunError as error:
        _complain(error)
        return ExitStatus.FAILED
    except KeyboardInterrupt:
        print("c10dplug bench: interrupted", file=sys.stderr)
        return ExitStatus.INTERRUPTED


def _launch(options: argparse.Namespace) -> ExitStatus:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.closing(launching.open_launcher(options, _DEFAULT_SIZE, live=True, variables={})) as launcher:
        size = sum(host["ranks"] for host in launcher.hosts) or options.world_size or _DEFAULT_SIZE
        _check_outputs(wanted := _job(options, size))
        job = call_on_ranks(launcher, size, f"{__name__}:be_rank", [options.invocation[2:]])
    for document in (job.results.get(0) or {}).get("documents", ()):  # Rank 0 may be on another host.
        _write_files(wanted, document)
    if not job.failures:
        return ExitStatus(max(result["status"] for result in job.results.values()))
    first = job.failures[0]
    kind, _, message = first.observed.partition(": ")
    if kind in ("BenchError", "PluginError", "UsageError"):
        raise UsageError(message)
    raise CannotRunError(f"rank {first.rank}: {first.observed}\n{first.detail}".strip())


def be_rank(rank: Rank, arguments: Sequence[str]) -> Document:
    """One of the ranks that the command has started, with the command's own arguments."""
    add_arguments(parser := argparse.ArgumentParser())
    job = _job(parser.parse_args(arguments), rank.size)
    rank.keep(store := rank.new_store())
    documents: list[Document] = []
    status = _measure(job, store, rank.index, rank.size, rank.local_index, documents.append)
    return {"status": status, "documents": documents}


def _measure(
    job: Job, meeting: Any, rank: int, size: int, local_rank: int, deliver: Callable[[Document], None]
) -> ExitStatus:
    from c10dplug.bench.rank import run_rank  # They import torch, which the command itself does not need.
    from c10dplug.cli.sharing import sharing_variables

    largest, memory = max(job.plan.sizes, default=0), os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if largest > memory:
        raise UsageError(
            f"a size of {largest / 2**30:.0f} GiB is more than this host's {memory / 2**30:.0f} GiB of memory"
        )
    rows = run_rank(job, meeting, rank, size, local_rank, deliver, sharing_variables)
    return ExitStatus.FAILED if any(timing.wrong for row in rows for timing in row.timings) else ExitStatus.OK


def _write_files(job: Job, document: Document) -> None:
    if job.json:
        files.write(job.json, (json.dumps(document, indent=1) + "\n").encode())
    if job.plot:
        panels = panels_of([Row.from_json(row) for row in document["rows"]])
        files.write(job.plot, plot(panels, job.plot.suffix, caveats(document)))


def _complain(error: object) -> None:
    print(f"c10dplug bench: error: {error}", file=sys.stderr)


def _job(options: argparse.Namespace, size: int) -> Job:
    if options.root >= size:
        raise UsageError(f"--root is {options.root}, but the ranks are 0 to {size - 1}")
    sizes, last = [options.minbytes], options.maxbytes or max(options.minbytes, 16 << 20)
    if last < options.minbytes:
        raise UsageError(f"-e ({last} bytes) is below -b ({options.minbytes} bytes)")
    while sizes[-1] * options.stepfactor <= last:
        sizes.append(sizes[-1] * options.stepfactor)
    plan = Plan(
        sizes=options.sizes or tuple(sizes),
        collectives=options.collective,
        dtypes=options.datatype,
        ops=options.op,
        root=options.root,
        warmup=options.warmup_iters,
        rounds=options.rounds,
        iterations=options.iters,
    )
    if options.calls:
        _refuse_flags_of_collectives(options)
        plan = dataclasses.replace(plan, sizes=(), collectives=(), calls=options.calls)
    simulation = current_simulation()
    return Job(
        backends=tuple(options.backends),
        plan=plan,
        device=options.device,
        imports=tuple(options.imports),
        share_device=options.share_device,
        options=options.pg_options,
        timeout=options.timeout,
        json=options.json,
        plot=options.plot,
        simulation=simulation.description if simulation else None,
    )


def _refuse_flags_of_collectives(options: argparse.Namespace) -> None:
    add_arguments(parser := argparse.ArgumentParser())
    defaults = parser.parse_args(["NAME"])
    for flag in "minbytes", "maxbytes", "stepfactor", "sizes", "op", "datatype", "root", "collective", "plot":
        if getattr(options, flag) != getattr(defaults, flag):
            raise UsageError(f"--{flag} does not go with --calls, each of which has one size, dtype and operation")


def _check_outputs(job: Job) -> None:
    """Find out now, and not after the run."""
    if job.plot and job.plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"--plot {job.plot}: the name must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if job.plot and importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib: pip install 'c10dplug[plot]'")
    outputs = {"--json": job.json, "--plot": job.plot}
    files.check_destinations({flag: path for flag, path in outputs.items() if path}, {})


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+) ?([KMG]?)(?:I?B)?", text.strip().upper())
    if not match or not int(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size above 0, such as 512, 64K, 16M or 1G")
    return int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]]


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(sorted({_size(part) for part in text.split(",")}))


def _at_least(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        if int(text) > most:
            raise argparse.ArgumentTypeError(f"{text!r} is above {most}")
        return int(text)

    return parse


def _list_of(known: Sequence[str]) -> Callable[[str], tuple[str, ...]]:
    spellings = _NCCL_NAMES | {name.lower(): name for name in known}

    def parse(text: str) -> tuple[str, ...]:
        names = known if text == "all" else [spellings.get(name, name) for name in text.lower().split(",")]
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(known)}")
        return tuple(dict.fromkeys(names))

    return parse


def _choices(known: Sequence[str]) -> str:
    return f"of {', '.join(known)} (default: {known[0]})"
