"""Asks the stand-in what happened in this process. It can be imported anywhere, and used under ``run.py``."""

from __future__ import annotations

import ctypes
import functools
from types import SimpleNamespace

_OPS = "sum", "prod", "max", "min", "avg", "premul_sum"
_DTYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
)
_MOST_GPUS = 64


class Call(SimpleNamespace):
    """A call of NCCL: its ``name``, and an attribute for each argument.

    ``comm`` numbers this process's communicators from 1. ``op`` and ``dtype`` are names, such as "avg" and "bfloat16".
    The rest are integers: ``count``, ``root``, ``peer``, ``input``, ``output`` and ``stream`` of an operation,
    ``color`` and ``key`` of a split, ``buffer`` and ``bytes`` of an allocation or a registration, and ``size``,
    ``rank``, ``device`` and ``blocking`` of an initialisation.
    """

    name: str


def calls(*names: str) -> list[Call]:
    """The last 10,000 calls of NCCL in order, or those of them with these names. Mere questions are not recorded."""
    parsed = map(_parse, _lines("stand_in_calls"))
    return [call for call in parsed if not names or call.name in names]


def forget_calls() -> None:
    _library().stand_in_forget_calls()


def violations() -> list[str]:
    """What the process did that NVIDIA's documents forbid or leave undefined."""
    return _lines("stand_in_violations")


def communicators_alive() -> int:
    return _library().stand_in_communicators_alive()


def calls_in_progress() -> int:
    """How many calls of NCCL are at work on the host, such as those that wait for a peer to connect."""
    return _library().stand_in_calls_in_progress()


def open_contexts() -> list[int]:
    """The devices on which this process has a context."""
    has_context = _library().stand_in_has_context
    has_context.restype = ctypes.c_bool
    return [device for device in range(_MOST_GPUS) if has_context(device)]


def set_connect_delay(seconds: float) -> None:
    """Delay each later initialisation or split, first collective of a communicator, and first message with a peer."""
    _library().stand_in_set_connect_delay(round(seconds * 1000))


@functools.cache
def _library() -> ctypes.CDLL:
    process = ctypes.CDLL(None)
    if not hasattr(process, "stand_in_calls"):
        raise RuntimeError("this process does not run under stand_in/run.py")
    return process


def _lines(function_name: str) -> list[str]:
    function = getattr(_library(), function_name)
    function.restype = ctypes.c_char_p
    return function().decode().splitlines()


def _parse(line: str) -> Call:
    name, *pairs = line.split()
    numbers = {key: int(value) for key, value in (pair.split("=") for pair in pairs)}
    names = {}
    if numbers.get("op", -1) >= 0:
        names["op"] = _OPS[min(numbers["op"], len(_OPS) - 1)]
    if numbers.get("dtype") in range(len(_DTYPES)):
        names["dtype"] = _DTYPES[numbers["dtype"]]
    return Call(name=name, **(numbers | names))
