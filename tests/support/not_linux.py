"""Take away what only Linux has from this project's code. As `sitecustomize`, it does so in every process.

It shows that nothing asks for those without need. It does not show that anything runs on another system.
"""

import mmap
import os
import select
import socket
import sys
import tempfile

# These choose their code for the real system as they are imported.
import psutil  # noqa: F401
import torch  # noqa: F401

_NAMES = {
    os: ("sched_", "SCHED_", "memfd_create", "eventfd", "pidfd_open", "O_TMPFILE", "O_PATH", "posix_fallocate"),
    select: ("epoll", "POLLRDHUP"),
    socket: ("SO_PEERCRED", "TCP_KEEPIDLE", "SOCK_CLOEXEC", "SOCK_NONBLOCK", "MSG_CMSG_CLOEXEC"),
    mmap: ("MAP_POPULATE", "MADV_DONTFORK", "MADV_DONTDUMP", "MADV_REMOVE"),
}


def _hide_files(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc", "/sys/", "/dev/shm")):
        frame = sys._getframe(1)
        while (package := frame.f_globals.get("__name__", "").partition(".")[0]) in sys.stdlib_module_names:
            if (frame := frame.f_back) is None:
                return
        if package.startswith("c10dplug"):
            raise FileNotFoundError(arguments[0])


for module, prefixes in _NAMES.items():
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)
tempfile._O_TMPFILE_WORKS = False
sys.addaudithook(_hide_files)
sys.platform = "darwin"
