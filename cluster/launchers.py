"""Debian's Slurm and Open MPI on a cluster. Nothing is installed, and no service starts outside the hosts."""

from __future__ import annotations

import os
import shlex
import sysconfig
import time
from pathlib import Path

from .hosts import OF_A_HOST, Cluster, Host
from .processes import UnavailableError, set_up

# Slurm's plugin for PMIx loads the library by the name that its -dev package has.
_PACKAGES = "openmpi-bin", "slurmctld", "slurmd", "slurm-client", "munge", "libpmix-dev"
_SLURM_SECONDS = 60
_SLURM_CONF = """\
ClusterName=cluster
SlurmctldHost={first}
SlurmUser=root
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
SlurmctldLogFile=/run/slurmctld.log
SlurmdLogFile=/run/slurmd.log
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={names} CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
"""
_SSH = """\
#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
case $1 in
{hosts}
*) echo "ssh: there is no host $1" >&2; exit 255 ;;
esac
shift
exec nsenter --target=$pid {namespaces} env -i {variables} sh -c "$*"
"""


def unpack_debian_packages(folder: Path) -> Path:
    """Fetch what this machine lacks of both launchers, and return the ``overlay`` for a Cluster."""
    archives, root = folder / "archives", folder / "root"
    for each in archives / "partial", root / "usr/sbin", root / "etc":
        each.mkdir(parents=True, exist_ok=True)
    download = "install", "-yqq", "--download-only", "--no-install-recommends", f"-oDir::Cache::archives={archives}"
    try:
        set_up("apt-get", *download, *_PACKAGES, timeout=600)
    except UnavailableError as error:
        raise UnavailableError(f"{error}\nThis needs Debian, root, and lists from `apt-get update`") from None
    for package in archives.glob("*.deb"):
        set_up("dpkg", "--extract", package, root)
    for program in list(root.glob("usr/sbin/*-wlm")):  # Installing would have made these links.
        set_up("ln", "-sf", program.name, program.with_name(program.name.removesuffix("-wlm")))
    return root


def start_slurm(cluster: Cluster) -> None:
    """Every host is a node of eight CPUs, and the first is the controller too."""
    first, key = cluster.hosts[0], os.urandom(128)
    names = [host.name for host in cluster.hosts]
    for host in cluster.hosts:
        host.set_up("mount", "-t", "tmpfs", "tmpfs", "/etc/slurm")
        host.set_up("mkdir", "/run/munge", "/run/slurmd", "/run/slurmctld")
        host.path("/etc/slurm/slurm.conf").write_text(_SLURM_CONF.format(first=first.name, names=",".join(names)))
        host.path("/etc/slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Unused, but a guess can fail.
        host.path("/run/munge/key").touch(0o600)
        host.path("/run/munge/key").write_bytes(key)
        host.set_up("munged", "--force", *(f"--{kind}-file=/run/munge/{kind}" for kind in ("key", "log", "seed")))
        if host is first:
            host.set_up("slurmctld")
        host.set_up("slurmd")
    deadline = time.monotonic() + _SLURM_SECONDS
    while first.run("sinfo", "-hNo%t", timeout=_SLURM_SECONDS).output.split() != ["idle"] * len(names):
        if time.monotonic() > deadline:
            logs = [log.read_text() for host in cluster.hosts for log in host.path("/run").glob("slurm*.log")]
            raise UnavailableError(f"Slurm's nodes were not idle after {_SLURM_SECONDS} s:\n{''.join(logs)}")
        time.sleep(0.2)


def set_up_open_mpi(cluster: Cluster) -> None:
    """Give the hosts ``mpiexec``, and an ``ssh`` to each other. Like the real one, it passes on no variables."""
    for host in cluster.hosts:
        host.variables |= {
            "PATH": f"/run/bin:{host.variables['PATH']}",  # This Python may have MPICH beside it.
            "MPI4PY_LIBMPI": f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}/libmpi.so.40",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            # Each host takes all the machine's cores for its own.
            "OMPI_MCA_hwloc_base_binding_policy": "none",
            "OMPI_MCA_mpi_yield_when_idle": "1",
        }
        host.path("/run/bin").mkdir()
        host.path("/run/bin/mpiexec").symlink_to("/usr/bin/mpiexec.openmpi")
        host.path("/run/bin/ssh").write_text(_ssh(cluster, host))
        host.path("/run/bin/ssh").chmod(0o755)


def _ssh(cluster: Cluster, source: Host) -> str:
    at_login = {"HOME": str(Path.home())} | {name: source.variables[name] for name in ("PATH", "MPI4PY_LIBMPI")}
    return _SSH.format(
        hosts="\n".join(f"{host.name}) pid={host.pid_within} ;;" for host in cluster.hosts),
        namespaces=" ".join(OF_A_HOST),
        variables=shlex.join(f"{name}={value}" for name, value in at_login.items()),
    )
