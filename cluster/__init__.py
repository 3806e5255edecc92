"""Several hosts on one machine, for tests and benchmarks. It needs root, and is not installed."""

from .hosts import INTERFACE, Cluster, Host
from .launchers import set_up_open_mpi, start_slurm, unpack_debian_packages
from .processes import Ended, Running, UnavailableError

__all__ = [
    "INTERFACE",
    "Cluster",
    "Ended",
    "Host",
    "Running",
    "UnavailableError",
    "set_up_open_mpi",
    "start_slurm",
    "unpack_debian_packages",
]
