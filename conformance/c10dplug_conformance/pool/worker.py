"""The main loop of a rank: do what the driver asks, and say how it went."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import pkgutil
import resource
import socket
import sys
import traceback
import warnings
from collections.abc import Iterable
from dataclasses import asdict

import torch

from ..catalog import all_cases
from ..formats.frames import tracebacks_of
from ..kit.call import call_behind
from ..kit.rank import AbandonedError, Rank, Seat
from ..model import Case, Params
from ..report import Failure
from ..survey import host_environment, survey
from ..target import Target
from .channel import Channel, Message
from .console import STACKS_SIGNAL
from .debugging import Debugger

_HANDLE_FAILURES = "C10DPLUG_HANDLE_FAILURES"


class Worker:
    def __init__(self, channel: Channel, output: int, debugger: Debugger) -> None:
        self._channel, self._output, self._debugger = channel, output, debugger
        self._seat: Seat
        self._has_run_a_case = False

    def serve(self) -> None:
        while (message := self._channel.receive()) and message["type"] != "exit":
            match message["type"]:
                case "survey":
                    self._survey(message)
                case "seat":
                    target = Target.from_json(message["target"])
                    os.environ |= message["variables"]
                    for name, value in target.variables.items():
                        os.environ[name] = value.replace("{rank}", str(message["index"]))
                    self._seat = Seat(target, message["index"], message["local_index"], message["address"])
                    self._debugger.is_allowed = target.debuggable
                case "prepare" | "join" | "case" | "call":
                    self._run(message)
                # Anything else is side-channel traffic of a case that this rank has finished.

    def _survey(self, message: Message) -> None:
        backend, device = message["backend"], message["device"]
        os.environ |= message["variables"]
        try:
            _import_all(message["imports"])
            if message["options"]:
                _check_options(message["options"], backend)
            described = message["describer"] and pkgutil.resolve_name(message["describer"])(backend, device)
            if described and not described["unavailable"]:
                _import_all(described["prepare"])
        except (ImportError, RuntimeError) as error:
            self._channel.send("survey", usage_error=str(error))
            return
        facts: Message = {}
        if not (described and described["unavailable"]):
            facts = survey(backend, described["device"] if described else device, bool(described), message["imports"])
            facts["sharing_variables"] = {}
        if facts.get("units") and message["sharer"]:
            sharer = pkgutil.resolve_name(message["sharer"])
            facts["sharing_variables"] = sharer(backend, facts["device"], message["one_host"])
        imported = [getattr(sys.modules[name], "__file__", None) for name in message["imports"] if name in sys.modules]
        sources = [path.removesuffix("__init__.py") for path in imported if path]
        self._channel.send("survey", described=described, sources=sources, host=host_environment(), **facts)

    def _run(self, job: Message) -> None:
        rank = Rank(self._seat, self._channel, job.get("id") or job["type"])
        finished, result = False, None
        try:
            if job["type"] == "prepare":
                self._prepare(job["handles_failures"])
            elif job["type"] == "join":
                rank.init_process_group()
            elif job["type"] == "call":
                result = pkgutil.resolve_name(job["function"])(rank, *job["arguments"])
            else:
                rank.synchronises = job["synchronised"]
                self._check(rank, all_cases()[job["id"]], job["more"])
            finished = True
        except AbandonedError:
            pass
        except BaseException as error:  # Distributed checkpoints raise one that is no Exception.
            if isinstance(error, SystemExit) and job["type"] == "call":
                raise
            observed = f"{type(error).__name__}: {error}", traceback.format_exc(), tracebacks_of(error)
            failure = Failure(
                rank.index, "exception", "the calls of the case", "no error", *observed, call_behind(error)
            )
            rank.failures.append(failure)
        failures = [asdict(failure) for failure in rank.failures]
        self._channel.send("done", finished=finished, failures=failures, notes=rank.notes, result=result)
        if rank.leaves and rank.index:
            sys.exit()

    def _prepare(self, handles_failures: bool) -> None:
        if handles_failures:  # Or a plugin with streams would end the process. Other backends ignore it.
            os.environ[_HANDLE_FAILURES] = "1"
        else:
            os.environ.pop(_HANDLE_FAILURES, None)
        os.environ.setdefault("TORCH_FR_DUMP_ON_TIMEOUT", "0")  # Or cases would overwrite the dumps of the user's jobs.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A faulty backend can crash in hundreds of cases.
        torch.set_num_threads(1)
        _import_all(self._seat.target.imports)
        self._seat.select_device()

    def _check(self, rank: Rank, case: Case, more: Params) -> None:
        if self._has_run_a_case:  # The first keeps what the backend wrote as it started.
            os.ftruncate(self._output, 0)
        self._has_run_a_case = True
        # The suite calls deprecated forms on purpose. Setting a filter also lets each warning show again.
        warnings.simplefilter("ignore", FutureWarning)
        case.clause.check(rank, **case.params, **more)
        if not case.clause.destructive:
            rank.tidy_up()


def _check_options(name: str, backend: str) -> None:
    try:
        pkgutil.resolve_name(name)(backend)
    except Exception as error:
        raise ImportError(f"--pg-options {name}: {type(error).__name__}: {error}") from error


def _import_all(modules: Iterable[str]) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise ImportError(f"cannot import {module}: {type(error).__name__}: {error}") from error


def serve(connection: int, output: int, stacks: int, keys: int) -> None:
    """The arguments are descriptors. Returns when the driver asks for a normal exit, or is gone."""
    for descriptor in connection, output, stacks, keys:
        os.set_inheritable(descriptor, False)
    faulthandler.enable(stacks)
    faulthandler.register(STACKS_SIGNAL, stacks)
    channel = Channel(socket.socket(fileno=connection))
    with contextlib.closing(channel), open(keys, encoding="utf-8") as typed:
        debugger = Debugger(channel, typed)
        if "PYTHONBREAKPOINT" not in os.environ:
            sys.breakpointhook = debugger.set_trace
        try:
            Worker(channel, output, debugger).serve()
        except (EOFError, ConnectionError):
            sys.exit(1)


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
