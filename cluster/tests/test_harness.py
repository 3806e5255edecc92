"""The hosts are apart, their link is as asked, and nothing of them stays."""

import signal
import subprocess
import sys
import time
import uuid

import psutil
import pytest

from cluster import Cluster
from commands import ROOT

SINK = """
import socket
server = socket.create_server(("", 7000))
while True:
    peer = server.accept()[0]
    while peer.recv(2**20): pass
    peer.close()
"""
SOURCE = """
import socket, sys, time
while (peer := socket.socket()).connect_ex(("node3", 7000)): time.sleep(0.05)
start = time.monotonic()
peer.sendall(bytes(int(sys.argv[1])))
peer.shutdown(socket.SHUT_WR)
peer.recv(1)
print(time.monotonic() - start)
"""
OWNER = """
import signal, sys, time, cluster
signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in a shell's background ignores it.
with cluster.Cluster(2) as built:
    built.hosts[1].run("setsid", "--fork", sys.executable, "-c", "import time; time.sleep(600)", sys.stdin.readline())
    print("built", flush=True)
    time.sleep(600)
"""


def seconds_to_send(cluster, size):
    return float(cluster.hosts[0].run(sys.executable, "-c", SOURCE, size, timeout=60).output)


def is_running(mark):
    return any(mark in " ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))


def soon(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_hosts_share_only_what_they_need(cluster, tmp_path):
    first, second, _ = cluster.hosts
    assert [host.run("hostname").output for host in cluster.hosts] == ["node1\n", "node2\n", "node3\n"]
    private = ["/tmp/mark", "/dev/shm/mark"]
    assert first.run("touch", *private, tmp_path / "mark").status == 0
    assert [second.run("test", "-e", path).status for path in [*private, tmp_path / "mark"]] == [1, 1, 0]
    assert second.run("python", "-c", "import c10dplug_conformance, psutil") == (0, "")
    assert second.run("ip", "route", "show", "default") == (0, "")
    with Cluster(1) as other:
        assert other.hosts[0].run("test", "-e", private[0]).status == 1


def test_link_is_counted_limited_and_delayed(cluster):
    cluster.hosts[2].start(sys.executable, "-c", SINK)
    cluster.limit(16e6)
    assert seconds_to_send(cluster, 2_000_000) > 0.95
    assert 2e6 < cluster.hosts[0].bytes_sent() < 2.2e6
    assert cluster.hosts[1].bytes_sent() == 0
    cluster.limit(None)
    cluster.delay(0.3)
    assert 0.6 < seconds_to_send(cluster, 1) < 1.2
    cluster.delay(0)
    assert seconds_to_send(cluster, 2_000_000) < 0.6


def test_killing_a_host_spares_the_others(cluster):
    marks = [str(uuid.uuid4()) for _ in cluster.hosts]
    for host, mark in zip(cluster.hosts, marks, strict=True):
        host.run("setsid", "--fork", sys.executable, "-c", "import time; time.sleep(600)", mark)
    waiting = cluster.hosts[1].start("sh", "-c", "echo here; sleep 600")
    assert soon(waiting.output)
    cluster.hosts[1].kill()
    assert waiting.wait(20).status == -signal.SIGKILL
    assert list(map(is_running, marks)) == [True, False, True]
    assert cluster.hosts[1].run("true").status == 0


def test_deadline(cluster):
    with pytest.raises(TimeoutError, match="ran for 1 s:\nso far"):
        cluster.hosts[0].run("sh", "-c", "echo so far; sleep 600", timeout=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_owner(number):
    mark, pipe = str(uuid.uuid4()), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", OWNER], cwd=ROOT, stdin=pipe, stdout=pipe, text=True) as owner:
        try:
            print(mark, file=owner.stdin, flush=True)
            assert owner.stdout.readline() == "built\n"
            assert is_running(mark)
            keepers = psutil.Process(owner.pid).children(recursive=True)
            owner.send_signal(number)
            owner.wait(30)
        finally:
            owner.kill()
    assert soon(lambda: not is_running(mark))
    assert not psutil.wait_procs(keepers, 20)[1]


def test_launchers_reach_every_host(slurm):
    for launcher in "srun -N3", "mpiexec -H node1,node2,node3":
        status, output = slurm.hosts[0].run(*launcher.split(), "hostname", timeout=60)
        assert (status, sorted(output.split())) == (0, ["node1", "node2", "node3"])
