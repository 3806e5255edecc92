"""``c10dplug conform``: judge a backend against the specification."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path

from c10dplug.cli import launching
from c10dplug.cli.requests import OF_PLUGINS, repeating_command
from c10dplug_conformance import last_failed
from c10dplug_conformance.commands import Start
from c10dplug_conformance.errors import CannotRunError, UsageError
from c10dplug_conformance.formats import document, files
from c10dplug_conformance.pool.cluster import Cluster
from c10dplug_conformance.pool.launcher import Launcher
from c10dplug_conformance.pool.placement import Placement
from c10dplug_conformance.profile import Profile, load_profile
from c10dplug_conformance.report import Outcome, Part, Report
from c10dplug_conformance.simulation import current_simulation
from c10dplug_conformance.status import ExitStatus
from c10dplug_conformance.target import DEFAULT_WORLD_SIZE, Request

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_MOST_PARTS = 1000
_FORMATS = {"json": "JSON", "junit": "JUnit XML", "html": "one HTML page", "badge": "an SVG badge"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 conformant, 1 nonconformant, 2 usage error, 3 incomplete."
    add = parser.add_argument
    add("backend", nargs="?", metavar="NAME", help="any name that init_process_group takes")
    add("--world-size", type=_positive_integer, metavar="N", help="ranks (default: 4, or one per accelerator up to 4)")
    add("--device", type=_device_type, help="the device type to put tensors on (default: the backend's own)")
    add("--share-device", action="store_true", help="if accelerators are too few, let several ranks use one")
    add("--part", type=_part, metavar="I/N", help="run one of N parts, for `c10dplug report --merge` to put together")
    add("--quick", action="store_true", help="run a sample of the cases; this cannot end as conformant")
    add("-k", dest="keyword", metavar="EXPR", help="run the cases whose ids match, as in pytest: 'REG and not gather'")
    add("--large", action="store_true", help="also run the cases that need much memory or time")
    add("--last-failed", action="store_true", help="run only the cases of this backend that failed last time")
    add("-x", dest="exit_first", action="store_true", help="stop at the first failure")
    add("-s", dest="live", action="store_true", help="show what the ranks write as they write it")
    add("--keep-going", action="store_true", help="run every case, even those like others that failed or hung")
    add("--strict", action="store_true", help="exit 1 for a failed SHOULD too")
    launching.add_arguments(parser)
    add("--import", dest="imports", action="append", default=[], metavar="MODULE", help="import first in every rank")
    add("--profile", type=Path, metavar="FILE", help="TOML file of capabilities and known failures, 'gloo' or 'nccl'")
    add("--draft-profile", type=Path, metavar="FILE", help="write what the run finds as a profile")
    add("--only-new-failures", action="store_true", help="do not exit 1 for the profile's known deviations")
    add("--time-scale", type=_time_scale, default=1.0, metavar="X", help="multiply every deadline, for slow machines")
    for name, description in _FORMATS.items():
        add(f"--{name}", type=Path, metavar="FILE", help=f"write the report as {description}")
    add("--explain", metavar="ID", help="print a clause, why it exists and how to fix a failure, and run nothing")


def run(options: argparse.Namespace) -> int:
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Under nohup it stays ignored.
            signal.signal(number, _interrupt)
    try:
        if options.explain:
            from c10dplug_conformance.specification import explain

            print(explain(options.explain))
            return ExitStatus.OK
        if options.backend is None:
            raise UsageError("name the backend to judge; `c10dplug list` shows them")
        placement = Placement.from_environment(options.world_size)
        if placement is None:
            if options.last_failed and options.world_size is None:
                options.world_size = min(last_failed.failed_last(options.backend).values(), default=None)
            with contextlib.closing(launching.open_launcher(options, DEFAULT_WORLD_SIZE, options.live)) as launcher:
                return _drive(options, launcher)
        if options.launcher is not None:
            raise UsageError("--launcher starts the ranks itself, so run this command without torchrun")
        options.world_size = placement.size  # For the commands that repeat a case.
        return Cluster.run(
            placement, options.time_scale, options.live, lambda cluster: _drive(options, cluster, cluster.starts())
        )
    except UsageError as error:
        print(f"c10dplug conform: error: {error}", file=sys.stderr)
        return ExitStatus.USAGE_ERROR
    except (CannotRunError, KeyboardInterrupt) as error:
        print(f"c10dplug conform: {str(error) or 'interrupted'}", file=sys.stderr)
        return ExitStatus.INCOMPLETE


def _drive(options: argparse.Namespace, launcher: Launcher, starts: tuple[Start, ...] = ()) -> int:
    profile, simulation = _profile(options), current_simulation()
    outputs = {f"--{name}": path for name, path in _report_paths(options).items()}
    if options.draft_profile:
        outputs["--draft-profile"] = options.draft_profile
    files.check_destinations(outputs, {"--profile": options.profile} if options.profile else {})
    try:
        report = _judge(options, profile, launcher, starts)
    except KeyboardInterrupt:
        report = Report(options.backend, [], part=Part(*options.part) if options.part else None)
        report.simulation = simulation.description if simulation else None
        report.stop("the run was interrupted")
        files.write_reports(report.to_json(), _report_paths(options))
        raise
    if options.strict and any(result.outcome is Outcome.FAILED for result in report.results):
        return ExitStatus.FAILED
    return report.exit_status(options.only_new_failures)


def _report_paths(options: argparse.Namespace) -> dict[str, Path]:
    return {name: path for name in _FORMATS if (path := getattr(options, name))}


def _judge(options: argparse.Namespace, profile: Profile, launcher: Launcher, starts: tuple[Start, ...]) -> Report:
    # These import torch, which the launcher's server is doing at the same time.
    from c10dplug_conformance.drafting import draft_profile
    from c10dplug_conformance.session import Session
    from c10dplug_conformance.settling import UnknownBackendError
    from c10dplug_conformance.terminal import Terminal

    from . import backends

    with contextlib.closing(Terminal(shares_screen=options.live)) as terminal:
        try:
            report = Session(_request(options, starts), profile, launcher, terminal).run()
        except UnknownBackendError as error:
            known = ", ".join(sorted({*error.known, *backends.known_names()}))
            raise UsageError(f"{error}; known backends: {known}. --import MODULE can register another") from None
    _ignore_stop_signals()
    last_failed.remember(report)
    stored = report.to_json()
    try:
        files.write_reports(stored, _report_paths(options))
        if options.draft_profile and report.world_size:
            caveats = "".join(f"# {document.printable(' '.join(line.split()))}\n" for line in document.caveats(stored))
            files.write(options.draft_profile, (caveats + draft_profile(report)).encode())
    finally:
        terminal.summarise(stored, options.json)
    return report


def _request(options: argparse.Namespace, starts: tuple[Start, ...]) -> Request:
    only = frozenset(last_failed.failed_last(options.backend)) if options.last_failed else None
    if options.last_failed and not only:
        raise UsageError(f"--last-failed: no failure of {options.backend} is on record")
    flags = [
        ("--world-size", options.world_size),
        ("--device", options.device),
        *(("--import", module) for module in options.imports),
        ("--profile", options.profile or options.draft_profile),  # A draft has the capabilities that were found.
        ("--launcher", options.launcher),
        ("--pg-options", options.pg_options),
        ("--time-scale", options.time_scale if options.time_scale != 1 else None),
        ("--share-device", options.share_device),
    ]
    address = options.launcher and os.environ.get("MASTER_ADDR")  # Ranks on other hosts cannot start without it.
    of_plugins = dict(OF_PLUGINS)
    if not options.imports:  # An import may change the framework, as a seeded fault does.
        of_plugins["preload"] += (f"{__package__}.preload_bridge",)
    return Request(
        backend=options.backend,
        device=options.device,
        world_size=options.world_size,
        imports=tuple(options.imports),
        share_device=options.share_device,
        probe=options.profile is None,
        options=options.pg_options,
        quick=options.quick,
        large=options.large,
        keyword=options.keyword,
        only=only,
        exit_first=options.exit_first,
        keep_going=options.keep_going or options.draft_profile is not None,
        part=options.part,
        time_scale=options.time_scale,
        command=(*([f"MASTER_ADDR={address}"] if address else []), *repeating_command(options.backend, flags)),
        starts=starts,
        invocation=options.invocation,
        **of_plugins,
    )


def _profile(options: argparse.Namespace) -> Profile:
    if options.last_failed and options.part:
        raise UsageError("--last-failed differs from one machine and run to the next, so it takes no --part")
    if options.draft_profile and options.profile:
        raise UsageError("--draft-profile starts from nothing, so it takes no --profile")
    if options.draft_profile and options.part:
        raise UsageError("--draft-profile needs every failure in one run, so it takes no --part")
    if options.draft_profile and options.draft_profile.is_file():
        raise UsageError(f"--draft-profile would overwrite {options.draft_profile}, which may hold your reasons")
    if options.profile is None:
        if options.only_new_failures:
            raise UsageError("--only-new-failures needs a --profile that lists the known ones")
        return Profile()
    profile = load_profile(options.profile)
    if profile.backend and profile.backend.lower() not in options.backend.lower().replace(",", ":").split(":"):
        raise UsageError(f"{options.profile}: 'backend' is {profile.backend!r}, but this run is of {options.backend!r}")
    return profile


def _interrupt(number: int, frame: object) -> None:
    _ignore_stop_signals()  # A second Ctrl-C must not cost the report.
    raise KeyboardInterrupt


def _ignore_stop_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _part(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count) <= _MOST_PARTS):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N, such as 2/4, with 1 <= I <= N <= {_MOST_PARTS}")
    return int(index), int(count)


def _time_scale(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1000:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most 1000")


def _device_type(text: str) -> str:
    if ":" in text:
        raise argparse.ArgumentTypeError(f"give a type such as {text.partition(':')[0]!r}; each rank picks its index")
    return text.lower()
