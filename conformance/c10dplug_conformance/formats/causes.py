"""From failed cases to their causes: failures are one cause if their operation and their message agree."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from ..families import COLLECTIVES, FORM, MESSAGES, REDUCING, family_of
from ..model import CORE, id_order
from ..report import INITIALISING, MISSING, SYNCHRONISED
from .document import Document
from .frames import Frame, own_frames, stacks

_WRONG_VALUES = re.compile(r"elements wrong|is wrong on rank")
_ECHO = re.compile(r"rank \d+ failed first")
_NAMED = 4
#: Elsewhere a wrong value comes from what the section varies, such as strides, whichever the operation.
_OF_ARITHMETIC = "VAL", "NUM", "LIM"
#: A library's own spelling, as in ncclAllReduce.
_OPERATION_IN_A_NAME = re.compile("|".join([*COLLECTIVES, "barrier"]).replace("_", "_?"), re.IGNORECASE)
_OF_STREAMS = (
    "it passed when repeated with the device synchronised before each call and after each wait, so look for a missing "
    "dependency between streams: the operation has to follow the current stream, and a wait has to order that after it"
)


@dataclass
class Cause:
    """Its first case stands for all."""

    #: The failure of that case which the others follow from.
    failure: Document
    #: The backend's own, innermost first.
    frames: list[Frame]
    environment: Document
    cases: list[Document] = field(default_factory=list)

    @property
    def missing(self) -> str | None:
        """The method, if the cause is that the backend lacks one."""
        return self.cases[0].get("notes", {}).get(MISSING)

    @property
    def operations(self) -> list[str]:
        if self.failure["what"] == INITIALISING:
            return [INITIALISING]
        return list(dict.fromkeys(filter(None, map(_operation, self.cases))))

    @property
    def clauses(self) -> list[str]:
        return sorted({case["clause"] for case in self.cases}, key=id_order)

    @property
    def headline(self) -> str:
        failure, subjects = self.failure, self.operations or self.clauses
        subject, observed = _listed(subjects), failure["observed"].partition("\n")[0]
        s = "s" * (len(subjects) == 1 and subjects != [MESSAGES])
        if self.missing:
            return f"{self.missing} is missing: {observed[:300]}"
        if failure["kind"] == "exception":
            return f"{subject} raise{s} {_innermost_error(observed)[:300]}"
        if failure["kind"] == "crash":
            return f"{subject} end{s} the process: {observed}"
        if failure["kind"] == "blocked":
            return f"{subject}: {observed}"
        if failure["kind"] == "hang":
            return f"{subject} hang{s}"
        if has_wrong_values(failure):
            return f"{subject} give{s} wrong values{', but not when synchronised' * self.is_of_streams}"
        return f"{subject}: {failure['what'][:150]}: expected {failure['expected'][:100]}; observed {observed[:100]}"

    @property
    def call(self) -> str:
        """The first that failed."""
        if not (call := self.failure["call"]):
            return ""
        reduction = f" with {call['reduction']}" if "reduction" in call else ""
        return f"{call['op']}{reduction} on {call['dtype']} of shape {tuple(call['shape'])}"

    def conditions(self, report: Document) -> str:
        """Those that all its cases have, and without which one of them passes."""
        clauses = self.clauses
        passes = [case for case in report["cases"] if case["clause"] in clauses and case["outcome"] == "passed"]

        def apart_from(name: str, cases: list[Document]) -> set[Hashable]:
            return {(case["clause"], *((case["params"] | {name: None}).items())) for case in cases}

        first, *others = (case["params"] for case in self.cases)
        same = (name for name, value in first.items() if name != "op" and all(o.get(name) == value for o in others))
        needed = (name for name in same if apart_from(name, self.cases) & apart_from(name, passes))
        return ", ".join(f"{name}={first[name]}" for name in needed)

    @property
    def trace(self) -> list[str]:
        """A few frames, innermost first. A backend in C++ has none, and gets those that lead to it."""
        frames = self.frames
        if not frames and not self.missing and "plugin" not in self.environment and (found := stacks(self.failure)):
            frames = found[-1 if self.failure["kind"] == "hang" else 0]  # The main thread is listed last.
        return [str(frame) for frame in frames[:_NAMED]]

    @property
    def is_of_streams(self) -> bool:
        return any(SYNCHRONISED in case.get("notes", {}) for case in self.cases)

    @property
    def breaks_its_clause(self) -> bool:
        return self.failure["what"] != INITIALISING

    def fix(self, clause: Document) -> str | None:
        """The core's advice is for a method that is missing."""
        if self.missing:
            return f"Implement {self.missing}, or have a plugin derive it."
        return clause["fix"] if self.breaks_its_clause and clause["id"] != CORE else None

    @property
    def hint(self) -> str | None:
        """Where to look: at streams, or else at a plugin's hook."""
        if self.is_of_streams:
            return _OF_STREAMS
        if not (plugin := self.environment.get("plugin")):
            return None
        if self.failure["what"] == INITIALISING:
            return "look at the communicator's constructor, or the hook create_communicator"
        if called := [frame.function for frame in self.frames if frame.function in plugin["hooks"]]:
            return f"look at the hook {called[-1]}"
        native = [name for name in self.operations if _is_native(name, plugin)]
        derived = [name for name in self.operations if name not in native]
        hints = [f"look at the hook{'s' * (native != native[:1] or MESSAGES in native)} {_listed(native)}"] * bool(
            native
        )
        if set(native) - {MESSAGES} and "send" in plugin["hooks"]:
            hints.append("a call that is declined, or whose op or dtype is not declared, goes to send and recv")
        if derived:
            hints.append(f"c10dplug derives {_listed(derived)} from {_foundation(plugin)}, so look there")
        return "; ".join(hints) or None


class Causes:
    def __init__(self, environment: Document) -> None:
        self._environment = environment
        self._found: dict[Hashable, Cause] = {}
        self._broken_in_the_core: set[str | None] = set()

    def add(self, case: Document) -> Cause:
        failure, frames = _origin(case["failures"], self._environment.get("sources", ()))
        cause = self._found.setdefault(self._key(case, failure, frames), Cause(failure, frames, self._environment))
        cause.cases.append(case)
        return cause

    def _key(self, case: Document, failure: Document, frames: list[Frame]) -> Hashable:
        kind, level, operation = failure["kind"], case["level"], _operation(case)
        if method := case.get("notes", {}).get(MISSING):
            return level, method
        if kind == "exception":
            return level, kind, tuple(frames[:1]), _generalised(_innermost_error(failure["observed"]))
        if kind != "mismatch":
            return level, kind, frames[0] if frames else operation or case["clause"]
        if not has_wrong_values(failure):
            return level, kind, _generalised(re.sub(r"([\"']).*\1", "", failure["what"]))
        plugin = self._environment.get("plugin")
        if plugin and operation and not _is_native(operation, plugin):
            operation = _foundation(plugin)
        if case["clause"] == CORE:
            self._broken_in_the_core.add(operation)
        if operation in self._broken_in_the_core:
            return operation
        section = case["clause"].partition("-")[0]
        return level, operation if section in _OF_ARITHMETIC else None, section

    def all(self) -> list[Cause]:
        """Those that decide the verdict first, and otherwise in the order found."""
        return sorted(self._found.values(), key=lambda cause: cause.cases[0]["level"] != "MUST")


def causes_of(report: Document) -> list[Cause]:
    """Of the new failures."""
    causes = Causes(report["environment"])
    for case in sorted(report["cases"], key=lambda case: case["clause"] != CORE):
        if case["outcome"] == "failed":
            causes.add(case)
    return causes.all()


def is_derived(op: str, dtype: str, plugin: Document) -> bool:
    family = family_of(op) or op
    return not _is_native(family, plugin) or (family in REDUCING and dtype not in plugin["dtypes"])


def _origin(failures: list[Document], sources: Iterable[str]) -> tuple[Document, list[Frame]]:
    """Of the ranks that hang in the backend's code, the odd one out is the likeliest to hold up the others."""
    candidates = [each for each in failures if each["kind"] != "blocked"] or failures
    found = [(each, own_frames(each, tuple(sources))) for each in candidates]
    places = Counter(frames[0] for _, frames in found if frames)

    def rank(candidate: tuple[Document, list[Frame]]) -> tuple[bool, bool, bool, int]:
        failure, frames = candidate
        is_echo = bool(_ECHO.search(failure["observed"]))
        return failure["kind"] != "crash", is_echo, not frames, places[frames[0]] if frames else 0

    return min(found, key=rank)


def _operation(case: Document) -> str | None:
    """Never from the words of an error, which may name any."""
    return family_of(case["failures"][0]["call"].get("op") or str(case["params"].get("op", "")))


def has_wrong_values(failure: Document) -> bool:
    return bool(_WRONG_VALUES.search(failure["what"]) or _WRONG_VALUES.search(failure["observed"]))


def _innermost_error(observed: str) -> str:
    """A backend's error may quote the one that caused it."""
    return re.split(r" raised (?=\w+: )", observed.partition("\n")[0])[-1]


def _generalised(message: str) -> str:
    return re.sub(r"\(.*?\)|\[.*?\]|\w*\d\w*", "", _OPERATION_IN_A_NAME.sub("", FORM.sub("", message)))[:200]


def _is_native(operation: str, plugin: Document) -> bool:
    return ("send" if operation == MESSAGES else operation) in plugin["hooks"]


def _foundation(plugin: Document) -> str:
    return MESSAGES if "send" in plugin["hooks"] else "all_gather"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
