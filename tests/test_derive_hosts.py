"""The algorithms for several hosts, on up to 1,024 simulated ranks, with each link's bytes and steps counted."""

import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from c10dplug import ReduceOp
from c10dplug.derive import over_p2p
from c10dplug.derive.layout import Among, Layout
from c10dplug.derive.over_hosts import derived_for
from c10dplug.derive.over_p2p import OverP2P
from c10dplug.derive.two_level import Staging, TwoLevel
from commands import ROOT
from network import COLLECTIVES, busiest_link, is_right, on_network

seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)
layouts = st.lists(st.sampled_from("abcde"), min_size=2, max_size=14)
IN_LEVELS = COLLECTIVES[:5]


class Elsewhere(Staging):
    """As for a device: what crosses is a copy."""

    def __init__(self):
        self.largest = 0

    def room(self, like, numel):
        self.largest = max(self.largest, numel * like.itemsize)
        return like.new_full((numel,), -7)

    def stand_in(self, tensor):
        return self.room(tensor, tensor.numel())


def pipelined(wire, hosts, threads, staging, lane_bytes):
    layout = Layout(hosts, wire.rank)
    within = OverP2P(Among(wire, layout.neighbours))
    return TwoLevel(layout, within, wire, staging, lambda job: threads.submit(job).result, lane_bytes)


@pytest.mark.parametrize("name", COLLECTIVES)
@seeded
@given(hosts=layouts, count=st.sampled_from([1, 3, 200, 9001]), root=st.integers(0, 13))
@example(hosts=[*"abcde"], count=40001, root=3)
@example(hosts=[*"abcabca"], count=70001, root=6)
def test_values_wherever_the_ranks_are(name, hosts, count, root):
    size = len(hosts)
    results, _ = on_network(
        hosts, lambda wire: is_right(derived_for(wire, hosts), name, wire.rank, size, count, root % size)
    )
    assert all(results)


@pytest.mark.parametrize("name", IN_LEVELS)
@pytest.mark.parametrize("staging", [Staging, Elsewhere])
@seeded
@given(hosts=layouts, count=st.integers(1, 90), root=st.integers(0, 13), lane_bytes=st.sampled_from([64, 400, 2**20]))
def test_values_in_overlapping_rounds(name, staging, hosts, count, root, lane_bytes):
    def body(wire):
        with ThreadPoolExecutor(1) as threads:
            levels = pipelined(wire, hosts, threads, memory := staging(), lane_bytes)
            assert is_right(levels, name, wire.rank, wire.size, count, root % wire.size)
        assert getattr(memory, "largest", 0) <= max(lane_bytes, 8 * wire.size)

    on_network(hosts, body)


def test_a_round_crosses_while_the_next_collects():
    hosts = "aabb"

    def body(wire):
        layout, events = Layout(hosts, wire.rank), []
        within = OverP2P(Among(wire, layout.neighbours))
        collect, distribute = within.reduce_scatter, within.all_gather
        within.reduce_scatter = lambda *arguments: (events.append("collect"), collect(*arguments))
        within.all_gather = lambda *arguments: (events.append("distribute"), distribute(*arguments))

        def start(job):
            events.append("start")
            job()
            return lambda: events.append("wait")

        TwoLevel(layout, within, wire, None, start, 4).all_reduce(torch.ones(4), ReduceOp.SUM)
        return " ".join(events)

    assert set(on_network(hosts, body)[0]) == {"collect start collect wait start distribute wait distribute"}


@seeded
@given(hosts=layouts, count=st.sampled_from([67, 700, 40000]), dtype=st.sampled_from([torch.float32, torch.bfloat16]))
def test_all_ranks_get_the_same_bits(hosts, count, dtype):
    data = torch.randn(len(hosts), count, generator=torch.Generator().manual_seed(count)).to(dtype)
    on_network(hosts, lambda wire: derived_for(wire, hosts).all_reduce(data[wire.rank], ReduceOp.SUM))
    assert (data.view(torch.uint8) == data[0].view(torch.uint8)).all()


@seeded
@given(hosts=layouts)
def test_no_rank_leaves_a_barrier_early(hosts):
    entered = set()

    def body(wire):
        entered.add(wire.rank)
        derived_for(wire, hosts).barrier(torch.zeros(1))
        return len(entered)

    assert set(on_network(hosts, body)[0]) == {len(hosts)}


def measure(name, hosts, message_bytes):
    """Return the busiest host's bytes as a multiple of the message, its messages, and the links crossed in a row."""
    size = len(hosts)
    count = message_bytes // 8 // (1 if name in IN_LEVELS[:3] else size)
    results, wires = on_network(hosts, lambda wire: is_right(derived_for(wire, hosts), name, wire.rank, size, count, 1))
    assert all(results)
    sent, messages = busiest_link(hosts, wires), busiest_link(hosts, wires, "messages_across")
    return sent / message_bytes, messages, max(wire.crossings for wire in wires)


@pytest.mark.parametrize("name", IN_LEVELS)
@pytest.mark.parametrize("hosts", ["aabb", "abababab", "aaab", "aaaabbb"])
@pytest.mark.parametrize("elements", [16, 3 * 2**15])
def test_two_hosts_send_the_least_possible(name, hosts, elements):
    share = max(map(hosts.count, "ab")) / len(hosts) if name in ("all_gather", "reduce_scatter") else 1
    assert measure(name, hosts, 8 * elements * len(hosts))[0] == pytest.approx(share)


@pytest.mark.parametrize("count", [3, 4, 5, 8])
@pytest.mark.parametrize("each", [1, 2])
@pytest.mark.parametrize("kib", [4, 240, 960])
def test_more_hosts_send_no_more_than_a_ring_or_a_tree(count, each, kib):
    hosts, part = [*range(count)] * each, (count - 1) / count
    most = {"all_reduce": 2 * part, "broadcast": math.ceil(math.log2(count)), "reduce": 1}
    for name in IN_LEVELS:
        assert measure(name, hosts, kib * 1024)[0] <= 1.01 * most.get(name, part), name


def stated_figures():
    rows = re.findall(r"^\| `(\w+)` \| (\d+) KiB \| ([\d.]+) \| ([\d,]+) \| (\d+) \|$", PAGE, re.MULTILINE)
    marks = {True: (), False: pytest.mark.slow}
    return [pytest.param(*row, marks=marks[row[:2] == ("all_reduce", "8")], id="-".join(row[:2])) for row in rows]


PAGE = (ROOT / "docs/clusters.md").read_text()
LARGE_JOB = [rank // 8 for rank in range(1024)]


@pytest.mark.parametrize(("name", "kib", "sent", "messages", "crossings"), stated_figures())
def test_the_stated_figures_of_1024_ranks_on_128_hosts(name, kib, sent, messages, crossings):
    multiple, *counts = measure(name, LARGE_JOB, int(kib) * 1024)
    assert (f"{multiple:.2f}", *counts) == (sent, int(messages.replace(",", "")), int(crossings))


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_LEVELS)
def test_the_rings_of_128_hosts(name, monkeypatch):
    """These take over at sizes for which 1,024 ranks would not fit into one process."""
    monkeypatch.setattr(over_p2p, "SMALL_BYTES", 0)
    monkeypatch.setattr(over_p2p, "SMALL_BLOCK_BYTES", 0)
    multiple, _, crossings = measure(name, LARGE_JOB, 128 * 1024)
    assert multiple <= (2 if name in ("all_reduce", "broadcast") else 1) and crossings <= 2 * 127
