"""``plug-mpi``: CPU tensors over the machine's MPI, through mpi4py."""

import os

from c10dplug import BackendInfo, hookimpl
from c10dplug_mpi import world
from c10dplug_mpi.communicator import DTYPES, OPS, MpiCommunicator


@hookimpl
def describe_backend() -> BackendInfo:
    return BackendInfo(
        spec_version=2,
        device="cpu",
        communicator=MpiCommunicator,
        blocking=False,
        dtypes=tuple(DTYPES),
        reduce_ops=tuple(OPS),
        tags=True,
        any_source=True,
        concurrent_p2p=True,
        thread_safe=True,
        collectives_in_flight=16,
        max_count=2**31 - 1,  # Before MPI 4, a count is an int.
        max_tag=world.MAX_TAG,
        variables=("MPIR_CVAR_", "MPICH_", "OMPI_MCA_", "I_MPI_", "FI_", "UCX_"),
    )


@hookimpl
def unavailable_reason() -> str | None:
    if not {"PMI_RANK", "PMI_PORT", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"} & os.environ.keys():
        use = "srun --mpi=pmix" if "SLURM_JOB_ID" in os.environ else "mpiexec"
        return f"no MPI launcher started this process: use {use}, or --launcher '{use} -n {{n}}' of conform and bench"
    try:
        world.library()
    except (ImportError, RuntimeError) as error:
        return f"it needs an MPI library, and mpi4py from the extra c10dplug[mpi] ({str(error).splitlines()[0]})"
    return None


@hookimpl
def library_version() -> str:
    return " ".join(world.library().Get_library_version().strip("\0").splitlines()[0].split())
