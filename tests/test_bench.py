import json
import os
import re
import statistics

import pytest

from c10dplug.bench.plan import CALLS, COLLECTIVES, bus_factor
from c10dplug.bench.results import CallRow
from c10dplug.cli import main
from commands import ROOT, c10dplug, torchrun

BRIEFLY = ["-n", 2, "-w", 1, "--rounds", 2]
ONCE = ["-n", 1, "-w", 0, "--rounds", 1]
MESSAGES = ["ping_pong_4B", "ping_pong_1MiB", "exchange_1MiB"]

# A backend without c10dplug, whose only collective is an all-reduce and whose works can only be waited for.
MINIMAL = """
import torch.distributed as dist
from c10dplug.bench import workload

workload.POLLING_SECONDS = 0.1

class Work(dist.Work):
    def wait(self, timeout=None):
        return True

class Minimal(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo, self.calls = dist.ProcessGroupGloo(store, rank, size, timeout), 0

    def allreduce(self, tensors, options):
        self.gloo.allreduce(tensors).wait()
        self.calls += 1
        if self.calls == 3:  # After the first check and the one timed call.
            tensors[0][0] += 1
        return Work()

    def barrier(self, opts):
        return self.gloo.barrier()

dist.Backend.register_backend("minimal", Minimal, devices=["cpu"])
"""


def also_in(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def test_backends_are_compared_and_checked(tmp_path):
    files = ["--json", tmp_path / "new/out.json", "--plot", tmp_path / "out.png"]
    sizes = ["-b", 64, "-e", "1M", "-f", 16384, "--collective", "all", "-o", "sum", "-d", "int32"]
    output = c10dplug("bench", "gloo", "plug-gloo", "plug-shm+allocator", *sizes, *BRIEFLY, *files)
    assert "plug-gloo: 0 wrong elements; time / gloo: geometric mean" in output
    rows = json.loads((tmp_path / "new/out.json").read_text())["rows"]
    assert {(row["collective"], row["size"]) for row in rows} == {(c, s) for c in COLLECTIVES for s in (64, 1 << 20)}
    first = rows[0]["backends"][1]
    assert first["algbw_gb_per_s"] == pytest.approx(64 / first["time_us"] / 1000)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_wrong_results_fail_under_torchrun():
    fault = ["--import", "c10dplug_faults.seeded.last_rank_left_out"]
    output = torchrun("-m", "c10dplug", "bench", "plug-gloo", "--sizes", 64, *fault, *BRIEFLY, status=1)
    assert "plug-gloo: 32 wrong elements, FAILED" in output


def test_calls_at_three_ranks(tmp_path):
    flags = ["--import", "all_gather", "--calls", "all", "--world-size", 3, "--json", tmp_path / "out.json", *ONCE]
    backends = "gloo", "plug-shm+allocator", "all-gather"
    output = c10dplug("bench", *backends, *flags, PYTHONPATH=also_in(ROOT / "examples/plugins"))
    assert re.findall(r"# (\S+) cannot do (\w+): .*point-to-point", output) == [("all-gather", n) for n in MESSAGES]
    rows = [CallRow.from_json(row) for row in json.loads((tmp_path / "out.json").read_text())["calls"]]
    assert [row.call for row in rows] == list(CALLS)
    for index, over in (1, ""), (2, " over 7 of 10 calls"):
        ratios = {row.call: row.timings[index].seconds / row.timings[0].seconds for row in rows if row.has_ratio(index)}
        start = re.escape(f"# {backends[index]}: 0 wrong elements; time / gloo{over}: geometric mean ")
        mean, worst = re.search(rf"{start}(\S+), worst \S+ \((\w+)\)", output).groups()
        assert float(mean) == pytest.approx(statistics.geometric_mean(ratios.values()), rel=1e-3, abs=1e-3)
        assert worst == max(ratios, key=ratios.get)


def test_every_call_is_checked(tmp_path):
    faults = [
        f"--import=c10dplug_faults.seeded.{name}" for name in ("last_rank_left_out", "message_received_into_a_copy")
    ]
    c10dplug("bench", "plug-gloo", "--calls", "all", "--json", tmp_path / "out.json", *faults, *ONCE, status=1)
    rows = json.loads((tmp_path / "out.json").read_text())["calls"]
    wrong = {row["call"]: row["backends"][0]["wrong"] for row in rows}
    assert wrong == {name: 2 * shape.tensors * shape.size // 4 for name, shape in CALLS.items()}


def test_backend_that_lacks_most_calls_and_goes_wrong_late(tmp_path):
    (tmp_path / "minimal.py").write_text(MINIMAL)
    lacking = ["future", "coalesced_100", *MESSAGES, "beside_python"]
    flags = ["--import", "minimal", "--calls", ",".join(["async", *lacking]), *ONCE]
    output = c10dplug("bench", "minimal", *flags, status=1, PYTHONPATH=also_in(tmp_path))
    assert re.findall(r"# minimal cannot do (\w+): ", output) == lacking
    assert "# minimal: 2 wrong elements, FAILED" in output


def test_an_unsupported_collective_is_named_and_the_rest_go_on(tmp_path):
    (tmp_path / "minimal.py").write_text(MINIMAL.replace("== 3", "< 0"))
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"]
    flags = ["--import", "minimal", "--collective", "all", "--sizes", 64, *ONCE, *files]
    output = c10dplug("bench", "gloo", "minimal", *flags, PYTHONPATH=also_in(tmp_path))
    lacking = [name for name in COLLECTIVES if name != "all_reduce"]
    assert re.findall(r"# minimal cannot do (\w+) of 64 B", output) == lacking
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [row["collective"] for row in rows if "unsupported" in row["backends"][1]] == lacking
    assert all(row["backends"][0]["time_us"] for row in rows)
    assert (tmp_path / "out.svg").exists()


def test_bus_factors():
    assert [bus_factor(name, 4) for name in COLLECTIVES] == [1.5, 0.75, 0.75, 0.75, 1, 1, 0.75, 0.75]


def test_usage_error_in_a_rank():
    assert c10dplug("bench", "glue", status=2).count("unknown backend 'glue'") == 1


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["-b", "8", "-e", "4"], {}, "is below -b"),
        (["--sizes", "100000G"], {}, "more than this host's"),
        (["--plot", "a.txt"], {}, "must end in"),
        (["--calls", "async", "--sizes", "64"], {}, "--sizes does not go with --calls"),
        (["--json", "."], {}, "it is a directory"),
        (["--json", "a.svg", "--plot", "a.svg"], {}, "would overwrite"),
        ([], {"RANK": "2", "WORLD_SIZE": "2"}, "name no rank"),
        (["--world-size", "3"], {"RANK": "0", "WORLD_SIZE": "2"}, "the launcher started 2 ranks"),
    ],
)
def test_usage_errors(arguments, variables, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["bench", "gloo", *arguments]) == 2
    assert message in capsys.readouterr().err
