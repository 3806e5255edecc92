import json

import pytest

from c10dplug.bench.plan import COLLECTIVES, bus_factor
from c10dplug.cli import main
from commands import c10dplug, torchrun

BRIEFLY = ["-n", 2, "-w", 1, "--rounds", 2]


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


def test_bus_factors():
    assert [bus_factor(name, 4) for name in COLLECTIVES] == [1.5, 0.75, 0.75, 0.75, 1, 1, 0.75, 0.75]


def test_usage_error_in_a_rank():
    assert c10dplug("bench", "glue", status=2).count("unknown backend 'glue'") == 1


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["-b", "8", "-e", "4"], {}, "is below -b"),
        (["--plot", "a.txt"], {}, "must end in"),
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
