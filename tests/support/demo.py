"""Run tests on the C++ device. See docs/cpp-device.md. Only ranks import it, since a process has one such device."""

import dataclasses
import functools
import importlib
import os
import runpy
import tempfile

import pytest

import commands
from c10dplug import hookimpl, register_plugin, testing

FOLDER = commands.ROOT / "cpp_device"
#: For commands and launchers. Ranks of `run_on_demo` have pytest's path.
PYTHONPATH = os.pathsep.join([str(FOLDER), str(FOLDER / "plugins"), commands.SUPPORT])
#: What registers each backend.
MODULES = {"dccl": "torch_demo", "dccl-library": "dccl_library", "dccl-wrapped": "dccl_wrapped"}

_compiling = runpy.run_path(str(FOLDER / "torch_demo/compiling.py"))
UNAVAILABLE = _compiling["unavailable_reason"]() or ""
needs_demo = pytest.mark.skipif(bool(UNAVAILABLE), reason=UNAVAILABLE)
#: Call it before anything with a deadline imports the device.
build = functools.cache(_compiling["build"])


def run_on_demo(function, *args, backend="dccl-wrapped", env=None, **choices):
    """As `ranks.run_ranks`. Every rank has the device and its three backends, and with a `backend` its own device."""
    build()
    with tempfile.TemporaryDirectory() as cache:  # The flight recorder's dumps go there.
        variables = {"XDG_CACHE_HOME": cache, "TEST_MODULE": function.__module__, **(env or {})}
        return testing.run_ranks(function, *args, backend=backend, setup=_register, env=variables, **choices)


def register_variant(name, members=None, **fields):
    """In a rank: `dccl-wrapped` with other members of its communicator, and other fields of its description."""
    info = importlib.import_module("dccl_wrapped").describe_backend()
    info = dataclasses.replace(info, communicator=type("Variant", (info.communicator,), members or {}), **fields)
    register_plugin(name, type("Plugin", (), {"describe_backend": hookimpl(lambda self: info)})())


def _register():
    for module in MODULES.values():
        importlib.import_module(module)
    getattr(importlib.import_module(os.environ["TEST_MODULE"]), "register_plugins", bool)()
