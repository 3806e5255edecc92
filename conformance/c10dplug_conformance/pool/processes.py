"""What holds for every process that runs a rank: its environment, and that it dies with its parent."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import sys

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ONE_HOST = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK)
_DEFAULTS = {
    "OMP_NUM_THREADS": "1",  # As under torchrun.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTHONUNBUFFERED": "1",  # What a rank printed last says most about its hang or its crash.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Otherwise merely counting GPUs makes them unusable after a fork.
}
#: A library that starts threads when it is imported would make every fork of a rank an exec.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def default_variables(one_host: bool) -> dict[str, str]:
    """For the variables that the user has not set."""
    return (_ONE_HOST if one_host else {}) | _DEFAULTS


def allow_descriptors_for(ranks: int) -> None:
    """The driver keeps several for each rank, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 512 + 8 * ranks
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def die_with(parent: int, number: signal.Signals = signal.SIGKILL) -> None:
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os._exit(1)
