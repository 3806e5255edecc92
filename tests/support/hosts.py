"""Two hosts on one machine: network namespaces, joined by a link that leads nowhere else."""

import contextlib
import os
import subprocess
import sys

ADDRESSES = "10.231.0.1", "10.231.0.2"
INTERFACE = "link0"


class Unavailable(Exception):
    pass


@contextlib.contextmanager
def two_hosts():
    """Yield, for each host, the words that run a command on it."""
    names = [f"c10dplug-{os.getpid()}-{index}" for index in range(2)]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"link add {INTERFACE} netns {names[0]} type veth peer name {INTERFACE} netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        steps += [f"-n {name} address add {address}/24 dev {INTERFACE}"]
        steps += [f"-n {name} link set {device} up" for device in ("lo", INTERFACE)]
    try:
        for step in steps:
            try:
                subprocess.run(["ip", *step.split()], check=True, capture_output=True, timeout=30)
            except (OSError, subprocess.CalledProcessError) as error:
                raise Unavailable(f"network namespaces need root and iproute2: {error}") from None
        yield [["ip", "netns", "exec", name, "env", f"GLOO_SOCKET_IFNAME={INTERFACE}"] for name in names]
    finally:
        for name in names:
            with contextlib.suppress(OSError):
                subprocess.run(["ip", "netns", "delete", name], capture_output=True, timeout=30)


def torchrun_on(hosts, arguments, ranks_per_host=1, timeout=900):
    """Return each host's exit status and output."""
    meeting = [
        "--nnodes=2",
        f"--nproc-per-node={ranks_per_host}",
        f"--master-addr={ADDRESSES[0]}",
        "--master-port=29500",
    ]
    launchers = [
        subprocess.Popen(
            [
                *host,
                sys.executable,
                "-m",
                "torch.distributed.run",
                *meeting,
                f"--node-rank={index}",
                *map(str, arguments),
            ],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index, host in enumerate(hosts)
    ]
    try:
        outputs = [launcher.communicate(timeout=timeout)[0] for launcher in launchers]
        return [(launcher.returncode, output) for launcher, output in zip(launchers, outputs, strict=True)]
    finally:
        for launcher in launchers:
            launcher.terminate()  # torchrun then ends its workers.
            launcher.wait(60)
