"""The main loop of a rank: do what the driver asks, and say how it went."""

from __future__ import annotations

import faulthandler
import importlib
import os
import pkgutil
import resource
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Iterable
from dataclasses import asdict

import torch

from ..catalog import all_cases
from ..kit.rank import AbandonedError, Rank, Seat
from ..report import Failure
from ..survey import survey
from ..target import Target
from .channel import Channel, Message


class Worker:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._seat: Seat

    def serve(self) -> None:
        while (message := self._channel.receive()) and message["type"] != "exit":
            match message["type"]:
                case "survey":
                    self._survey(message)
                case "seat":
                    target = Target.from_json(message["target"])
                    for name, value in target.variables.items():
                        os.environ[name] = value.replace("{rank}", str(message["index"]))
                    self._seat = Seat(target, message["index"], message["local_index"], message["address"])
                case "prepare" | "join" | "case":
                    self._run(message)
                # Anything else is side-channel traffic of a case that this rank has finished.

    def _survey(self, message: Message) -> None:
        backend, device = message["backend"], message["device"]
        try:
            _import_all(message["imports"])
            described = message["describer"] and pkgutil.resolve_name(message["describer"])(backend, device)
            if described and not described["unavailable"]:
                _import_all(described["prepare"])
        except (ImportError, RuntimeError) as error:
            self._channel.send("survey", usage_error=str(error))
            return
        facts: Message = {}
        if not (described and described["unavailable"]):
            facts = survey(backend, described["device"] if described else device) | {"sharing_variables": {}}
        if facts.get("units") and message["sharer"]:
            sharer = pkgutil.resolve_name(message["sharer"])
            facts["sharing_variables"] = sharer(backend, facts["device"], message["one_host"])
        self._channel.send("survey", described=described, **facts)

    def _run(self, job: Message) -> None:
        rank = Rank(self._seat, self._channel, job.get("id") or job["type"])
        finished = False
        try:
            if job["type"] == "prepare":
                _import_all(self._seat.target.imports)
                self._seat.select_device()
            elif job["type"] == "join":
                rank.init_process_group()
            else:
                case = all_cases()[job["id"]]
                case.clause.check(rank, **case.params)
                if not case.clause.destructive:
                    rank.tidy_up()
            finished = True
        except AbandonedError:
            pass
        except BaseException as error:  # Distributed checkpoints raise one that is no Exception.
            summary = f"{type(error).__name__}: {error}"
            rank.failures.append(
                Failure(rank.index, "exception", "the calls of the case", "no error", summary, traceback.format_exc())
            )
        failures = [asdict(failure) for failure in rank.failures]
        self._channel.send("done", finished=finished, failures=failures, notes=rank.notes)


def _import_all(modules: Iterable[str]) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise ImportError(f"cannot import {module}: {type(error).__name__}: {error}") from error


def serve(connection: socket.socket) -> None:
    """Returns when the driver asks for a normal exit, or is gone."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A faulty backend can crash in hundreds of cases.
    warnings.simplefilter("ignore", FutureWarning)  # The suite calls deprecated forms on purpose.
    torch.set_num_threads(1)
    try:
        Worker(Channel(connection)).serve()
    except (EOFError, ConnectionError):
        sys.exit("the driver is gone")


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
