"""Where oneCCL is installed, and the settings with which it runs between plain processes."""

from __future__ import annotations

import ctypes
import functools
import os
import socket
from importlib import metadata
from pathlib import Path

import torch.distributed as dist

from c10dplug import GroupContext

_DEFAULTS = {
    "CCL_PLUGIN": "ONECCL_LEGACY_CPU",
    "CCL_ATL_TRANSPORT": "ofi",  # The other transport needs mpirun.
    "CCL_PROCESS_LAUNCHER": "none",
    "CCL_YIELD": "sleep",  # Waiting threads otherwise spin, and starve the ranks that share their cores.
    "CCL_BUFFER_CACHE": "0",  # It would keep a buffer of every size that was ever reduced.
    "CCL_LOG_LEVEL": "error",  # It warns of every variable that is set.
}
_ONE_HOST = {"CCL_KVS_IFACE": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


@functools.cache
def locate(library: str) -> str:
    """Return the library's path in the wheel of oneCCL, or else its name, which the dynamic loader searches for."""
    try:
        files = metadata.files("oneccl") or []
    except metadata.PackageNotFoundError:
        return library
    beside = [Path(file.locate()).resolve().with_name(library) for file in files if file.name == "libccl.so.2"]
    return next((str(path) for path in beside if path.exists()), library)


def load_libfabric() -> None:
    # Debian's libfabric links a driver that would take over SIGINT, SIGTERM and the crash signals as it loads.
    os.environ.setdefault("IPATH_NO_BACKTRACE", "1")
    ctypes.CDLL(os.environ.get("CCL_OFI_LIBRARY_PATH", locate("libfabric.so.1")))


def set_defaults(context: GroupContext) -> None:
    """Set the variables that the user has not. oneCCL reads them once, so the first group of a process decides."""
    hosts = _hosts_of(context)
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[context.rank]]
    defaults = {
        **_DEFAULTS,
        "CCL_OFI_LIBRARY_PATH": locate("libfabric.so.1"),
        "CCL_LOCAL_RANK": str(neighbours.index(context.rank)),
        "CCL_LOCAL_SIZE": str(len(neighbours)),
    }
    if len(neighbours) == context.size:
        defaults |= _ONE_HOST
    elif os.environ.get("CCL_KVS_IFACE") == "lo":
        raise dist.DistBackendError(
            "this group spans hosts, and oneCCL is bound to loopback, as it is after a first group on one host: "
            "set CCL_KVS_IFACE and FI_TCP_IFACE to a network interface"
        )
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    # oneCCL pins its workers, by default to the machine's last cores, which a container may not be allowed to use.
    cores = sorted(os.sched_getaffinity(0), reverse=True)
    workers = int(os.environ["CCL_LOCAL_SIZE"]) * int(os.environ.get("CCL_WORKER_COUNT", "1"))
    os.environ.setdefault("CCL_WORKER_AFFINITY", ",".join(str(cores[i % len(cores)]) for i in range(workers)))


def _hosts_of(context: GroupContext) -> list[bytes]:
    """Name each rank's host. Ranks with equal names share a loopback interface."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    context.store.set(f"host/{context.rank}", f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}")
    keys = [f"host/{rank}" for rank in range(context.size)]
    context.store.wait(keys, context.timeout)
    return context.store.multi_get(keys)
