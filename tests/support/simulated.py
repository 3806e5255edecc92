"""Run a function of a test module on ranks that have simulated GPUs. See docs/stand-in.md."""

import atexit
import functools
import inspect
import json
import os
import runpy
import sys
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import commands
from c10dplug import testing
from c10dplug.testing import inside
from c10dplug_conformance.pool.local import LocalLauncher
from c10dplug_conformance.pool.processes import ONE_THREAD

#: Put it before a command, with options of run.py between.
STAND_IN = [sys.executable, str(commands.ROOT / "stand_in" / "run.py")]


def _why_unavailable():
    build = runpy.run_path(str(commands.ROOT / "stand_in" / "build.py"))
    try:
        build["Installation"].find()
    except build["UnavailableError"] as error:
        return str(error)
    return ""


_UNAVAILABLE = _why_unavailable()
needs_stand_in = pytest.mark.skipif(bool(_UNAVAILABLE), reason=_UNAVAILABLE)


def run_simulated(
    function,
    *args,
    size=2,
    backend="plug-nccl",
    bound=True,
    gpus=None,
    multicast=False,
    silent_peers=False,
    timeout=60,
    env=None,
    **choices,
):
    """As `ranks.run_ranks`, with `gpus` devices: by default one for each rank.

    With a `backend`, each rank sets its device, and gives it as `device_id` if `bound`.
    """
    location = inside.Location(inspect.getfile(function), function.__module__, function.__name__)
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "TORCH_FR_DUMP_TEMP_FILE": os.path.join(folder, "trace"),
            "C10DPLUG_STAND_IN_GPUS": str(size if gpus is None else gpus),
            "C10DPLUG_STAND_IN_MULTICAST": str(int(multicast)),
            "C10DPLUG_STAND_IN_SILENT_PEERS": str(int(silent_peers)),
            **(env or {}),
        }
        call = location, args, size, backend, bound, timeout
        return testing.run_ranks(_rank, *call, backend=None, size=size, env=variables, launcher=launcher(), **choices)


@functools.cache
def launcher():
    printed = commands.run(*STAND_IN, sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))")
    local = LocalLauncher(variables=json.loads(printed.splitlines()[-1]) | ONE_THREAD)
    atexit.register(local.close)
    return local


def _rank(rank, location, args, size, backend, bound, timeout):
    atexit.unregister(os._exit)  # NCCL and the stand-in can fail in the last exit handlers too.
    function = inside.load(location)
    if backend:
        function.__globals__.get("register_plugins", bool)()
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        where = testing.init_method(), timedelta(seconds=timeout), size, rank
        dist.init_process_group(backend, *where, device_id=device if bound else None)
    return function(rank, *args)
