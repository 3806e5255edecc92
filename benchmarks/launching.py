"""Start the ranks of a measurement, and return what they found."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from c10dplug.bench.launch import launch

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests/support"))
from hosts import Unavailable, torchrun_on, two_hosts  # noqa: E402

__all__ = ["Unavailable", "bench", "in_ranks", "two_hosts", "under_mpiexec"]

_DEADLINE_SECONDS = 1800
# MPICH opens its network module even when all ranks share memory.
_MPICH_ON_LOOPBACK = {"UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def bench(*arguments: str, hosts: Any = None) -> dict[str, Any]:
    """Run ``c10dplug bench``, which fails on a wrong result."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        command = ["-m", "c10dplug", "bench", *arguments, "--import=contestants", f"--json={results}"]
        if hosts is None:
            ended = subprocess.run(
                [sys.executable, *command], stdout=subprocess.PIPE, text=True, timeout=_DEADLINE_SECONDS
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
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        statuses = launch(functools.partial(_be_rank, name, rounds, results), ranks)
        if any(statuses):
            raise SystemExit(f"{name}: the ranks ended with {statuses}")
        return json.loads(results.read_text())


def _be_rank(*arguments: Any) -> int:
    import ranks_side  # It imports torch, which the launcher does not need.

    return ranks_side.main(*arguments)


def under_mpiexec(name: str, ranks: int, rounds: int) -> dict[str, Any]:
    """Run a measurement of ranks_side.py in ranks that can use MPICH."""
    launcher = Path(sys.executable).with_name("mpiexec.gforker")  # The default one listens on every interface.
    if not launcher.exists():
        raise SystemExit(f"{name} needs {launcher}: pip install mpich mpi4py")
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        program = [sys.executable, "-m", "mpi4py", HERE / "ranks_side.py"]  # So that an exception ends all ranks.
        arguments = [name, str(rounds), results, Path(folder, "store").as_uri()]
        variables = os.environ | _MPICH_ON_LOOPBACK | {"MPIEXEC_TIMEOUT": str(_DEADLINE_SECONDS)}
        subprocess.run([launcher, "-n", str(ranks), *program, *arguments], env=variables, check=True)
        return json.loads(results.read_text())
