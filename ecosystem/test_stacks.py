"""Real training stacks, at two ranks or on two hosts of two. Their losses on a plugin have to be those on Gloo."""

import functools
import json
import os
import re
from pathlib import Path

import pytest

from cluster import Cluster
from commands import ROOT, torchrun

PROGRAMS = Path(__file__).with_name("programs")
#: Each job's program and arguments. One that has BACKEND names the backend itself, and the others are unmodified.
JOBS = {
    "trainer": ["with_trainer.py"],
    "accelerate": ["with_accelerate.py"],
    "lightning": ["with_lightning.py"],
    "lightning-named": ["with_lightning.py", "BACKEND"],
    "deepspeed-zero2": ["with_deepspeed.py", "2"],
    "deepspeed-zero3-named": ["with_deepspeed.py", "3", "BACKEND"],
}


@functools.cache
def outcome(job, backend, on_two_hosts):
    program, *arguments = JOBS[job]
    replace = "" if backend == "gloo" or "BACKEND" in arguments else f"gloo={backend}"
    arguments = [PROGRAMS / program, *(backend if each == "BACKEND" else each for each in arguments)]
    variables = {"C10DPLUG_REPLACE": replace, "ACCELERATE_USE_CPU": "1"}
    if on_two_hosts:
        if job == "trainer":  # The hosts reach nothing outside, so a run here downloads the model for them.
            outcome(job, "gloo", on_two_hosts=False)
        variables["HF_HUB_OFFLINE"] = "1"
        with Cluster(2, shared=[Path(os.environ["XDG_CACHE_HOME"])]) as cluster:
            statuses, outputs = zip(*cluster.torchrun([2, 2], *arguments, variables=variables), strict=True)
        output = "".join(outputs)
        assert statuses == (0, 0), output[-6000:]
    else:
        output = torchrun(*arguments, **variables)
    return sorted(
        (json.loads(each) for each in re.findall(r"OUTCOME (\{.*?\})", output)), key=lambda each: each["rank"]
    )


@pytest.mark.parametrize(("backend", "ranks"), [("plug-gloo", 2), ("plug-shm", 2), ("plug-hybrid", 4)])
@pytest.mark.parametrize("job", JOBS)
def test_losses_are_those_of_stock_gloo(job, backend, ranks):
    ours, stock = (outcome(job, each, on_two_hosts=ranks == 4) for each in (backend, "gloo"))
    assert [each["served_by"] for each in (*ours, *stock)] == [[backend]] * ranks + [[]] * ranks
    for mine, theirs in zip(ours, stock, strict=True):
        assert len(mine["losses"]) >= 4 and mine["operations"] >= len(mine["losses"])
        assert mine["losses"] == pytest.approx(theirs["losses"], rel=1e-5)


def test_the_docs_show_what_is_run():
    sources = "".join(path.read_text() for path in PROGRAMS.glob("*.py"))
    for line in re.findall(
        r"`((?:DDPStrategy|deepspeed\.init_distributed)\(\w+=)", (ROOT / "docs/how-to/existing-programs.md").read_text()
    ):
        assert line in sources
