from pathlib import Path

import pytest
import torch

from c10dplug_conformance import drafting, probing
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
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace('["VAL-16"]', '"VAL-16"').encode(),
        TEXT.lower().replace("any-", "any_").encode(),
        f"schema = 1\n{TEXT}".encode(),
        f'schema = "1"\n{TEXT}'.encode(),
    ],
)
def test_as_people_type_them(data, tmp_path):
    assert load(tmp_path, data) == load(tmp_path, TEXT.encode())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"gloo"', "gloo", "line 1"),
        ("capabilities", "capabilites", "'capabilites' is not one of .*'capabilities'"),
        ("p2p", "p3p", "unknown capability 'p3p'"),
        ("VAL-16", "VAL-160", "deviation 1: no clause or case is 'VAL-160'; did you mean 'VAL-16'"),
        ('"ü"', '""', "deviation 1: reason: expected a text, not ''"),
        ('reason = "ü"', "", "deviation 1: 'reason' is a required"),
        ('"ü"', '"ü"\ntorch = [2.13]', "deviation 1: torch 1: expected a release in quotes"),
        ('"ü"', '"ü"\nintermittent = "yes"', "intermittent: expected true or false"),
        ('["VAL-16"]', "[]", "deviation 1: cases: "),
        ("[[deviation]]", "[deviation]", "deviation: expected tables in"),
        ('"ü"', "[" * 5000 + "]" * 5000, "is not TOML"),
        ('"ü"', "9" * 5000, "digits"),
        ("VAL-16", "*" + "a*" * 40 + "#", "no clause or case"),
        ("backend", "schema = 2\nbackend", "schema: expected 1, which this version of c10dplug reads, not 2"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_name_the_line_or_key(old, new, message, tmp_path):
    with pytest.raises(UsageError, match=message) as raised:
        load(tmp_path, TEXT.replace(old, new).encode())
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_another_encoding_is_refused(encoding, tmp_path):
    with pytest.raises(UsageError, match="is not TOML in UTF-8"):
        load(tmp_path, TEXT.encode(encoding))


def test_deviations_still_run_and_still_count(launcher):
    failing, passing = "REG-3[reduce_scatter]", "REG-3[all_reduce]"
    profile = Profile(deviations=(Deviation((failing, passing), "a reason"),))
    report = judge(launcher, "gloo", failing, profile, world_size=2)
    assert outcomes(report) == {failing: "known-deviation"}
    assert (report.verdict.value, report.exit_status(), report.exit_status(True)) == ("nonconformant", 1, 3)
    report = judge(launcher, "gloo", passing, profile, world_size=2)
    assert (report.stale_deviations, report.exit_status()) == ([passing], 2)


def test_draft_finds_capabilities_and_loads(launcher, tmp_path):
    report = judge(launcher, "gloo", "REG-3 or P2P-5[recv-world] or MEM-1", world_size=2, probe=True, time_scale=0.5)
    (path := tmp_path / "draft.toml").write_text(drafting.draft_profile(report))
    draft = load_profile(path)
    assert {"p2p", "tags", "any-source", "sparse"} <= draft.capabilities
    assert not {"abort", "mem-allocator", "streams"} & draft.capabilities
    assert "REG-3[reduce_scatter]" in draft.deviations[0].cases


def test_every_capability_is_probed():
    assert {*probing.PROBES, "stream-order"} == set(CAPABILITIES)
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
