"""Run a function of a test module on ranks that have simulated GPUs. See docs/stand-in.md.

Ranks are forked from one server under the stand-in, so a test does not pay for importing torch.
"""

import atexit
import contextlib
import faulthandler
import functools
import gc
import inspect
import os
import pickle
import runpy
import select
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import commands
import ranks
from c10dplug.testing import inside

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


@dataclass(frozen=True)
class Outcome:
    #: What the function returned; None if the rank died first.
    result: object
    #: Negative for a signal.
    status: int
    #: Both streams together.
    output: str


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
    deadline=120,
    exit_codes=None,
):
    """Call `function(rank, *args)` in `size` new processes, and return an `Outcome` for each.

    As `ranks.run_ranks`, but for this. There are `gpus` devices, by default one for each rank. With a `backend`, each
    rank sets its device, and gives it as `device_id` if `bound`. A rank exits as a program does, through `atexit`.
    `exit_codes` may be `...`, to accept any. An exception in a rank fails the test.
    """
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "TEST_INIT_METHOD": Path(folder, "store").as_uri(),
            "TORCH_FR_DUMP_TEMP_FILE": str(Path(folder, "trace")),
            "C10DPLUG_STAND_IN_GPUS": str(size if gpus is None else gpus),
            "C10DPLUG_STAND_IN_MULTICAST": str(int(multicast)),
            "C10DPLUG_STAND_IN_SILENT_PEERS": str(int(silent_peers)),
            **(env or {}),
        }
        call = inside.Location(inspect.getfile(function), function.__module__, function.__name__), args
        Path(folder, "job").write_bytes(pickle.dumps((call, backend, bound, timeout, variables, warnings.filters)))
        statuses, late = _ask_server(folder, size, deadline)
        failures, outcomes = [], []
        for rank, status in enumerate(statuses):
            failure, result = _load(Path(folder, f"{rank}.result"))
            failures += [f"rank {rank}:\n{failure}"] if failure else []
            outcomes.append(Outcome(result, status, Path(folder, f"{rank}.log").read_text(errors="replace")))
    if not failures and late:
        failures.append(f"ranks {late} hang")
    if not failures and exit_codes is not ... and statuses != [(exit_codes or {}).get(r, 0) for r in range(size)]:
        failures.append(f"the ranks exited with {statuses}")
    if failures:
        outputs = [f"output of rank {rank}:\n{outcome.output[-6000:]}" for rank, outcome in enumerate(outcomes)]
        pytest.fail("\n".join(failures + outputs), pytrace=False)
    return outcomes


def _load(path):
    return pickle.loads(path.read_bytes()) if path.exists() else ("", None)


@functools.cache
def _server():
    variables = commands.environment(PYTHONPATH=os.pathsep.join(filter(None, sys.path)), OPENBLAS_NUM_THREADS="1")
    command = [*STAND_IN, sys.executable, "-c", "import simulated; simulated.serve()"]
    server = subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(server.communicate)
    return server


def _ask_server(*request):
    server = _server()
    try:
        pickle.dump(request, server.stdin)
        server.stdin.flush()
        return pickle.load(server.stdout)
    except BaseException:  # Its next answer would be to this request.
        _server.cache_clear()
        atexit.unregister(server.communicate)
        server.communicate()
        raise


def serve():
    """The server. It ends, and kills its ranks, when its input closes."""
    import c10dplug.bridge.creation  # noqa: F401

    gc.freeze()
    while sys.stdin.buffer.peek():
        folder, size, deadline = pickle.load(sys.stdin.buffer)
        processes = []
        for rank in range(size):
            Path(folder, f"{rank}.log").touch()
            if not (process := os.fork()):
                return _rank(Path(folder), rank, size)
            processes.append(process)
        pickle.dump(_supervise(processes, folder, deadline), sys.stdout.buffer)
        sys.stdout.buffer.flush()
    os._exit(0)  # Unloading torch takes a second.


def _supervise(processes, folder, deadline):
    """Return the exit statuses, and the ranks that had to be killed."""
    end, statuses = time.monotonic() + deadline, {}
    while len(statuses) < len(processes) and time.monotonic() < end and not select.select([0], [], [], 0.01)[0]:
        for rank, process in enumerate(processes):
            if rank not in statuses and (ended := os.waitpid(process, os.WNOHANG))[0]:
                statuses[rank] = ended[1]
                if Path(folder, f"{rank}.failed").exists():
                    end = min(end, time.monotonic() + 2)  # Its peers may wait for it for ever.
    late = [rank for rank in range(len(processes)) if rank not in statuses]
    for rank in late:
        os.kill(processes[rank], signal.SIGUSR1)
        time.sleep(0.2)  # For its stacks to reach its output.
        os.kill(processes[rank], signal.SIGKILL)
        statuses[rank] = os.waitpid(processes[rank], 0)[1]
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process, signal.SIGKILL)  # Its children.
    return [os.waitstatus_to_exitcode(statuses[rank]) for rank in range(len(processes))], late


def _rank(folder, rank, size):
    os.setpgid(0, 0)
    with open(os.devnull) as nothing, (folder / f"{rank}.log").open("ab") as log:
        for source, target in (nothing, 0), (log, 1), (log, 2):
            os.dup2(source.fileno(), target)
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    (location, args), backend, bound, timeout, variables, filters = pickle.loads((folder / "job").read_bytes())
    os.environ.update(variables)
    warnings.resetwarnings()
    warnings.filters.extend(filters)
    unhandled = inside.note_unhandled_exceptions()
    try:
        function = inside.load(location)
        module = function.__globals__
        if backend:
            if "register_plugins" in module:
                module["register_plugins"]()
            device = torch.device("cuda", rank % torch.cuda.device_count())
            torch.cuda.set_device(device)
            where = ranks.init_method(), timedelta(seconds=timeout), size, rank
            dist.init_process_group(backend, *where, device_id=device if bound else None)
        result = function(rank, *args)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(("", result)))
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()
        failure = "".join(unhandled)
    except SystemExit:
        raise
    except BaseException:
        failure = traceback.format_exc()
    if failure:
        (folder / f"{rank}.result").write_bytes(pickle.dumps((failure, None)))
        (folder / f"{rank}.failed").touch()
        os._exit(1)
