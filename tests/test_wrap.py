"""`c10dplug new --wrap`: from a report on a backend to a plugin round it."""

import json
import os

import pytest

import demo
from c10dplug.cli import main
from commands import ROOT, c10dplug

#: Enough to show the faults of these backends, and that their plugins are rid of them.
SHOWING = (
    "(VAL-1[ and not functional and not managed and not coalesced) or (VAL-8[all_reduce- and (int8 or float32)) "
    "or VAL-15[all_reduce- or VAL-16 or WORK-5[all_reduce] or WORK-10[all_reduce- or DDP-1[default] "
    "or P2P-5[recv-world]"
)
CURED = f"{SHOWING} or FSDP-1 or LAY-1[all_reduce- or WORK-2[reduce_scatter- or ABORT-1[all_reduce-wait]"
REGISTER = "import c10dplug, c10dplug_acme\nc10dplug.register_plugin('acme', c10dplug_acme)\n"


@pytest.fixture
def command(tmp_path):
    """Runs where the plugin is written, and finds it there."""
    (tmp_path / "register.py").write_text(REGISTER)
    path = os.pathsep.join([str(tmp_path), str(tmp_path / "acme/src"), demo.PYTHONPATH])
    return lambda *words, status=0: c10dplug(*words, status=status, cwd=tmp_path, PYTHONPATH=path, timeout=3600)


def source_in(folder):
    return (folder / "acme/src/c10dplug_acme/__init__.py").read_text()


@pytest.mark.parametrize("in_full", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("backend", "imports", "lines"),
    [
        (
            "gloo",
            [],
            [
                "reduce = None  # VAL-16[",
                "# ReduceOp.MAX,  # VAL-15[all_reduce-max] fails.",
                "\n            ReduceOp.SUM,\n",
                "any_source=True,",
            ],
        ),
        (
            "partial",
            ["--import", "partial"],
            [
                "gather = None  # VAL-1[gather-float32-sync] needs Backend::gather, which is missing.",
                "gathers_into_lists = True",
                "blocking=True,  # WORK-5[all_reduce] fails.",
                "# torch.int8,  # VAL-8[all_reduce-int8-sum] fails.",
                "# ReduceOp.MAX,  # VAL-1[all_reduce-float32-max-sync] fails.",
                "collectives_in_flight=1,  # ",
            ],
        ),
        pytest.param(
            "dccl",
            ["--import", "torch_demo"],
            ["(NativeStreamCommunicator)", "all_to_all = None  # VAL-1[all_to_all_single-", "streams=True,"],
            marks=demo.needs_demo,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_from_a_report_to_a_plugin_that_passes(backend, imports, lines, in_full, command, tmp_path):
    if backend == "dccl":
        demo.build()
    chosen = ["--keep-going"] if in_full else ["-k", SHOWING]
    shown = command("conform", backend, *imports, "--world-size", 2, "--json", "r.json", *chosen, status=1)
    assert f"--wrap {backend} {' '.join([*imports, '--from-report'])} r.json" in shown
    said = command("new", "acme", "--wrap", backend, *imports, "--from-report", "r.json")
    assert ("not of a full run" in said) != in_full
    assert [line for line in lines if line not in source_in(tmp_path)] == []
    flags = ["--import", "register", "--world-size", 2, "--strict", "--json", "acme.json"]
    command("conform", "acme", *flags, *([] if in_full else ["-k", CURED]), status=0 if in_full else 3)
    assert json.loads((tmp_path / "acme.json").read_text())["counts"]["passed"] > 100


def test_without_a_report_every_method_is_trusted(command, tmp_path):
    assert "It trusts every method of gloo" in command("new", "acme", "--wrap", "Gloo")
    assert "None" not in source_in(tmp_path).partition("class ")[2].replace("-> None", "")
    flags = "--import", "register", "--world-size", 2, "-k", "DDP-1[default]"
    assert "\n1 passed" in command("conform", "acme", *flags, status=3)


@pytest.fixture
def old_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return json.loads((ROOT / "tests/released/38a8267/report.json").read_text())


def test_text_from_a_report_stays_in_its_comment(old_report, tmp_path):
    old_report["environment"]["unanswered"] = {"p2p": "P2P-1\nraise SystemExit\r\N{LINE SEPARATOR}\0: no"}
    old_report["capabilities"] = []
    (tmp_path / "r.json").write_text(json.dumps(old_report))
    assert main(["new", "acme", "--wrap", "gloo", "--from-report", "r.json"]) == 0
    assert r"send = recv = None  # P2P-1\nraise SystemExit\r\u2028\x00 fails." in source_in(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--wrap", "glue"], "no backend 'glue' is registered with torch"),
        (["--wrap", "plug-gloo"], "is a plugin already"),
        (["--wrap", "gloo", "--device", "npu"], "not npu"),
        (["--wrap", "gloo", "--import", "absent"], "cannot import absent"),
        (["--wrap", "gloo", "--library", "x.so", "--prefix", "x"], "give one"),
        (["--wrap", "gloo", "--from-report", "absent.json"], "cannot read absent.json"),
        (["--wrap", "nccl", "--from-report", "r.json"], "is a report on gloo, not on nccl"),
        (["--from-report", "r.json"], "--from-report needs --wrap"),
        (["--import", "json"], "--import needs --wrap or --library"),
    ],
)
def test_a_refusal_writes_nothing(arguments, message, old_report, tmp_path, capsys):
    (tmp_path / "r.json").write_text(json.dumps(old_report))
    assert main(["new", "acme", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["r.json"]
