"""What a run is asked to judge, and what it settles on once it has looked at the machine."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from .commands import Start

DEFAULT_WORLD_SIZE = 4


@dataclass(frozen=True)
class Request:
    """The user's choices, and what is known of the backend beforehand. ``None`` leaves a choice to the suite."""

    backend: str
    device: str | None = None
    world_size: int | None = None
    imports: tuple[str, ...] = ()
    #: ``module:function``, which a rank calls after the imports with the backend and the device. It returns None, or
    #: what the backend says of itself: see ``settling.py``.
    describer: str | None = None
    #: Let several ranks use one accelerator, if there are too few.
    share_device: bool = False
    #: ``module:function``, which a rank calls with the backend, the device and whether all ranks are on one host. It
    #: returns the environment variables that ranks need to share a device.
    sharer: str | None = None
    #: Modules that ranks will import, and that are safe to import before a fork: a hint, for speed.
    preload: tuple[str, ...] = ()
    #: Find out the capabilities of a backend that does not describe itself, by trying them.
    probe: bool = False
    #: ``module:function``, which each rank calls with the backend for the ``pg_options`` of every group.
    options: str | None = None
    quick: bool = False
    large: bool = False
    keyword: str | None = None
    #: The ids of the only cases to run.
    only: frozenset[str] | None = None
    exit_first: bool = False
    #: Skip no case for being like those that have failed, and never stop early.
    keep_going: bool = False
    #: Run only one part of the cases: its number, from 1, and how many there are.
    part: tuple[int, int] | None = None
    time_scale: float = 1.0
    #: The words of a command that repeats this run, without its filters and report files.
    command: tuple[str, ...] = ()
    #: How each host starts that command, if several have to.
    starts: tuple[Start, ...] = ()
    #: The words that the user typed.
    invocation: tuple[str, ...] = ()


@dataclass(frozen=True)
class Target:
    """Everything that a rank needs to know."""

    backend: str
    device: str
    world_size: int
    capabilities: frozenset[str] = frozenset()
    #: The forms that the backend lacks. Cases that go through many forms leave these out.
    missing: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    time_scale: float = 1.0
    #: Several ranks use one accelerator.
    shares_device: bool = False
    #: Each rank sets these before it imports anything, with its own number in place of ``{rank}``.
    variables: dict[str, str] = field(default_factory=dict)
    options: str | None = None
    #: ``breakpoint()`` may stop a rank.
    debuggable: bool = False

    @property
    def has_streams(self) -> bool:
        """Whether the host can run ahead of the device, whatever the backend claims."""
        return "stream-order" in self.capabilities

    @property
    def keeps_groups_apart(self) -> bool:
        """On an accelerator, an operation that is stuck can hold up a stream or the whole device."""
        return self.device == "cpu" and not self.has_streams

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"capabilities": sorted(self.capabilities)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Target:
        converted: dict[str, Any] = {name: tuple(fields[name]) for name in ("missing", "imports")}
        converted["capabilities"] = frozenset(fields["capabilities"])
        return cls(**fields | converted)
