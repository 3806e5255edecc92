"""Each limit that a plugin can declare is kept. Without the declaration, the same library fails the same cases."""

import logging
import sys
import traceback

import pytest
import torch
import torch.distributed as dist

from c10dplug import BackendInfo
from c10dplug.loading.checks import doubts
from c10dplug.runtime.link.owner import Owner
from judging import judge, outcomes
from ranks import run_ranks
from recording import eventually

SIZES = "(NUM-4 and int64-max) or (COMB-1 and small and int64) or VAL-17 or VAL-18 or LIM-8[split-256]"
PLAIN = "(VAL-1 and int64 and not min and not max)"
CASES = {
    "count": f"{SIZES} or (VAL-9 and complex128)",
    "count-no-messages": SIZES,
    "alignment": f"{PLAIN} or VAL-18 or COMB-3[0]",
    "alignment-handles": f"{PLAIN} or COMB-3[0]",
    "dtypes": "(VAL-8 or VAL-9) and bfloat16",
    "tag15": "LIM-1[bit14] or LIM-1[bit15] or LIM-1[bit30] or P2P-7",
    "tag20": "LIM-1[bit19] or LIM-1[bit20] or P2P-7",
    "thread": f"{PLAIN} or GRP-4 or GRP-7 or PROC-3[all_gather-inference]",
    "thread-polled": f"{PLAIN} or GRP-3 or CONC-4 or ABORT-1[all_reduce-wait] or (CONC-1 and small)",
    "uneven": "VAL-19[all_gather_uneven] or VAL-19[reduce_scatter_uneven]",
}


@pytest.mark.parametrize("backend", CASES)
def test_limit_is_kept(backend, launcher):
    report = judge(launcher, backend, CASES[backend], imports=("limited",), world_size=3)
    assert set(outcomes(report).values()) == {"passed"}, [each.failures for each in report.results if each.failures][:1]
    choices = {"imports": ("limited",), "world_size": 3, "exit_first": True, "time_scale": 0.2}
    assert "failed" in outcomes(judge(launcher, f"{backend}-undeclared", CASES[backend], **choices)).values()


def register_plugins():
    import limited  # noqa: F401


def _refusals(rank):
    with pytest.raises(ValueError, match="the tag 32768 is not between 0 and 32767"):
        dist.send(torch.ones(1), 1 - rank, tag=2**15)
    dist.all_reduce(total := torch.ones(1))
    return total.item()


def test_a_higher_tag_is_refused_and_the_group_goes_on():
    assert run_ranks(_refusals, backend="tag15") == [2, 2]


def _dtypes_without_kernels(rank):
    def new(dtype, count=4):
        return torch.full((count,), rank + 1, dtype=torch.uint8).view(dtype)

    for text, call in {
        "no arithmetic for torch.bits8": lambda: dist.all_reduce(new(torch.bits8)),
        "no arithmetic for torch.float4": lambda: dist.reduce(new(torch.float4_e2m1fn_x2), 0),
    }.items():
        with pytest.raises(ValueError, match=text):
            call()
    for dtype in torch.bits8, torch.float4_e2m1fn_x2, torch.uint4:
        dist.all_gather(outputs := [new(dtype), new(dtype)], new(dtype))
        assert [each.view(torch.uint8).tolist() for each in outputs] == [[1] * 4, [2] * 4]
        (dist.recv if rank else dist.send)((whole := new(dtype))[::2], 1 - rank)
        assert whole.view(torch.uint8).tolist() == [1, rank + 1] * 2
        for work in dist.isend(swapped := new(dtype, 2**17), 1 - rank), dist.irecv(swapped, 1 - rank):
            work.wait()
        assert swapped.view(torch.uint8).tolist() == [2 - rank] * 2**17


def test_dtypes_that_torch_has_no_kernels_for_are_moved_and_not_reduced():
    run_ranks(_dtypes_without_kernels)


def _short_message(rank):
    tensor = torch.full((2**17,), rank + 1.0, requires_grad=True)
    for work in dist.isend(tensor[:4], 1 - rank), dist.irecv(tensor, 1 - rank):
        work.wait()
    assert tensor.tolist() == [2 - rank] * 4 + [rank + 1] * (2**17 - 4)


def test_a_short_message_in_a_swap_leaves_the_rest_of_the_tensor():
    run_ranks(_short_message, backend="plug-gloo")


def _threads_of_groups(rank):
    import limited

    def owners():
        stacks = {thread: traceback.walk_stack(frame) for thread, frame in sys._current_frames().items()}
        return {thread for thread, stack in stacks.items() if any(f.f_code is Owner._serve.__code__ for f, _ in stack)}

    before = owners()
    dist.all_reduce(torch.ones(1), group=(group := dist.new_group()))
    assert len(owners() - before) == 2  # Derived operations have a communicator of their own.
    dist.destroy_process_group(group)
    eventually(lambda: owners() == before)
    return list(limited.calls)


def test_the_one_thread_frees_its_communicator_and_ends():
    assert run_ranks(_threads_of_groups, backend="thread") == [["shutdown"] * 2] * 2


def _traced(rank):
    lines = []
    logging.getLogger("c10dplug").addHandler(handler := logging.Handler())
    handler.emit = lambda record: lines.append(record.getMessage())
    group = dist.new_group()
    dist.all_reduce(torch.ones(5), group=group)
    (dist.recv if rank else dist.send)(torch.ones(3, dtype=torch.int64), 1 - rank, group, tag=7)
    return "\n".join(lines)


@pytest.mark.parametrize("backend", ["plug-gloo", "thread-polled"])
def test_every_hook_call_is_traced(backend):
    sender, receiver = run_ranks(_traced, backend=backend, env={"C10DPLUG_LOG": " Debug"})
    for part in "create_communicator(", "all_reduce(tensor=float32[5], op=SUM", " thread ", "wait(handle=<send", " us":
        assert part in sender
    assert "send(tensor=int64[3], peer=1, tag=7) returned" in sender
    assert f"{backend} on rank 1 in group '1'" in receiver
    assert "recv(tensor=int64[3], peer=0, tag=7)" in receiver


def test_nothing_is_traced_unasked():
    assert run_ranks(_traced) == ["", ""]


def test_declarations_that_cannot_conform_get_a_warning():
    fields = {"spec_version": 2, "device": "cpu", "communicator": object, "blocking": True, "tags": True}
    thread, tags = doubts(BackendInfo(**fields, single_thread="process", max_tag=3), {"send", "recv"})
    assert "holds up every group" in thread and "leave out tags=True" in tags
    assert doubts(BackendInfo(**fields, single_thread="process", max_tag=32767), {"send", "recv", "poll"}) == []
