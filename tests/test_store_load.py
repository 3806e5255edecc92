"""What a group asks of the store, with its ranks as threads of one process. docs/clusters.md states the counts."""

import contextlib
import json
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import recording
from c10dplug import GroupContext, hookimpl
from c10dplug.loading.plugin import Plugin
from c10dplug.runtime.group import Group
from c10dplug.runtime.lifecycle import connection, rendezvous
from c10dplug.runtime.lifecycle.membership import Membership
from ranks import run_ranks


class CountingStore(dist.Store):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.requests, self.bytes_read = inner, 0, 0


def _counted(name):
    def request(self, *arguments):
        answer = getattr(self.inner, name)(*arguments)
        self.requests += 1
        self.bytes_read += len(answer) if isinstance(answer, bytes) else 0
        return answer

    return request


for _name in "set", "multi_set", "append", "get", "add", "check", "wait", "compare_set", "delete_key":
    setattr(CountingStore, _name, _counted(_name))
CountingStore.deleteKey = CountingStore.delete_key  # As C++ asks for it.
CountingStore.has_extended_api = lambda self: True


class Idle:
    def __init__(self, context):
        self.hosts = context.hosts

    @hookimpl
    def all_gather(self, output, input):
        pass


def _lives(_, size):
    """Return, for each step, every rank's requests and the bytes that it has read."""
    variant, shared = Plugin("idle", recording.plugin_of(Idle)).variants[0], dist.HashStore()
    together, timeout, handles = threading.Barrier(size), timedelta(minutes=5), [None] * size
    connection.POLL_SECONDS = 3600  # These threads are slow, and a constructor would poll for that reason alone.
    rendezvous._card = lambda rank, offer: json.dumps([rank, offer, f"node{rank // 8:04}", ""])

    def live(rank):
        store, costs = CountingStore(shared), []

        @contextlib.contextmanager
        def counted():
            together.wait()
            store.requests = store.bytes_read = 0
            yield
            together.wait()
            costs.append((store.requests, store.bytes_read))

        place = {"rank": rank, "size": size, "global_ranks": range(size)}
        context = GroupContext(store=store, name="0", device=torch.device("cpu"), timeout=timeout, **place)
        with counted():
            time.sleep(2 * (rank == 7))
            group = Group(variant, context, {})
        assert group.communicator.hosts[rank] == f"node{rank // 8:04}"
        handles[rank] = (membership := Membership(variant, context, {})).handle(rank)
        with counted():  # The worst case: every rank's library raises.
            group.health.report("the library raised")
            recording.eventually(lambda: group.communicator is None, 200)
        with counted():
            life = membership.reconfigure(group, 1, membership.read(handles), timeout, 0)
        life.group.shutdown(None)
        return costs

    logging.disable()
    with ThreadPoolExecutor(size) as ranks:
        return list(zip(*ranks.map(live, range(size)), strict=True))


@pytest.mark.parametrize("size", [128, pytest.param(1024, marks=pytest.mark.slow)])
def test_a_rank_asks_no_more_in_a_large_group(size):
    (steps,) = run_ranks(_lives, size, size=1, backend=None, env={"TORCH_FR_DUMP_ON_TIMEOUT": "0"}, deadline=900)
    assert [round(sum(requests for requests, _ in step) / size) for step in steps] == [9, 3, 13]
    for first, *others in steps:  # Rank 0 reads every rank's host, and the others each host's name.
        assert first[1] <= 26 * size + 200 and max(nbytes for _, nbytes in others) <= 16 * size // 8 + 1000
