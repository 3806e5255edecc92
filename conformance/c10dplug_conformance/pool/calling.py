"""Runs a function on new ranks. The benchmark and ``c10dplug.testing`` start their ranks this way."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Sequence
from typing import Any

from ..target import Target
from .job import Job
from .launcher import Launcher
from .pool import Pool


def call_on_ranks(
    launcher: Launcher,
    size: int,
    function: str,
    arguments: Sequence[Any] = (),
    *,
    seconds: float = math.inf,
    preload: Sequence[str] = (),
    dying: Collection[int] = (),
) -> Job:
    """``function`` is ``module:name``, and takes a ``Rank`` and the arguments. They and its result have to be JSON.

    The job has the results, and the failures. The ranks in ``dying`` may end in any way, and it has their statuses.
    """
    with contextlib.closing(Pool(launcher, Target("", "cpu", size), preload)) as pool:
        return pool.call(function, arguments, seconds, dying)
