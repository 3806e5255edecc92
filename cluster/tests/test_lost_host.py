"""The supervisor and the workers of examples/elastic.py, on hosts of which one is lost."""

import ctypes
import importlib
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from c10dplug.bridge.version import HAS_PYTHON_BACKEND
from cluster import INTERFACE
from commands import ROOT

pytestmark = pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="reconfiguring needs torch 2.14")


def in_network_of(host, function):
    """The sockets that it opens stay there."""

    def enter_and_call():
        with open(f"/proc/{host.pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter_and_call).result()


@pytest.mark.parametrize("silently", [False, True], ids=["killed", "cut-off"])
def test_training_goes_on_without_a_host(silently, cluster, backend, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    elastic, (lost, kept, spare) = importlib.import_module("elastic"), cluster.hosts
    job = in_network_of(spare, lambda: elastic.Supervisor(backend, spare.address))

    def start_workers(host):
        for _ in range(2):
            name = next(job.names)
            arguments = backend, job.address, name, job.life + 1
            program = f"import elastic; elastic.work{arguments!r}"
            running = host.start(sys.executable, "-c", program, cwd=ROOT / "examples")
            job.workers.append(types.SimpleNamespace(name=name, running=running))

    def train():
        job.regroup()
        return job.compare()

    start_workers(lost)
    start_workers(kept)
    first = train()
    if silently:  # No connection is reset, so only the timeout shows it.
        lost.set_up("ip", "link", "set", INTERFACE, "down")
    lost.kill()
    del job.workers[:2]
    second = train()
    start_workers(spare)
    assert first < second < train()
    job.regroup(stop=True)
    assert [worker.running.wait().status for worker in job.workers] == [0] * 4
