"""From a request to a target: what the backend claims, on which device it runs, and with how many ranks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from .errors import CannotRunError, UsageError
from .pool.channel import Message
from .pool.job import describe_exit
from .pool.launcher import Launcher, Process
from .pool.placement import torchrun_variables
from .report import Report, Sharing
from .survey import OF_TORCH_AND_THE_SUITE, shown_variables
from .target import DEFAULT_WORLD_SIZE, Request, Target

#: The fewest that give a verdict. Ranks that share a device take turns on it, so more would be slow.
_LEAST_WORLD_SIZE = 2
_SURVEY_SECONDS = 120
_ASKED = "imports", "backend", "device", "describer", "options"


class UnknownBackendError(UsageError):
    def __init__(self, name: str, known: list[str]) -> None:
        super().__init__(f"unknown backend {name!r}")
        self.known = known


def settle(request: Request, launcher: Launcher, report: Report) -> Target:
    """What is found goes into the report, even if this raises."""
    surveys = _survey_hosts(request, launcher)
    for survey in surveys:
        _accept(request, survey, report)
    facts = surveys[0]
    report.environment |= {name: facts.get(name) for name in ("device", "device_name", "driver")}
    if (ranks_per_device := _place_ranks(request, launcher, surveys, report)) > 1:
        report.sharing = Sharing(ranks_per_device, facts["sharing_variables"])
    if facts["units"] is not None or "streams" in report.capabilities:
        report.capabilities |= {"stream-order"}
    return Target(
        backend=request.backend,
        device=facts["device"],
        world_size=report.world_size,
        capabilities=report.capabilities,
        imports=(*request.imports, *(facts["described"]["prepare"] if facts["described"] else ())),
        time_scale=request.time_scale,
        shares_device=report.sharing is not None,
        variables=report.sharing.variables if report.sharing else {},
        options=request.options,
    )


def _survey_hosts(request: Request, launcher: Launcher) -> list[Message]:
    """One survey for each host, since their devices may differ in number."""
    asked = {name: getattr(request, name) for name in _ASKED}
    asked |= {"sharer": request.sharer if request.share_device else None, "one_host": len(launcher.hosts) < 2}
    count = 1 if asked["one_host"] else sum(host["ranks"] for host in launcher.hosts)
    processes = launcher.launch(count, request.preload)
    try:
        addresses = [process.address for process in processes]
        for index, process in enumerate(processes):  # All, since a library may wait for its peers as it is imported.
            variables = torchrun_variables(addresses, index, process.local_index)
            with contextlib.suppress(ConnectionError):  # Its answer reports its death.
                process.channel.send("survey", variables=variables, **asked)
        answers = [(process, _answer(process, _SURVEY_SECONDS * request.time_scale)) for process in processes]
        return [facts for process, facts in answers if process.local_index == 0]
    finally:
        for process in processes:
            process.kill()


def _answer(process: Process, seconds: float) -> Message:
    with contextlib.suppress(EOFError, ConnectionError):
        if facts := process.channel.receive(seconds):
            return facts
    ending = describe_exit(process.exit_status(5))
    raise CannotRunError(f"importing the modules and opening the device failed: {ending}\n{process.output()}")


def _accept(request: Request, facts: Message, report: Report) -> None:
    """Note what the backend says of itself, and raise if a host cannot run it."""
    if "usage_error" in facts:
        raise UsageError(facts["usage_error"])
    names = {part.rpartition(":")[2].strip() for part in request.backend.lower().split(",")}
    report.environment["sources"] = facts["sources"]
    if described := facts["described"]:
        report.environment |= {name: described[name] for name in ("plugin", "library")}
        report.environment["sources"] += described["sources"]
        report.environment["variables"] = described["variables"] | shown_variables(OF_TORCH_AND_THE_SUITE)
        report.capabilities |= frozenset(described["capabilities"])
        report.environment |= {"distribution": described["distribution"], "device": described["device"]}
        if described["unavailable"]:
            raise CannotRunError(f"{request.backend} cannot run here: {described['unavailable']}")
    elif not names <= set(facts["known_backends"]):
        raise UnknownBackendError(request.backend, facts["known_backends"])
    elif absent := names.intersection(facts["not_built"]):
        raise CannotRunError(f"{request.backend} cannot run here: this torch was built without {min(absent)}")
    elif facts["needs_one_process"]:
        raise CannotRunError(
            f"{request.backend} cannot be judged: its ranks are threads, and the suite's are processes"
        )
    else:
        report.environment |= {name: facts[name] for name in ("distribution", "library")}
    if "device_error" in facts:
        raise UsageError(f"unknown device {facts['device']!r}: {facts['device_error']}")
    if facts["units"] == 0:
        report.environment["device"] = facts["device"]
        raise CannotRunError(f"{request.backend} cannot run here: there is no {facts['device']} device")


def _place_ranks(request: Request, launcher: Launcher, surveys: Sequence[Message], report: Report) -> int:
    """Set the world size, and return the most ranks that one accelerator gets."""
    device, units = surveys[0]["device"], surveys[0]["units"]
    advice = "--share-device lets ranks share one"
    if hosts := launcher.hosts:
        most = 1
        for host, survey in zip(hosts, surveys, strict=True):
            ranks, units = host["ranks"], survey["units"] or host["ranks"]
            if units < ranks and not request.share_device:
                raise UsageError(f"{ranks} ranks on {host['name']} need more {device} devices than {units}; {advice}")
            most = max(most, math.ceil(ranks / units))
        report.world_size = sum(host["ranks"] for host in hosts)
        report.environment["hosts"] = list(hosts)
        return most
    if units is None:
        report.world_size = request.world_size or DEFAULT_WORLD_SIZE
        return 1
    report.world_size = request.world_size or max(_LEAST_WORLD_SIZE, min(DEFAULT_WORLD_SIZE, units))
    if units < report.world_size and not request.share_device:
        report.shortfalls.append(f"{report.world_size} ranks need more {device} devices than {units}; {advice}")
        report.world_size = units
    return math.ceil(report.world_size / units)
