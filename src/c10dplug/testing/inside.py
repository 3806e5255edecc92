"""A rank of ``run_ranks``. Its call and its result are pickles in a folder that only the user can open."""

from __future__ import annotations

import atexit
import gc
import importlib.util
import os
import pickle
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from c10dplug.discovery import parse_backend
from c10dplug.loading import catalog
from c10dplug_conformance.kit.rank import Rank

CALL = "call"
INIT_METHOD = "TEST_INIT_METHOD"


class Location(NamedTuple):
    file: str
    module: str
    name: str


class Surroundings(NamedTuple):
    variables: dict[str, str]
    unset: list[str]
    folder: str
    path: list[str]
    #: Of the function, and of its setup. They are loaded before the arguments, which may need their files.
    locations: Sequence[Location]


class Call(NamedTuple):
    args: tuple[Any, ...]
    backend: str | None
    timeout: float
    filters: list[Any]


def result_file(rank: int) -> str:
    return f"result {rank}"


def main(rank: Rank, folder: str) -> None:
    unhandled = _note_unhandled_exceptions()
    with Path(folder, CALL).open("rb") as file:
        surroundings: Surroundings = pickle.load(file)
        for name in surroundings.unset:
            os.environ.pop(name, None)
        os.environ.update(surroundings.variables)
        os.chdir(surroundings.folder)
        sys.path[:] = surroundings.path
        function, *setups = map(load, surroundings.locations)
        call: Call = pickle.load(file)
    warnings.resetwarnings()
    warnings.filters.extend(call.filters)  # type: ignore[attr-defined]
    atexit.register(os._exit, 0)  # After the handlers that come later. Unloading torch would take a second.
    result, leaving = None, None
    try:
        result = _run(rank, function, setups, call)
    except SystemExit as request:
        leaving = SystemExit(request.code)  # Without the traceback, which keeps the function's objects alive.
    gc.collect()  # A socket or a file that was left open warns only when it is freed.
    if unhandled:
        raise RuntimeError(f"in a thread or a finalizer:\n{''.join(unhandled)}")
    if leaving:
        atexit.unregister(os._exit)  # It would replace the status.
        raise leaving
    Path(folder, result_file(rank.index)).write_bytes(pickle.dumps(result))


def _run(rank: Rank, function: Callable[..., Any], setups: Sequence[Callable[..., Any]], call: Call) -> Any:
    for setup in setups:
        setup()
    if call.backend:
        _select_device(call.backend, rank.local_index)
        dist.init_process_group(
            call.backend, os.environ[INIT_METHOD], timedelta(seconds=call.timeout), rank.size, rank.index
        )
    result = function(rank.index, *call.args)
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


def _select_device(backend: str, local_rank: int) -> None:
    """A library binds to the current device, and would find every rank on the first."""
    kinds = []
    for kind, name in parse_backend(backend):
        if name in catalog.names():
            if (variant := catalog.load(name).variant(kind)).unavailable():
                return  # Creating the group says why.
            for module in variant.info.rank_imports:
                importlib.import_module(module)
            kind = variant.info.device
        kinds.append(kind or (dist.Backend.backend_capability.get(name) or ["cpu"])[0])
    accelerator = torch.accelerator.current_accelerator()
    if accelerator and accelerator.type in kinds and (count := torch.accelerator.device_count()) > 1:
        torch.accelerator.set_device_index(local_rank % count)


def _note_unhandled_exceptions() -> list[str]:
    lines: list[str] = []

    def note(event: Any) -> None:
        if event.exc_type is not SystemExit:  # It only ends a thread.
            lines.extend(traceback.format_exception(event.exc_type, event.exc_value, event.exc_traceback))

    sys.unraisablehook = threading.excepthook = note
    return lines


def load(location: Location) -> Callable[..., Any]:
    """By its file, since pytest imports a test module under a name that no path may lead to."""
    name = "__ranks_main__" if location.module == "__main__" else location.module
    if getattr(sys.modules.get(name), "__file__", None) != location.file:
        spec = importlib.util.spec_from_file_location(name, location.file)
        assert spec is not None and spec.loader is not None
        spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
    return getattr(sys.modules[name], location.name)
