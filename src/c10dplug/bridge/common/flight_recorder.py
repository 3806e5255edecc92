"""Join the plugins' flight recorder to torch's own."""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable
from typing import Any

from c10dplug.bridge.common.access import backends_in
from c10dplug.bridge.common.backend import creating
from c10dplug.bridge.patching import adopt
from c10dplug.runtime.recorder import trace


def dump(stock: Any, *args: Any, **kwargs: Any) -> bytes:
    def ours(
        includeCollectives: Any = None, includeStackTraces: Any = None, onlyActive: Any = None, backend: str = "gloo"
    ) -> dict[str, Any]:
        return _snapshot(includeCollectives, includeStackTraces, onlyActive, backend)

    return _joined(stock, ours, pickle, args, kwargs)  # What is unpickled is what this process has just pickled.


def dump_json(stock: Any, *args: Any, **kwargs: Any) -> bytes:
    def ours(includeCollectives: Any = None, onlyActive: Any = None, backend: str = "gloo") -> dict[str, Any]:
        return _snapshot(includeCollectives, False, onlyActive, backend)

    joined = _joined(stock, ours, json, args, kwargs)
    return joined.encode() if isinstance(joined, str) else joined


def _joined(stock: Any, snapshot: Callable[..., dict[str, Any]], codec: Any, args: Any, kwargs: Any) -> Any:
    theirs, ours = stock(*args, **kwargs), snapshot(*args, **kwargs)
    if not ours["pg_config"]:
        return theirs
    joined = codec.loads(theirs)
    joined["pg_config"] = joined.get("pg_config", {}) | ours["pg_config"]
    if "entries" in ours:
        # A backend that a plugin wraps is in no group, so its entries have no group's name.
        named = [entry for entry in joined.get("entries", ()) if entry["process_group"][0]]
        joined["entries"] = sorted(named + ours["entries"], key=lambda entry: entry["time_created_ns"])
    return codec.dumps(joined)


def _snapshot(entries: bool | None, stacks: bool | None, only_active: bool | None, backend: str) -> dict[str, Any]:
    found = trace.snapshot(lambda log: backend in ("gloo", log.backend, trace.stock_backend(log)))
    if entries is False:
        del found["entries"]
        return found
    found["entries"] = [entry for entry in found["entries"] if not (only_active and entry["retired"])]
    if stacks is False:
        for entry in found["entries"]:
            del entry["frames"]
    return found


def attach(stock: Any, group: Any, *args: Any, **kwargs: Any) -> None:
    ours = backends_in(adopt(group) if creating.ours else group)
    if ours and len(ours) == len(group._device_types):
        return
    # torch's abort hook holds the GIL while it waits for a thread that needs it, so a plugin does not take that one.
    outer, creating.recorder = creating.recorder, True
    try:
        stock(group, *args, **kwargs)
    finally:
        creating.recorder = outer
