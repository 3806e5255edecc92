"""What was written for the first release, or by it, still works. The files in released/ are frozen."""

import html
import importlib
import json
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist

import c10dplug
import commands
import surface
from c10dplug.bench.results import Row
from c10dplug.cli import main
from c10dplug_conformance.formats import document
from c10dplug_conformance.profile import Deviation, load_profile
from ranks import run_ranks
from recording import eventually

RELEASED = Path(__file__).with_name("released")
SIZE = 3


def frozen(name):
    return json.loads((RELEASED / name).read_text())


def fields_of(value, path=""):
    """The path of every field of a JSON document."""
    if isinstance(value, list):
        return {field for item in value for field in fields_of(item, path)}
    if isinstance(value, dict):
        return {field for name, item in value.items() for field in fields_of(item, f"{path}/{name}")} | {path}
    return {path}


def test_names_hooks_flags_and_clauses_exist():
    current = surface.names()
    released = {(owner, word) for owner, words in frozen("surface.json")["names"].items() for word in words.split()}
    assert frozen("surface.json")["names"].keys() - current.keys() == set()
    assert released - {(owner, word) for owner, words in current.items() for word in words} == set()


def test_functions_take_the_same_arguments():
    current = surface.signatures()
    for name, released in frozen("surface.json")["signatures"].items():
        positional, keyword, required = (released[kind].split() for kind in ("positional", "keyword", "required"))
        now = {kind: words.split() for kind, words in surface.parameters(current[name]).items()}
        assert now["positional"][: len(positional)] == positional, name
        assert set(keyword) <= {*now["positional"], *now["keyword"]}, name
        assert set(now["required"]) <= set(required), name


def test_report_opens_whole(tmp_path, capsys):
    path, report = RELEASED / "report.json", frozen("report.json")
    assert main(["report", str(path), "--html", str(tmp_path / "a.html"), "--junit", str(tmp_path / "a.xml")]) == 0
    assert "nonconformant" in capsys.readouterr().out
    assert fields_of(report) <= fields_of(document.load(path))

    cases = {case.get("name"): case for case in ElementTree.parse(tmp_path / "a.xml").iter("testcase")}
    page = html.unescape((tmp_path / "a.html").read_text())
    assert cases.keys() == {case["id"] for case in report["cases"]}
    for case in report["cases"]:
        marks = {"passed": [], "failed": ["failure"]}.get(case["outcome"], ["skipped"])
        assert [child.tag for child in cases[case["id"]]] == marks
        assert case.get("reason", "") in page
        if case["outcome"] in ("failed", "known-deviation"):
            assert case["failures"][0]["observed"] in page
    assert all(clause["rule"] in page for clause in report["clauses"])


def test_profile_applies_and_the_new_report_compares_with_the_old(tmp_path, capsys):
    path, new = RELEASED / "profile.toml", tmp_path / "new.json"
    deviating = "LAY-1[all_reduce-output-stepped-all_ranks]"
    assert load_profile(path).deviations == (
        Deviation((deviating,), "Strides are ignored."),
        Deviation(("LIFE-1[*reduce_scatter*", "WORK-13"), "Some works are abandoned.", ("2.8", "2.13", "2.14"), True),
    )
    flags = "--world-size", 2, "--profile", path, "--only-new-failures", "--json", new
    commands.c10dplug("conform", "gloo", *flags, "-k", f"{deviating} or VAL-1[all_reduce-int64-sum-sync]", status=3)
    report = document.load(new)
    assert report["capabilities"] == frozen("report.json")["capabilities"]
    assert (report["counts"]["passed"], report["counts"]["known-deviation"]) == (1, 1)
    assert main(["report", str(RELEASED / "report.json"), str(new)]) == 0
    assert "0 regressions, 0 improvements" in capsys.readouterr().out


def test_benchmark_opens_whole():
    """No command reads this file. benchmarks/run.py does, with `Row.from_json`."""
    rows = frozen("bench.json")["rows"]
    assert len(rows) == 4
    for stored in rows:
        read = Row.from_json(stored).as_json()
        for old, new in zip(stored.pop("backends"), read.pop("backends"), strict=True):
            assert new["backend"] == old.pop("backend")
            for name, value in old.items():
                assert new[name] == pytest.approx(value, rel=1e-3), name  # The rounds are stored rounded.
        assert stored.items() <= read.items()


def test_benchmark_keeps_its_fields(tmp_path):
    commands.c10dplug("bench", "gloo", "--sizes", 64, "-n", 1, "--rounds", 1, "--json", tmp_path / "new.json")
    assert fields_of(frozen("bench.json")) <= fields_of(json.loads((tmp_path / "new.json").read_text()))


def register_plugins():
    importlib.import_module("version_1")


@pytest.mark.parametrize("backend", ["v1-handles", "v1-blocking", "v1-native"])
def test_plugin_of_version_1(backend):
    assert run_ranks(_use_everything, backend, size=SIZE, backend=backend) == [[]] * SIZE


def _use_everything(rank, backend):
    version_1 = importlib.import_module("version_1")
    for async_op in False, True:
        _collectives(rank, async_op)
    _messages(rank, tags=backend != "v1-blocking")
    _batches(rank)
    pair = dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(tensor := torch.tensor([rank + 1.0]), group=pair)
        assert tensor.item() == 4
    if backend == "v1-handles":
        _extras(rank, pair, version_1.calls)
    if backend == "v1-native":
        _any_source(rank)
    dist.barrier()
    dist.destroy_process_group()
    if backend == "v1-handles":
        assert len(version_1.calls["shutdown"]) == (1 if rank == 1 else 2)
        assert len(version_1.calls["register_work"]) > 10
        assert Counter(version_1.calls["release_work"]) == Counter(version_1.calls["register_work"])
    return version_1.misuses


def _share(rank):
    return torch.arange(SIZE * 2.0) + 10 * rank


def _collectives(rank, async_op):
    def run(collective, *args, **kwargs):
        if work := collective(*args, **kwargs, async_op=async_op):
            eventually(work.is_completed)  # A framework that asked the handle would be told so too early.
            work.wait()

    shares = torch.stack([_share(each) for each in range(SIZE)])
    for op, expected in (dist.ReduceOp.SUM, shares.sum(0)), (dist.ReduceOp.MAX, shares[-1]):
        run(dist.all_reduce, tensor := _share(rank), op)
        assert tensor.equal(expected)
    run(dist.broadcast, tensor := _share(rank), 1)
    assert tensor.equal(shares[1])
    run(dist.reduce, tensor := _share(rank), 1)
    assert tensor.equal(shares.sum(0) if rank == 1 else shares[rank])
    run(dist.all_gather, list(output := torch.zeros_like(shares)), _share(rank))
    assert output.equal(shares)
    run(dist.reduce_scatter, output := torch.zeros(2), list(_share(rank).chunk(SIZE)))
    assert output.equal(shares.sum(0).chunk(SIZE)[rank])
    run(dist.all_to_all_single, output := torch.zeros(SIZE * 2), _share(rank))
    assert output.equal(shares.chunk(SIZE, 1)[rank].flatten())
    output = torch.zeros_like(shares)
    run(dist.gather, _share(rank), list(output) if rank == 1 else None, 1)
    assert rank != 1 or output.equal(shares)
    run(dist.scatter, output := torch.zeros(SIZE * 2), list(shares) if rank == 1 else None, 1)
    assert output.equal(shares[rank])
    run(dist.barrier)


def _messages(rank, tags):
    first, second = ({"tag": 1}, {"tag": 2}) if tags else ({}, {})
    if rank == 0:
        for work in [dist.isend(_share(7), 1, **first), dist.isend(_share(8), 1, **second)]:
            work.wait()
    elif rank == 1:
        for choice, expected in [(second, 8), (first, 7)] if tags else [(first, 7), (second, 8)]:
            work = dist.irecv(tensor := torch.zeros(SIZE * 2), 0, **choice)
            eventually(work.is_completed)
            assert tensor.equal(_share(expected))
            work.wait()
        dist.send(_share(9), 2)
    else:
        dist.recv(tensor := torch.zeros(SIZE * 2), 1)
        assert tensor.equal(_share(9))


def _batches(rank):
    before, after, received = (rank - 1) % SIZE, (rank + 1) % SIZE, torch.zeros(SIZE * 2)
    ring = [dist.P2POp(dist.irecv, received, before), dist.P2POp(dist.isend, _share(rank), after)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert received.equal(_share(before))

    tensors = [torch.full([length], rank + 1.0) for length in (1, 2)]
    with dist._coalescing_manager(async_ops=True) as batch:
        for tensor in tensors:
            dist.all_reduce(tensor)
    batch.wait()
    assert [tensor.tolist() for tensor in tensors] == [[6], [6, 6]]


def _extras(rank, pair, calls):
    backend = c10dplug.backend_of()
    assert backend.whoami() == (rank, SIZE, [0, 1, 2], "cpu")
    assert rank == 1 or c10dplug.backend_of(pair).whoami() == (rank // 2, 2, [0, 2], "cpu")
    assert any(calls["end_coalescing"])
    dist.all_reduce(tensor := backend.allocate_tensor(2, dtype=torch.int64).fill_(rank))
    assert (tensor.tolist(), backend.mem_allocator.owns(tensor)) == ([3, 3], True)


def _any_source(rank):
    dist.barrier()
    if rank == 2:
        dist.send(_share(2), 0)
    elif rank == 0:
        assert dist.recv(tensor := torch.zeros(SIZE * 2)) == 2
        assert tensor.equal(_share(2))
