"""Kill a rank of examples/elastic.py at a random moment, again and again: ``python benchmarks/recovery.py [BACKEND]``.

It prints the time to recover, and exits with 1 if a resource grows, the parameters are wrong, or a rank hangs. One
worker is never killed, so that what each round leaks adds up in it.
"""

from __future__ import annotations

import argparse
import os
import random
import re
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from elastic import Supervisor

#: Pools of threads and of memory breathe by this much. One descriptor, thread or mapping a round would exceed it.
ALLOWED_GROWTH = {"memory (KiB)": 16384, "descriptors": 0, "threads": 4, "shared mappings": 0}
WARM_UP = 3
#: A library's call that waits for the dead is left behind until its own timeout, and idle helpers stay for a while.
SETTLING_SECONDS = 45


def resources(process: int) -> dict[str, int]:
    folder = Path(f"/proc/{process}")
    counts = (
        int(re.search(r"VmRSS:\s*(\d+)", (folder / "status").read_text())[1]),
        len(os.listdir(folder / "fd")),
        len(os.listdir(folder / "task")),
        (folder / "maps").read_text().count("/dev/shm/"),
    )
    return dict(zip(ALLOWED_GROWTH, counts, strict=True))


def play_round(job: Supervisor, veteran: object, draw: random.Random, while_connecting: bool) -> float:
    """Return the seconds from the kill until both survivors have made a step."""
    draw.shuffle(job.workers)
    job.regroup()
    if not while_connecting:
        job.states()
    time.sleep(draw.uniform(0, 0.02 if while_connecting else 0.1))
    start = time.monotonic()
    job.kill_worker(draw.choice([index for index, worker in enumerate(job.workers) if worker is not veteran]))
    job.regroup()
    job.states()
    seconds = time.monotonic() - start
    job.compare()
    job.start_worker()
    job.regroup()
    job.compare()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", nargs="?", default="plug-shm")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_DUMP_ON_TIMEOUT": "0", "TORCH_FR_BUFFER_SIZE": "100"}
    job, draw, files = Supervisor(options.backend), random.Random(options.seed), set(os.listdir("/dev/shm"))
    for _ in range(3):
        job.start_worker()
    veteran = job.workers[0]
    for _ in range(WARM_UP):
        play_round(job, veteran, draw, False)
    before, seconds = resources(veteran.pid), {"training": [], "connecting": []}
    for _ in range(options.rounds):
        moment = "connecting" if draw.random() < 0.2 else "training"
        seconds[moment].append(play_round(job, veteran, draw, moment == "connecting"))

    deadline = time.monotonic() + SETTLING_SECONDS
    while True:
        growth = {name: count - before[name] for name, count in resources(veteran.pid).items()}
        leaks = [name for name, count in growth.items() if count > ALLOWED_GROWTH[name]]
        if not leaks or time.monotonic() > deadline:
            break
        time.sleep(1)
    print(f"{options.rounds} rounds on {options.backend}: step {job.compare()} matches a single process")
    job.stop()
    for moment, times in seconds.items():
        if times:
            median, longest = statistics.median(times) * 1e3, max(times) * 1e3
            print(f"{len(times)} kills while {moment}: recovered in {median:.0f} ms (median), {longest:.0f} ms at most")
    print("growth:", ", ".join(f"{name} {count:+}" for name, count in growth.items()))
    if leaks := [*leaks, *(f"/dev/shm/{name}" for name in set(os.listdir("/dev/shm")) - files)]:
        raise SystemExit(f"leaked: {', '.join(leaks)}")


if __name__ == "__main__":
    main()
