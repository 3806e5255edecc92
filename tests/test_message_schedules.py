"""The messages of a derived collective depend on its sizes alone, so ranks may lay their tensors out differently."""

import pytest
import torch
import torch.distributed as dist

from c10dplug import BackendInfo, hookimpl, register_plugin
from ranks import run_ranks

COUNTS = 3, 40_000  # The larger goes block by block.
LIMITS = {"unlimited": None, "limited": 16384}
messages = []


class Messages:
    def __init__(self, context):
        self.gloo = dist.ProcessGroupGloo(context.store, context.rank, context.size, context.timeout)
        self.gloo.barrier().wait()

    @hookimpl
    def send(self, tensor, peer, tag):
        messages.append(("send", peer, tensor.numel()))
        return self.gloo.send([tensor], peer, tag)

    @hookimpl
    def recv(self, tensor, peer, tag):
        messages.append(("recv", peer, tensor.numel()))
        return self.gloo.recv([tensor], peer, tag)


class Plugin:
    def __init__(self, max_count):
        self.max_count = max_count

    @hookimpl
    def describe_backend(self):
        declared = {"blocking": False, "tags": True, "concurrent_p2p": True, "max_count": self.max_count}
        return BackendInfo(spec_version=2, device="cpu", communicator=Messages, **declared)


def register_plugins():
    for name, max_count in LIMITS.items():
        register_plugin(name, Plugin(max_count))


def _schedule(rank, size, count, layout):
    values = torch.arange(size * count, dtype=torch.float64).view(size, count)
    blocks = {
        "joined": list(torch.zeros_like(values)),
        "apart": [torch.zeros_like(row) for row in values],
        "strided": list(values.new_zeros(count, size).t()),
    }[layout]
    messages.clear()
    dist.all_gather(blocks, values[rank])
    assert torch.equal(torch.stack(blocks), values)
    dist.reduce_scatter(total := values.new_zeros(count), blocks)
    assert torch.equal(total, size * values[rank])
    return list(messages)


def _every_layout(rank):
    size = dist.get_world_size()
    for count in COUNTS:
        joined, apart, strided = (_schedule(rank, size, count, each) for each in ("joined", "apart", "strided"))
        assert joined == apart == strided
        assert _schedule(rank, size, count, "apart" if rank else "strided") == joined
    return max(count for _, _, count in joined)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("backend", LIMITS)
def test_every_layout_of_a_list_sends_the_same_messages(backend, size):
    assert set(run_ranks(_every_layout, size=size, backend=backend)) == {LIMITS[backend] or max(COUNTS)}
