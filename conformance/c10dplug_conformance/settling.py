"""From a request to a target: what the backend claims, on which device it runs, and with how many ranks."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence

from .differences import differences_between, variables_of
from .errors import CannotRunError, UsageError
from .pool.channel import Message, readable
from .pool.job import describe_exit
from .pool.launcher import Launcher, Process
from .pool.placement import torchrun_variables
from .report import Report, Sharing
from .survey import OF_TORCH_AND_THE_SUITE
from .target import DEFAULT_WORLD_SIZE, Request, Target
from .variables import shown_variables

#: The fewest that give a verdict. Ranks that share a device take turns on it, so more would be slow.
_LEAST_WORLD_SIZE = 2
_SURVEY_SECONDS = 120
_ASKED = "imports", "backend", "device", "describer", "options"


class UnknownBackendError(UsageError):
    def __init__(self, name: str, known: list[str], where: str) -> None:
        super().__init__(f"unknown backend {name!r}" + ("" if where == "here" else f" {where}"))
        self.known = known


def settle(request: Request, launcher: Launcher, report: Report) -> Target:
    """What is found goes into the report, even if this raises."""
    surveys = _survey_hosts(request, launcher)
    names = [host["name"] for host in launcher.hosts]
    if names:
        report.environment["hosts"] = list(launcher.hosts)
    for index, survey in reversed(list(enumerate(surveys))):  # The report keeps what the first host says.
        _accept(request, survey, report, f"on {names[index]}" if names[1:] else "here")
    facts = surveys[0]
    if names:  # The command may run on a host that has no rank.
        if differences := differences_between(names, surveys, report.environment):
            report.environment["differences"] = differences
        report.environment |= {name: facts["host"][name] for name in ("platform", "cpus")}
        report.environment["variables"] = variables_of(facts)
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
        answers = _answers(processes, _SURVEY_SECONDS * request.time_scale)
        return [answers[index] for index, process in enumerate(processes) if process.local_index == 0]
    finally:
        for process in processes:
            process.kill()


def _answers(processes: Sequence[Process], seconds: float) -> dict[int, Message]:
    """In whatever order they come, since the others may be waiting for a rank that has died."""
    awaited = {process.channel: index for index, process in enumerate(processes)}
    answers, deadline = {}, time.monotonic() + seconds
    while awaited:
        channel = next(iter(readable(list(awaited), deadline - time.monotonic()) or awaited))
        index = awaited.pop(channel)
        answers[index] = _answer(
            processes[index], f" on rank {index} ({processes[index].address})" * (len(processes) > 1)
        )
    return answers


def _answer(process: Process, where: str) -> Message:
    with contextlib.suppress(EOFError, ConnectionError):
        if facts := process.channel.receive(0):
            return facts
    ending = describe_exit(process.exit_status(5))
    raise CannotRunError(f"importing the modules and opening the device failed{where}: {ending}\n{process.output()}")


def _accept(request: Request, facts: Message, report: Report, where: str) -> None:
    """Note what the backend says of itself, and raise if a host cannot run it."""
    if "usage_error" in facts:
        raise UsageError(facts["usage_error"] if where == "here" else f"{where}: {facts['usage_error']}")
    names = {part.rpartition(":")[2].strip() for part in request.backend.lower().split(",")}
    report.environment["sources"] = facts["sources"]
    if described := facts["described"]:
        report.environment |= {name: described[name] for name in ("plugin", "library")}
        report.environment["sources"] += described["sources"]
        report.environment["variables"] = described["variables"] | shown_variables(OF_TORCH_AND_THE_SUITE)
        report.capabilities |= frozenset(described["capabilities"])
        report.environment |= {"distribution": described["distribution"], "device": described["device"]}
        if described["unavailable"]:
            raise CannotRunError(f"{request.backend} cannot run {where}: {described['unavailable']}")
    elif not names <= set(facts["known_backends"]):
        raise UnknownBackendError(request.backend, facts["known_backends"], where)
    elif absent := names.intersection(facts["not_built"]):
        raise CannotRunError(f"{request.backend} cannot run {where}: this torch was built without {min(absent)}")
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
        raise CannotRunError(f"{request.backend} cannot run {where}: there is no {facts['device']} device")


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
        return most
    if units is None:
        report.world_size = request.world_size or DEFAULT_WORLD_SIZE
        return 1
    report.world_size = request.world_size or max(_LEAST_WORLD_SIZE, min(DEFAULT_WORLD_SIZE, units))
    if units < report.world_size and not request.share_device:
        report.shortfalls.append(f"{report.world_size} ranks need more {device} devices than {units}; {advice}")
        report.world_size = units
    return math.ceil(report.world_size / units)
