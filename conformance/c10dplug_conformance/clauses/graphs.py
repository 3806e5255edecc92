"""Operations that are captured in a graph of the device, and run when it is replayed."""

from __future__ import annotations

import gc
import time

from ..kit.call import Call, expect_usable
from ..kit.graphs import capturing, new_graph
from ..kit.operations import BASIC_OPS
from ..kit.rank import Rank
from ..kit.waiting import can_wait, complete, warm_up
from ..model import MUST, clause, grid

#: Long enough for a watchdog to look at its events while a capture is open.
_CAPTURE_SECONDS = 0.15


class _Captured:
    """A graph of one call, the wait for it, and a copy of its results."""

    def __init__(self, call: Call, way: str, linger: float = 0) -> None:
        self._call, self._graph = call, new_graph(call.rank.device)
        # torch's allocator breaks if another thread collects an earlier capture's tensors just as this one begins.
        gc.collect()
        with capturing(self._graph, call.rank.device):
            self._results = complete(call, way)
            time.sleep(linger)

    def verify_replay(self, seed: int) -> None:
        """With other data than the capture saw."""
        call = self._call
        fresh = Call(call.rank, call.name, seed=seed)
        for buffer, source in zip(call.inputs + call.outputs, fresh.inputs + fresh.outputs, strict=True):
            buffer.tensor.copy_(source.tensor)
        self._graph.replay()
        for index, (result, expected) in enumerate(zip(self._results, fresh.expected, strict=True)):
            if expected is not None:
                call.rank.expect_tensor(f"result {index} of {call.name} in replay {seed}", result, expected)


def _has_graphs(rank: Rank) -> bool:
    if new_graph(rank.device) is None:
        rank.notes["not_run"] = f"the device {rank.device.type} has no graphs"
    return "not_run" not in rank.notes


@clause(
    "STREAM-5",
    MUST,
    rule="On a device with graphs, an operation and its wait can be captured, and every replay gives the right result.",
    why="Inference servers and torch.compile's reduce-overhead mode replay whole steps, collectives included.",
    fix="While capturing, only enqueue: query no event, wait for nothing on the host, and keep scratch memory valid.",
    needs=["streams"],
    ranks=2,
    cases=grid(can_wait, op=BASIC_OPS, way=("blocking", "wait", "future"))
    + grid(op=("functional.all_reduce",), way=("wait_tensor",)),
)
def replayed(rank: Rank, op: str, way: str) -> None:
    if not _has_graphs(rank):
        return
    call = Call(rank, op)
    warm_up(call)
    graph = _Captured(call, way)
    for seed in 1, 2:
        graph.verify_replay(seed)
    expect_usable(rank)


@clause(
    "STREAM-6",
    MUST,
    rule="On a device with graphs, a second graph can be captured after one that used a work or a future, and both "
    "can be replayed among eager operations.",
    why="Programs capture one graph for each batch size, and DDP's holds futures.",
    fix="Never wait for an event of another capture. Let a watchdog query events only in relaxed capture mode.",
    needs=["streams"],
    ranks=2,
    cases=grid(first=("wait", "future"), second=("blocking", "wait")),
)
def second_graph(rank: Rank, first: str, second: str) -> None:
    if not _has_graphs(rank):
        return
    calls = [Call(rank, "all_reduce"), Call(rank, "all_gather_into_tensor")]
    for call in calls:
        warm_up(call)
    graphs = [_Captured(call, way, _CAPTURE_SECONDS) for call, way in zip(calls, (first, second), strict=True)]
    for seed, graph in enumerate([*reversed(graphs), *graphs], 1):
        graph.verify_replay(seed)
        expect_usable(rank)
