"""Run the product's commands as a user does."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
#: A PYTHONPATH on which ranks find the plugins in this folder.
SUPPORT = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
C10DPLUG = [sys.executable, "-m", "c10dplug"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
MEETING = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def environment(**variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return {**os.environ, "PATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **variables}


def run(*command, status=0, cwd=None, timeout=600, **variables):
    """Return the command's output, both streams together."""
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == status, result.stdout[-6000:]
    return result.stdout


def c10dplug(*arguments, **options):
    return run(*C10DPLUG, *arguments, **options)


def torchrun(*arguments, ranks=2, **options):
    return run(*TORCHRUN, *MEETING, f"--nproc-per-node={ranks}", *arguments, **options)
