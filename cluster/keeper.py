"""The first process in new namespaces. It furnishes them, and keeps them until its standard input closes."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

PRIVATE = "/tmp", "/dev/shm", "/run"


def furnish(name: str, addresses: dict[str, str], shared: list[str], overlay: str | None) -> None:
    socket.sethostname(name)
    _mount("-t", "proc", "proc", "/proc")
    _mount("-t", "sysfs", "sysfs", "/sys")  # It lists the interfaces of whoever mounted it.
    if overlay:
        for folder in "/usr", "/etc":
            _mount("-t", "overlay", "overlay", "-o", f"lowerdir={folder}:{overlay}{folder}", folder)
    opened = {path: os.open(path, os.O_PATH) for path in sorted(shared)}
    for folder in PRIVATE:
        _mount("-t", "tmpfs", "tmpfs", folder)
    for path, descriptor in opened.items():
        os.makedirs(path, exist_ok=True)
        _mount("--no-canonicalize", "--bind", f"/proc/{os.getpid()}/fd/{descriptor}", path)
    lines = [f"{address} {host}\n" for host, address in {"localhost": "127.0.0.1", **addresses}.items()]
    Path("/run/hosts").write_text("".join(lines))
    _mount("--bind", "/run/hosts", "/etc/hosts")


def _mount(*words: str) -> None:
    subprocess.run(["mount", "--no-mtab", *words], check=True, timeout=30)


def main() -> None:
    seen_from_outside = os.readlink("/proc/self")  # This is still the machine's /proc.
    if sys.argv[1:]:
        furnish(**json.loads(sys.argv[1]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Orphans come to process 1.
    print("ready", seen_from_outside, os.getpid(), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
