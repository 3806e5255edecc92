"""The bytes that cross between hosts, as the interfaces count them."""

import pytest

from commands import ROOT

KIB = 1024


@pytest.mark.parametrize("ranks", [[2, 2], [4, 4], [1, 1, 1], [3, 1, 2]], ids=str)
def test_bytes_between_hosts(ranks, cluster, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from link_cost import COLLECTIVES, Cell, measure

    sizes = {4: 50, KIB: 50, 12 * KIB: 20, 240 * KIB: 4, 1200 * KIB: 2, 6000 * KIB: 1}
    cells = [Cell(call, *size) for call in COLLECTIVES for size in sizes.items() if call != "barrier" or size[0] == 4]
    least = {"all_reduce": 1, "broadcast": 1, "all_gather": 0.5, "reduce_scatter": 0.5}
    excesses = []
    for cell, costs in measure(cluster, ranks, cells, 1, tmp_path).items():
        stock, gloo, hybrid = (cost.sent for cost in costs.values())
        if max(gloo, hybrid) > 1.25 * stock:
            excesses.append(f"{cell}: stock Gloo sends {stock:.0f}, plug-gloo {gloo:.0f} and plug-hybrid {hybrid:.0f}")
        is_bound = len(ranks) == 2 and cell.call in least and cell.nbytes >= 240 * KIB  # Below, headers count too much.
        if is_bound and not 1 <= hybrid / (least[cell.call] * cell.nbytes) <= 1.15:
            excesses.append(f"{cell}: plug-hybrid sends {hybrid:.0f}")
    assert not excesses, "\n".join(excesses)
