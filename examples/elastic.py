"""Train on three ranks, lose one to SIGKILL, go on with two, take a replacement, and compare with a single process.

python examples/elastic.py [BACKEND]. It needs torch 2.14 or later.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
import multiprocessing
import socket
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

#: What a death costs at most. During a collective, a library with connections sees it at once.
TIMEOUT = timedelta(seconds=5)
DEADLINE = timedelta(seconds=120)


class Training:
    """A step has the same 12 samples however many ranks share them, so the result does not depend on the members."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).double()
        self.step = 0

    def advance(self, module: torch.nn.Module, rank: int = 0, size: int = 1) -> None:
        samples = torch.randn(12, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(self.step))
        mine = samples.chunk(size)[rank]
        module.zero_grad()
        torch.nn.functional.mse_loss(module(mine), mine.sum(-1, keepdim=True)).backward()
        with torch.no_grad():
            for parameter in module.parameters():
                parameter -= 0.002 * parameter.grad
        self.step += 1

    def vector(self) -> torch.Tensor:
        return parameters_to_vector(self.model.parameters()).detach()

    def catch_up(self) -> None:
        """A joiner has nothing yet, and a death can leave one survivor a step ahead of another."""
        steps, vector = torch.empty(dist.get_world_size(), dtype=torch.int64), self.vector()
        dist.all_gather(list(steps.split(1)), torch.tensor([self.step]))
        dist.broadcast(vector, int(steps.argmax()))
        self.model = copy.deepcopy(self.model)  # Without the hooks of the last DDP.
        vector_to_parameters(vector, self.model.parameters())
        self.step = int(steps.max())


def work(backend: str, address: tuple[str, int], name: str, first_life: int) -> None:
    """One worker. A life of the group lasts until a member dies, or the supervisor ends it."""
    torch.set_num_threads(1)
    store, training = dist.TCPStore(*address, timeout=DEADLINE), Training()
    dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=TIMEOUT, enable_reconfigure=True)
    for life in itertools.count(first_life):
        store.set(f"{life}/handle/{name}", dist._get_reconfigure_handle())
        if not (handles := json.loads(store.get(f"{life}/handles"))):
            break
        with contextlib.suppress(RuntimeError):  # A peer has died. The supervisor will name the next members.
            dist._reconfigure(life, handles).wait()
            training.catch_up()
            ddp = DistributedDataParallel(training.model)
            while not any_rank(store.check([f"{life}/over"])):
                training.advance(ddp, dist.get_rank(), dist.get_world_size())
                store.set(f"{life}/state/{name}", json.dumps([training.step, training.vector().tolist()]))
    dist.destroy_process_group()


def any_rank(condition: bool) -> bool:
    dist.all_reduce(count := torch.tensor([int(condition)]))
    return bool(count)


class Supervisor:
    """Starts workers and says who the members are. It holds the store, which has to outlive any of them."""

    def __init__(self, backend: str, host: str = "127.0.0.1") -> None:
        listener = socket.create_server((host, 0))
        self.backend, self.address = backend, listener.getsockname()
        self.store = dist.TCPStore(*self.address, is_master=True, timeout=DEADLINE, master_listen_fd=listener.detach())
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload(["torch", "torch._dynamo"])
        self.workers: list[multiprocessing.process.BaseProcess] = []
        self.life, self.names, self.reference = 0, map(str, itertools.count()), Training()

    def start_worker(self) -> None:
        name = next(self.names)
        arguments = self.backend, self.address, name, self.life + 1
        self.workers.append(self.processes.Process(target=work, args=arguments, name=name, daemon=True))
        self.workers[-1].start()

    def kill_worker(self, index: int) -> None:
        (victim := self.workers.pop(index)).kill()
        victim.join()

    def regroup(self, stop: bool = False) -> None:
        self.store.set(f"{self.life}/over", "")
        self.life += 1
        handles = [self.store.get(f"{self.life}/handle/{worker.name}").decode() for worker in self.workers]
        self.store.set(f"{self.life}/handles", json.dumps([] if stop else handles))

    def states(self) -> list[tuple[int, list[float]]]:
        """Each member's step and parameters, once it has made a step in this life."""
        return [json.loads(self.store.get(f"{self.life}/state/{worker.name}")) for worker in self.workers]

    def compare(self) -> int:
        """Check every member against a single process, and return the latest step."""
        for step, vector in sorted(self.states()):
            while self.reference.step < step:
                self.reference.advance(self.reference.model)
            torch.testing.assert_close(vector, self.reference.vector().tolist(), rtol=0, atol=1e-10)
        return self.reference.step

    def stop(self) -> None:
        self.regroup(stop=True)
        for worker in self.workers:
            worker.join(DEADLINE.total_seconds())
            if worker.exitcode != 0:
                raise SystemExit(f"worker {worker.name} ended with status {worker.exitcode}")


def main() -> None:
    if not hasattr(dist, "_reconfigure"):
        raise SystemExit(f"This example needs torch 2.14 or later, not {torch.__version__}")
    job = Supervisor(sys.argv[1] if len(sys.argv) > 1 else "plug-shm")

    def train() -> None:
        job.regroup()
        job.states()
        time.sleep(0.2)
        print(f"step {job.compare()} on {len(job.workers)} ranks matches a single process")

    for _ in range(3):
        job.start_worker()
    train()
    job.kill_worker(0)
    train()
    job.start_worker()
    train()
    job.stop()


if __name__ == "__main__":
    main()
