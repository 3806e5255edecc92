"""Where the hosts of a run differ, by what a rank on each has found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .pool.channel import Message
from .survey import OF_TORCH_AND_THE_SUITE

#: The command chooses the cases, so these matter there too.
_OF_THE_COMMAND = "torch", "suite", "revision"


def variables_of(survey: Message) -> dict[str, str]:
    found = survey["host"]["variables"]
    if not survey["described"]:
        return found
    common = {name: value for name, value in found.items() if name.startswith(OF_TORCH_AND_THE_SUITE)}
    return survey["described"]["variables"] | common


def differences_between(
    names: Sequence[str], surveys: Sequence[Message], of_the_command: Mapping[str, Any]
) -> dict[str, dict[str, list[str]]]:
    """For each fact or variable that has several values, the hosts that have each."""
    hosts = [(name, _facts(survey)) for name, survey in zip(names, surveys, strict=True)]
    differences = {}
    for fact in dict.fromkeys(fact for _, facts in hosts for fact in facts):
        holders: dict[str, list[str]] = {}
        for name, facts in hosts:
            holders.setdefault("(unset)" if facts.get(fact) is None else str(facts[fact]), []).append(name)
        if fact in _OF_THE_COMMAND:
            holders.setdefault(of_the_command[fact], ["the command's host"])
        if len(holders) > 1:
            differences[fact] = holders
    return differences


def _facts(survey: Message) -> dict[str, Any]:
    origin = survey["described"] or survey
    return {
        **{name: value for name, value in survey["host"].items() if name != "variables"},
        **{name: origin.get(name) for name in ("distribution", "library")},
        **{name: survey.get(name) for name in ("device_name", "driver")},
        "capabilities": " ".join(origin.get("capabilities", ())),
        **variables_of(survey),
    }
