"""Ranks as threads of one process, on a network that counts what crosses between hosts."""

import queue
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch

from c10dplug import ReduceOp

COLLECTIVES = "all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"


class CountingWire:
    def __init__(self, rank, hosts, queues):
        self.rank, self.size, self._hosts, self._queues = rank, len(hosts), hosts, queues
        self.steps = self.bytes_sent = self.largest = 0
        self.bytes_across = self.messages_across = 0
        self.crossings = 0  # The most links that anything has crossed, one after another, on its way here.

    def _queue(self, source, target):
        return self._queues.setdefault((source, target), queue.SimpleQueue())

    def exchange(self, sends, receives):
        self.steps += 1
        for tensor, peer in sends:
            if tensor.numel():
                crosses = self._hosts[peer] != self._hosts[self.rank]
                self.bytes_sent += tensor.nbytes
                self.bytes_across += crosses * tensor.nbytes
                self.messages_across += crosses
                self._queue(self.rank, peer).put((tensor.clone(), self.crossings + crosses))
        for tensor, peer in receives:
            if tensor.numel():
                self.largest = max(self.largest, tensor.nbytes)
                message, crossings = self._queue(peer, self.rank).get(timeout=300)
                assert message.shape == tensor.shape
                tensor.copy_(message)
                self.crossings = max(self.crossings, crossings)


def on_network(hosts, body):
    """`hosts` has each rank's. Return each rank's result of `body(wire)`, and its wire."""
    queues, together = {}, threading.Barrier(len(hosts))
    wires = [CountingWire(rank, hosts, queues) for rank in range(len(hosts))]

    def run(wire):
        together.wait()
        return body(wire)

    with ThreadPoolExecutor(len(hosts)) as threads:
        results = list(threads.map(run, wires))
    assert all(each.empty() for each in queues.values())
    return results, wires


def busiest_link(hosts, wires, what="bytes_across"):
    """Return the most that one host has sent to others."""
    totals = Counter()
    for host, wire in zip(hosts, wires, strict=True):
        totals[host] += getattr(wire, what)
    return max(totals.values())


def is_right(derived, name, rank, size, count, root):
    """Make a call in which a rank's block for another has `count` elements, each of which names both and its place."""
    ranks, places = torch.arange(size)[:, None], torch.arange(count)

    def block(source, target):
        return (source * 1009 + target) * 1013 + places

    def total(target):
        return (size * (size - 1) // 2 * 1009 + size * target) * 1013 + size * places

    is_root, has_all = rank == root, name in ("reduce_scatter", "all_to_all") or (name, rank) == ("scatter", root)
    gets_all = name in ("all_gather", "all_to_all") or (name, rank) == ("gather", root)
    mine, one = block(rank, 0), torch.full((count,), -1)
    everything = block(rank, ranks).flatten() if has_all else None
    many = torch.full((size * count,), -1) if gets_all else None
    arguments, result, expected = {
        "all_reduce": ((mine, ReduceOp.SUM), mine, lambda: total(0)),
        "broadcast": ((mine, root), mine, lambda: block(root, 0)),
        "reduce": ((mine, ReduceOp.SUM, root), mine, lambda: total(0) if is_root else block(rank, 0)),
        "all_gather": ((many, mine), many, lambda: block(ranks, 0).flatten()),
        "reduce_scatter": ((one, everything, ReduceOp.SUM), one, lambda: total(rank)),
        "all_to_all": ((many, everything, [count] * size, [count] * size), many, lambda: block(ranks, rank).flatten()),
        "gather": ((many, mine, root), many, lambda: block(ranks, 0).flatten()),
        "scatter": ((one, everything, root), one, lambda: block(root, rank)),
    }[name]
    getattr(derived, name)(*arguments)
    inputs_are_kept = everything is None or torch.equal(everything, block(rank, ranks).flatten())
    return inputs_are_kept and (result is None or torch.equal(result, expected()))
