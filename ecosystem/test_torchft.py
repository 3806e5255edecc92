"""torchft's own Manager and lighthouse train through a killed replica."""

import contextlib
import itertools
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torchft.coordination import LighthouseServer

from commands import ROOT, environment

PROGRAMS = Path(__file__).with_name("programs")
DEADLINE_SECONDS = 180
_STARTED = itertools.count()


class Replica:
    def __init__(self, backend, lighthouse, folder, name):
        self._steps, self._log = folder / f"{name}.steps", folder / f"{name}.log"
        command = [sys.executable, PROGRAMS / "with_torchft.py", backend, lighthouse, name]
        variables = environment(XDG_CACHE_HOME=str(folder))
        if backend == "plug-hybrid":
            variables["C10DPLUG_HOST"] = str(next(_STARTED) % 2)
        with self._steps.open("w") as steps, self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=steps, stderr=log, env=variables)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def commits(self):
        return [json.loads(line) for line in self._steps.read_text().split("\n")[:-1]]

    def await_steps(self, participants, after):
        """Return the step by which it has made three with that many replicas."""
        deadline = time.monotonic() + DEADLINE_SECONDS
        while len(steps := [step for step, count, _ in self.commits() if count == participants and step > after]) < 3:
            assert self.process.poll() is None and time.monotonic() < deadline, self._log.read_text()[-4000:]
            time.sleep(0.1)
        return steps[-1]


def single_process(steps):
    import common

    model, (inputs, targets) = common.model(), common.dataset().tensors
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        yield torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("backend", ["plug-gloo", "plug-shm", "plug-hybrid"])
def test_training_goes_on_through_a_killed_replica(backend, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PROGRAMS)
    with contextlib.ExitStack() as stack:
        lighthouse = LighthouseServer("127.0.0.1:0", 2, join_timeout_ms=2000, heartbeat_timeout_ms=2000)
        stack.callback(lighthouse.shutdown)
        address, replicas = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}", []

        def start():
            replicas.append(Replica(backend, address, tmp_path, f"replica{len(replicas)}"))
            stack.callback(replicas[-1].kill)

        for _ in range(3):
            start()
        step = replicas[1].await_steps(3, after=0)
        replicas[0].process.send_signal(signal.SIGUSR1)  # It is rank 0, and holds the quorum's store.
        step = replicas[1].await_steps(2, after=step)
        start()
        replicas[3].await_steps(3, after=step)

    commits = [commit for replica in replicas for commit in replica.commits()]
    expected = list(single_process(max(step for step, _, _ in commits)))
    for step, _, parameters in commits:
        torch.testing.assert_close(torch.tensor(parameters), expected[step - 1], rtol=0, atol=1e-5)


def test_the_docs_show_what_is_run():
    shown = (ROOT / "docs/how-to/elastic.md").read_text().partition("## torchft")[2].split("```")[1].splitlines()[1:]
    program = (PROGRAMS / "with_torchft.py").read_text()
    assert shown and all(line in program for line in shown if "..." not in line)
