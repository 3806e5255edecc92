"""What the user's launcher starts for each rank. It runs the rank as its child, and shows it to the driver.

It imports no torch. It dies as its child did, so the launcher does what it would do in a real job.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys

from .channel import Channel, Message, connect
from .console import STACKS_SIGNAL, Console
from .placement import launched_place
from .processes import die_with

#: Holds the driver's address, port and secret. On a command line, other users of the host could read them.
DRIVER = "C10DPLUG_DRIVER"
#: Opens the message of one that cannot reach the driver, which looks for it in what the launcher prints.
CANNOT_START = "c10dplug: a rank cannot start"
_LOOK_SECONDS = 0.02


class Supervisor:
    def __init__(self, control: Channel, connection: Channel, start: Message) -> None:
        self._control, self._console = control, Console(start["live"])
        stdout, stderr, *more = self._console.descriptors()
        inherited, parent = [connection.fileno(), *more], os.getpid()
        for descriptor in inherited:
            os.set_inheritable(descriptor, True)

        def detach() -> None:
            os.setpgid(0, 0)
            die_with(parent)

        with contextlib.closing(connection):
            self._rank = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.worker", *map(str, inherited)],
                env=start["defaults"] | dict(os.environ) | start["variables"],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                close_fds=False,  # MPICH's launcher hands its ranks a socket.
                preexec_fn=detach,
            )

    def serve(self) -> int:
        """Returns the status of a rank that failed, or 0 once the driver lets go.

        After a rank's orderly exit this stays. A launcher might take that for a failure, and kill peers that are
        about to show their own statuses.
        """
        with contextlib.suppress(EOFError, OSError):
            while not self._rank.poll():
                if request := self._control.receive(_LOOK_SECONDS):
                    self._control.answer(request, value=self._answer(request))
            last_words = {"output": self._console.output(), "stacks": self._console.stacks(lambda: False)}
            self._control.send("died", exit_status=self._rank.returncode, **last_words)
            return self._rank.returncode
        return 0

    def _answer(self, request: Message) -> object:
        match request["type"]:
            case "stacks":
                return self._console.stacks(self._ask_for_stacks)
            case "output":
                return self._console.output()
            case "type":
                self._console.type(request["line"])
            case "exit_status":
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return self._rank.wait(request["timeout"])
        return None

    def _ask_for_stacks(self) -> bool:
        self._rank.send_signal(STACKS_SIGNAL)
        return self._rank.returncode is None

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._rank.pid, signal.SIGKILL)
        self._rank.wait()


def main() -> int | str:
    if DRIVER not in os.environ:
        return f"the launcher did not pass on the variable {DRIVER}; Open MPI's takes -x {DRIVER}"
    address, port, secret = json.loads(os.environ.pop(DRIVER))
    if (place := launched_place()) is None:
        return "the launcher set none of RANK, OMPI_COMM_WORLD_RANK, PMI_RANK, PMIX_RANK and SLURM_PROCID"
    try:
        greeting = {"rank": place[0], "size": place[1], "host": socket.gethostname()}
        control = connect(address, port, secret, greeting | {"role": "supervisor"})
        connection = connect(address, port, secret, greeting | {"role": "rank"})
        start = control.receive()
    except EOFError:
        return 0
    except OSError as error:
        return f"cannot reach the command at {address}: {error}. On several hosts, set MASTER_ADDR to its address"
    assert start is not None
    if start["type"] == "die":
        signal.raise_signal(signal.SIGKILL)
    with contextlib.closing(Supervisor(control, connection, start)) as supervisor:
        status = supervisor.serve()
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


if __name__ == "__main__":
    ending = main()
    sys.exit(f"{CANNOT_START} on {socket.gethostname()}: {ending}" if isinstance(ending, str) else ending)
