"""Real training stacks at two ranks. Each program's losses on a plugin have to be those on stock Gloo."""

import functools
import json
import re
from pathlib import Path

import pytest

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
def outcome(job, backend):
    program, *arguments = JOBS[job]
    replace = "" if backend == "gloo" or "BACKEND" in arguments else f"gloo={backend}"
    arguments = [backend if each == "BACKEND" else each for each in arguments]
    output = torchrun(PROGRAMS / program, *arguments, C10DPLUG_REPLACE=replace, ACCELERATE_USE_CPU="1")
    return sorted(
        (json.loads(each) for each in re.findall(r"OUTCOME (\{.*?\})", output)), key=lambda each: each["rank"]
    )


@pytest.mark.parametrize("backend", ["plug-gloo", "plug-shm"])
@pytest.mark.parametrize("job", JOBS)
def test_losses_are_those_of_stock_gloo(job, backend):
    ours, stock = outcome(job, backend), outcome(job, "gloo")
    assert [each["served_by"] for each in (*ours, *stock)] == [[backend]] * 2 + [[]] * 2
    for mine, theirs in zip(ours, stock, strict=True):
        assert len(mine["losses"]) >= 4 and mine["operations"] >= len(mine["losses"])
        assert mine["losses"] == pytest.approx(theirs["losses"], rel=1e-5)


def test_the_docs_show_what_is_run():
    sources = "".join(path.read_text() for path in PROGRAMS.glob("*.py"))
    for line in re.findall(
        r"`((?:DDPStrategy|deepspeed\.init_distributed)\(\w+=)", (ROOT / "docs/stacks.md").read_text()
    ):
        assert line in sources
