"""Two hosts of the cluster harness that share the folder for temporary files."""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))  # For the benchmarks, which run outside pytest.
from cluster import Cluster
from cluster import UnavailableError as Unavailable

__all__ = ["Unavailable", "torchrun_on", "two_hosts"]


def two_hosts():
    return Cluster(2, shared=[Path(tempfile.gettempdir())])


def torchrun_on(hosts, arguments, ranks_per_host=1):
    """Return each host's exit status and output."""
    return hosts.torchrun([ranks_per_host] * 2, *arguments)
