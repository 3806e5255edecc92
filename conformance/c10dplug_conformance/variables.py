"""Which environment variables a report shows. Reports get published, so it shows no secret."""

from __future__ import annotations

import os
import re

_HIDDEN = "(hidden)"
#: The UUIDs of libfabric's providers and the "transports" of Open MPI are the keys of a job.
_SECRET = re.compile(
    r"TOKEN|SECRET|PASS(WORD|WD|PHRASE)|CREDENTIAL|COOKIE|(API|ACCESS|AUTH|PRIVATE)KEY|(^|_)(KEYS?|AUTH|PASS|UUID)(_|$)"
    r"|precondition_transports|^C10DPLUG_DRIVER$",
    re.IGNORECASE,
)
#: What Open MPI's launcher tells its ranks under the prefix of the user's settings. It differs for each job and host.
_OF_A_JOB = re.compile(
    r"OMPI_MCA_(orte_|ess($|_)|pmix$|plm$|initial_wdir|num_procs|cpu_type|PREFIXES|shmem_RUNTIME_QUERY_hint)"
)
_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_VALUE = r"""("[^"]*"|'[^']*'|[^\s,;'"]+)"""
_ASSIGNMENT = re.compile(rf"(\w+=){_VALUE}")
_OPTION = re.compile(rf"(-g?(?:env|mca) +\w+ +){_VALUE}")  # MPI's launchers take a name and its value as two words.


def shown_variables(prefixes: tuple[str, ...]) -> dict[str, str]:
    return {
        name: _HIDDEN if _SECRET.search(name) else without_secrets(value)
        for name, value in sorted(os.environ.items())
        if name.startswith(prefixes) and not _OF_A_JOB.match(name)
    }


def without_secrets(text: str) -> str:
    """For a value or an argument that may pass one on, as in ``mpiexec -x TOKEN=$TOKEN`` or in a URL."""

    def hide(found: re.Match[str]) -> str:
        name = found[1].rstrip("= ").rpartition(" ")[2]
        return found[1] + (_HIDDEN if _SECRET.search(name) else without_secrets(found[2]))

    return _ASSIGNMENT.sub(hide, _OPTION.sub(hide, _LOGIN.sub(_HIDDEN, text)))
