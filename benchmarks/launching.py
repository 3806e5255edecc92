"""Start the ranks of a measurement, and return what they found."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from c10dplug_conformance.pool.calling import call_on_ranks
from c10dplug_conformance.pool.command import CommandLauncher
from c10dplug_conformance.pool.launcher import Launcher
from c10dplug_conformance.pool.local import LocalLauncher

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests/support"))
from hosts import Unavailable, torchrun_on, two_hosts  # noqa: E402

__all__ = ["Unavailable", "bench", "bench_under_mpiexec", "in_ranks", "two_hosts", "under_mpiexec"]

_DEADLINE_SECONDS = 1800
# MPICH opens its network module even when all ranks share memory.
_MPICH_ON_LOOPBACK = {"UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def bench(*arguments: str, hosts: Any = None, variables: dict[str, str] | None = None) -> dict[str, Any]:
    """Run ``c10dplug bench``, which fails on a wrong result."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        command = ["-m", "c10dplug", "bench", *arguments, "--import=contestants", f"--json={results}"]
        if hosts is None:
            ended = subprocess.run(
                [sys.executable, *command],
                env=os.environ | (variables or {}),
                stdout=subprocess.PIPE,
                text=True,
                timeout=_DEADLINE_SECONDS,
            )
            outcomes = [(ended.returncode, ended.stdout)]
        else:
            outcomes = torchrun_on(hosts, command)
        for status, output in outcomes:
            if status:
                raise SystemExit(f"{output}c10dplug bench ended with status {status}")
        return json.loads(results.read_text())


def in_ranks(name: str, ranks: int, rounds: int) -> dict[str, Any]:
    """Run a measurement of ranks_side.py."""
    return _measure(LocalLauncher(live=True, variables=_importing_from_here()), name, ranks, rounds)


def under_mpiexec(name: str, ranks: int, rounds: int) -> dict[str, Any]:
    """Run a measurement of ranks_side.py in ranks that can use MPICH."""
    variables = _importing_from_here() | _MPICH_ON_LOOPBACK
    return _measure(CommandLauncher(_mpiexec(), ranks, ranks, live=True, variables=variables), name, ranks, rounds)


def bench_under_mpiexec(*arguments: str) -> dict[str, Any]:
    return bench(*arguments, f"--launcher={_mpiexec()}", variables=_MPICH_ON_LOOPBACK)


def _mpiexec() -> str:
    program = Path(sys.executable).with_name("mpiexec.gforker")  # The default one listens on every interface.
    if not program.exists():
        raise SystemExit(f"{program} is missing: pip install mpich mpi4py")
    return f"{shlex.quote(str(program))} -n {{n}}"


def _importing_from_here() -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))}


def _measure(launcher: Launcher, name: str, ranks: int, rounds: int) -> dict[str, Any]:
    with contextlib.closing(launcher):
        job = call_on_ranks(launcher, ranks, "ranks_side:main", [name, rounds], seconds=_DEADLINE_SECONDS)
    for failure in job.failures:
        raise SystemExit(f"{name}: rank {failure.rank}: {failure.observed}\n{failure.detail}")
    return job.results[0]
