"""``C10DPLUG_LOG=debug``: a line for each call of a hook, and one for its end."""

from __future__ import annotations

import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from c10dplug.errors import PluginError
from c10dplug.hookspec import GroupContext, ReduceOp
from c10dplug.runtime.health import summary

_LEVELS = "debug", "info", "warning", "error", "critical"
#: These are called again and again, so they get a line only when they have news.
_REPEATED = "poll", "get_error"

_log = logging.getLogger("c10dplug")


def is_tracing() -> bool:
    if level := os.environ.get("C10DPLUG_LOG", "").strip().lower():
        _set_level(level)
    return _log.isEnabledFor(logging.DEBUG)


@functools.cache
def _set_level(level: str) -> None:
    if level not in _LEVELS:
        raise PluginError(f"C10DPLUG_LOG is {level!r}, and not one of {', '.join(_LEVELS)}")
    _log.setLevel(level.upper())
    if not _log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s.%(msecs)03d %(message)s", "%H:%M:%S"))
        _log.addHandler(handler)
        _log.propagate = False


def trace(who: str, hook: str, arguments: Mapping[str, Any], call: Callable[[], Any]) -> Any:
    """The lines are made at once, so that no log record keeps a tensor."""
    listed = ", ".join(f"{name}={_show(value)}" for name, value in arguments.items())
    opening = f"{who} thread {threading.get_native_id()}: {hook}({listed})"
    if hook not in _REPEATED:
        _log.debug("%s", opening)
    began = time.perf_counter()

    def ended(how: str) -> None:
        _log.debug("%s %s after %.0f us", opening, how, (time.perf_counter() - began) * 1e6)

    try:
        result = call()
    except BaseException as error:
        ended(f"raised {summary(error)}")
        raise
    if hook not in _REPEATED or result:
        ended(f"returned {_show(result)}")
    return result


def _show(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}[{value.numel()}]"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_show, value))}]"
    if isinstance(value, GroupContext):
        return f"<rank {value.rank} of {value.size}>"
    return value.name if isinstance(value, ReduceOp) else repr(value)
