"""Start the ranks of a run on this host, when no launcher has."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

from c10dplug.bench.job import FAILED, OK, USAGE_ERROR, Job

_GRACE_SECONDS = 5.0  # For rank 0 to say what went wrong.


def launch(job: Job, size: int) -> int:
    context = multiprocessing.get_context("spawn")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # As torchrun does.
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory(prefix="c10dplug-bench-") as folder:
        url = f"file://{Path(folder, 'store')}"
        ranks = [context.Process(target=_rank, args=(job, url, rank, size)) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            while running := [process.sentinel for process in ranks if process.exitcode is None]:
                if any(process.exitcode for process in ranks):
                    ranks[0].join(_GRACE_SECONDS)
                    break
                multiprocessing.connection.wait(running)
            codes = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                if process.pid is not None:
                    process.kill()
                    process.join()
    for rank, code in enumerate(codes):
        if code is not None and code < 0:
            print(f"c10dplug bench: error: rank {rank} was killed by signal {-code}", file=sys.stderr)
    return USAGE_ERROR if USAGE_ERROR in codes else FAILED if any(codes) else OK


def _rank(job: Job, url: str, rank: int, size: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher ends the ranks.
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    os.environ["LOCAL_RANK"] = str(rank)
    from c10dplug.bench.rank import run_rank

    sys.exit(run_rank(job, url, rank, size))


def _exit_with_launcher() -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
        os._exit(FAILED)
