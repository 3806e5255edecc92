"""Start the ranks of a run on this host, when no launcher has."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

#: Takes the URL to meet at, the rank and the number of ranks, and returns an exit status.
RankMain = Callable[[str, int, int], int]

_GRACE_SECONDS = 5.0  # For rank 0 to say what went wrong.


def launch(main: RankMain, size: int) -> list[int | None]:
    """Return each rank's exit code: negative for a signal, and None if it was ended because another had failed."""
    context = multiprocessing.get_context("spawn")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # As torchrun does.
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory(prefix="c10dplug-bench-") as folder:
        url = f"file://{Path(folder, 'store')}"
        ranks = [context.Process(target=_rank, args=(main, url, rank, size)) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            while running := [process.sentinel for process in ranks if process.exitcode is None]:
                if any(process.exitcode for process in ranks):
                    ranks[0].join(_GRACE_SECONDS)
                    break
                multiprocessing.connection.wait(running)
            return [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                if process.pid is not None:
                    process.kill()
                    process.join()


def _rank(main: RankMain, url: str, rank: int, size: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher ends the ranks.
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    os.environ["LOCAL_RANK"] = str(rank)
    sys.exit(main(url, rank, size))


def _exit_with_launcher() -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
        os._exit(1)  # Nobody is left to read the status.
