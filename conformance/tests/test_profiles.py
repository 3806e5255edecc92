from pathlib import Path

import pytest
import torch

from c10dplug_conformance import probing
from c10dplug_conformance.capabilities import CAPABILITIES
from c10dplug_conformance.catalog import all_cases
from c10dplug_conformance.errors import UsageError
from c10dplug_conformance.patterns import release_of
from c10dplug_conformance.profile import Deviation, Profile, load_profile
from judging import judge, outcomes

TEXT = 'backend = "gloo"\ncapabilities = ["p2p", "any-source"]\n\n[[deviation]]\ncases = ["VAL-16"]\nreason = "ü"\n'


def load(tmp_path, data):
    (path := tmp_path / "profile.toml").write_bytes(data)
    profile = load_profile(path)
    return profile.capabilities, sorted(profile.deviations_by_case(all_cases().values(), "2.13"))


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.upper().encode(),
        TEXT.lower().replace("any-", "any_").encode(),
        f"schema = 1\n{TEXT}".encode(),
    ],
)
def test_as_people_type_them(data, tmp_path):
    assert load(tmp_path, data) == load(tmp_path, TEXT.encode())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"gloo"', "gloo", "line 1"),
        ("capabilities", "capabilites", "unknown key 'capabilites'; did you mean 'capabilities'"),
        ("p2p", "p3p", "unknown capability 'p3p'"),
        ("VAL-16", "VAL-160", "deviation 1: no clause or case is 'VAL-160'; did you mean 'VAL-16'"),
        ('"ü"', '""', "deviation 1: 'reason'"),
        ('"ü"', "[" * 5000 + "]" * 5000, "nested deeper than 32 levels"),
        ("backend", "a." * 100_000 + "b", "nested deeper than 32 levels"),
        ('"ü"', "9" * 5000, "digits"),
        ('"ü"', '"' + "a" * 2**22 + '"', "larger than 4 MiB"),
        ("VAL-16", "*" + "a*" * 40 + "#", "no clause or case"),
        ("backend", "schema = 2\nbackend", "'schema' is 2"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_name_the_line_or_key(old, new, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, TEXT.replace(old, new).encode())


def test_a_case_that_a_release_had_may_still_be_listed(tmp_path):
    retired = "LAY-1[functional.all_reduce-input-stepped-all_ranks]"
    assert retired not in all_cases()
    assert load(tmp_path, TEXT.replace("VAL-16", retired).encode())[1] == []


def test_deviations_still_run_and_still_count(launcher):
    failing, passing = "REG-3[reduce_scatter]", "REG-3[all_reduce]"
    profile = Profile(deviations=(Deviation((failing, passing), "a reason"),))
    report = judge(launcher, "gloo", failing, profile, world_size=2)
    assert outcomes(report) == {failing: "known-deviation"}
    assert (report.verdict.value, report.exit_status(), report.exit_status(True)) == ("nonconformant", 1, 3)
    report = judge(launcher, "gloo", passing, profile, world_size=2)
    assert (report.stale_deviations, report.exit_status()) == ([passing], 2)


def test_draft_finds_capabilities_and_loads(launcher, tmp_path):
    report = judge(launcher, "gloo", "REG-3", world_size=2, probe=True, time_scale=0.5)
    (path := tmp_path / "draft.toml").write_text(probing.draft_profile(report))
    draft = load_profile(path)
    assert {"p2p", "tags", "any-source", "sparse"} <= draft.capabilities
    assert not {"abort", "mem-allocator", "streams"} & draft.capabilities
    assert "REG-3[reduce_scatter]" in draft.deviations[0].cases


def test_every_capability_is_probed():
    assert {*probing.PROBES, "streams"} == set(CAPABILITIES)
    for capability, case in probing.PROBES.items():
        if capability not in ("gather-single", "reconfigure", "shrink") or hasattr(torch.distributed, "gather_single"):
            assert capability in all_cases()[case].needs


def test_shipped_profile_names_real_cases():
    deviations = load_profile(Path("gloo")).deviations_by_case(all_cases().values(), release_of(torch.__version__))
    assert "REG-3[reduce_scatter]" in deviations


@pytest.mark.skipif(not hasattr(torch.distributed, "gather_single"), reason="it was drawn up on a later torch")
def test_shipped_profile_of_nccl_names_real_cases():
    profile = load_profile(Path("nccl"))
    assert "streams" in profile.capabilities
    assert "P2P-4" in profile.deviations_by_case(all_cases().values(), "2.14")
