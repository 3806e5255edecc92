"""``conform --part`` and ``report --merge``."""

import copy
import json
from collections import Counter

import pytest

from c10dplug.cli import main
from c10dplug_conformance import judging, revision, session
from c10dplug_conformance.catalog import all_cases
from c10dplug_conformance.formats import document
from c10dplug_conformance.parts import deal
from c10dplug_conformance.profile import Deviation, Profile
from judging import judge

KNOWN, STALE = "REG-3[reduce_scatter]", "REG-3[all_reduce]"
#: On stock Gloo with no claims: passes, cases that are not claimed, and one that needs more ranks.
SMALL_SUITE = [case_id for case_id in all_cases() if case_id.partition("[")[0] in ("VAL-3", "GRP-5")]


def limit_the_suite(patch, case_ids):
    for module in session, judging, revision:
        patch.setattr(module, "all_cases", lambda: {case_id: all_cases()[case_id] for case_id in case_ids})


def run_in_parts(launcher, case_ids, count, **choices):
    """The report of one run on a suite of these cases alone, and those of its parts."""
    with pytest.MonkeyPatch.context() as patch:
        limit_the_suite(patch, case_ids)
        parts = [None, *((index + 1, count) for index in range(count))]
        whole, *others = (judge(launcher, "gloo", world_size=2, part=part, **choices) for part in parts)
    assert [part.exit_status() != 0 for part in others] == [True] * count
    return whole, [json.loads(document.to_json(part.to_json())) for part in others]


@pytest.fixture(scope="module")
def good_run(launcher):
    return run_in_parts(launcher, SMALL_SUITE, 3)


@pytest.fixture
def parts(good_run):
    return copy.deepcopy(good_run[1])


@pytest.fixture
def merge(tmp_path, capsys, monkeypatch):
    """Returns the exit status, and the merged report or the error."""
    limit_the_suite(monkeypatch, SMALL_SUITE)

    def run(parts, *flags):
        paths = [tmp_path / f"{number}.json" for number in range(len(parts))]
        for path, part in zip(paths, parts, strict=True):
            path.write_text(json.dumps(part))
        (merged := tmp_path / "merged.json").unlink(missing_ok=True)
        status = main(["report", "--merge", *map(str, [*paths, "--json", merged, *flags])])
        return status, document.load(merged) if merged.exists() else capsys.readouterr().err

    return run


def without_times(report):
    """Nor the order in which the ranks happened to report their failures."""
    cases = [case | {"seconds": 0, "failures": sorted(map(str, case.get("failures", [])))} for case in report["cases"]]
    environment = {name: value for name, value in report["environment"].items() if name not in ("started", "parts")}
    return report | {"seconds": 0, "environment": environment, "cases": cases}


@pytest.mark.parametrize("count", [2, 3, 7])
def test_parts_are_even(count):
    cases = list(all_cases().values())
    dealt = deal(cases, count, lambda case: True)
    for chosen in cases, [case for case in cases if case.clause.destructive]:
        sizes = Counter(dealt[case.id] for case in chosen)
        assert sorted(sizes) == list(range(1, count + 1))
        assert max(sizes.values()) - min(sizes.values()) <= 4


def test_parts_give_the_verdict_of_one_run(good_run, parts, merge, tmp_path):
    assert [part["incomplete_because"] for part in parts] == [[f"this is only part {n}/3"] for n in (1, 2, 3)]
    status, merged = merge(parts[::-1], "--html", tmp_path / "out.html", "--junit", tmp_path / "out.xml")
    assert (status, merged["verdict"]) == (0, "conformant")
    assert without_times(merged) == without_times(good_run[0].to_json())
    assert "3 parts" in (tmp_path / "out.html").read_text()
    assert "VAL-3[broadcast]" in (tmp_path / "out.xml").read_text()


def test_filters_deviations_and_simulation_survive(launcher, merge, tmp_path, monkeypatch):
    listing = 'description = "a toy"\n[[cannot_run]]\ncases = "VAL-3[reduce]"\nreason = "it has no reduce"'
    (path := tmp_path / "simulation.toml").write_text(listing)
    monkeypatch.setenv("C10DPLUG_SIMULATION", str(path))
    profile = Profile(deviations=(Deviation((KNOWN, STALE), "a reason"),))
    whole, parts = run_in_parts(launcher, [STALE, KNOWN, *SMALL_SUITE], 2, profile=profile, keyword="not GRP-5")
    status, merged = merge(parts)
    assert without_times(merged) == without_times(whole.to_json())
    assert (status, merged["verdict"], merged["stale_deviations"]) == (1, "nonconformant", [STALE])
    assert merge(parts, "--only-new-failures")[0] == whole.exit_status(only_new_failures=True) == 2


def test_missing_and_interrupted_parts_are_named(launcher, merge, monkeypatch):
    def interrupt(self, result):
        raise KeyboardInterrupt

    limit_the_suite(monkeypatch, SMALL_SUITE)
    parts = [judge(launcher, "gloo", world_size=2, part=(1, 4))]
    monkeypatch.setattr(session.Session, "_execute", interrupt)
    parts.append(judge(launcher, "gloo", world_size=2, part=(2, 4)))
    monkeypatch.setattr(judging, "settle", lambda *_: interrupt(None, None))
    parts.append(judge(launcher, "gloo", world_size=2, part=(4, 4)))
    status, merged = merge([part.to_json() for part in parts])
    assert (status, merged["verdict"], merged["world_size"]) == (3, "incomplete", 2)
    interrupted = [f"part {index}/4: the run was interrupted" for index in (2, 4)]
    assert merged["incomplete_because"] == ["part 3/4 is missing", *interrupted]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda part: part.update(backend="other"), 'differ in the backend: "gloo" and "other"'),
        (lambda part: part["environment"].update(torch="1.0"), "differ in torch"),
        (lambda part: part["clauses"][0].update(rule="Another."), "differ in the suite's cases"),
        (lambda part: part.update(world_size=1), "differ in the world size: 2 and 1"),
        (lambda part: part["environment"].update(device_name="H100"), "differ in the device"),
        (lambda part: part["environment"].update(imports=["a_fault"]), "differ in the imports"),
        (lambda part: part.update(capabilities=["tags"]), "differ in the capabilities"),
        (lambda part: part["part"].update(profile="0123"), "differ in the profile"),
        (lambda part: part.update(sharing={"ranks_per_device": 2, "variables": {}}), "differ in the sharing"),
        (lambda part: part.update(simulation={"description": "a", "cannot_run": []}), "differ in the simulation"),
        (lambda part: part["part"]["filters"].update(quick=True), "differ in the filters"),
        (lambda part: part["part"].update(count=4), "differ in the number of parts: 3 and 4"),
        (lambda part: part["part"].update(index=1), "part 1 is given twice"),
        (lambda part: part["part"].update(index=4), "there is no part 4/3"),
        (lambda part: part["part"].update(cases=SMALL_SUITE), "both hold"),
        (lambda part: part["part"].update(cases=[]), "belongs to another part"),
        (lambda part: part.pop("part"), "no report of `c10dplug conform --part`"),
    ],
)
def test_strangers_are_refused(change, message, parts, merge):
    change(parts[1])
    status, error = merge(parts)
    assert status == 2
    assert message in error


def test_no_part_is_overwritten(parts, merge, tmp_path):
    assert "would overwrite" in merge(parts, "--html", tmp_path / "2.json")[1]
