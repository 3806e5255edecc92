"""Sends, receives and batches."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from c10dplug.bridge.common import coalescing
from c10dplug.bridge.common.backend import Common
from c10dplug.bridge.common.work import Work
from c10dplug.runtime.engine import batch
from c10dplug.runtime.engine.order import Order
from c10dplug.runtime.link.link import Link
from c10dplug.runtime.link.mailbox import Mailbox
from c10dplug.runtime.link.wire import DerivedWire
from c10dplug.runtime.operation import Operation
from c10dplug.runtime.plan.requests import Requests
from c10dplug_faults.model import around, disable, fault


def _drop_tags() -> None:
    around(Requests, "message")(lambda good, self, outgoing, tensor, peer, tag: good(self, outgoing, tensor, peer, 0))


@fault("P2P-3[size3-small]")
def tags_dropped() -> None:
    """Every message travels with tag 0."""
    _drop_tags()


@fault("P2P-4", backend="plug-shm")
def tags_ignored_and_not_refused() -> None:
    """A library without tags accepts them."""
    plugin = importlib.import_module("c10dplug_shm")
    around(plugin, "BackendInfo")(lambda good, **fields: good(**fields | {"tags": False}))
    _drop_tags()


@fault("P2P-1[world]", "P2P-9", "PIPE-1[gpipe]", since=(2, 13))
def message_received_into_a_copy() -> None:
    """A message of floats is received into a staging tensor, and never copied back."""

    @around(Requests, "message")
    def message(good: Any, self: Requests, outgoing: bool, tensor: torch.Tensor, *args: Any) -> Any:
        return good(self, outgoing, tensor.detach().clone() if tensor.is_floating_point() else tensor, *args)


@fault("P2P-2")
def send_buffer_cached_by_size() -> None:
    """A send repeats the first message of its size."""
    first: dict[int, torch.Tensor] = {}

    @around(Requests, "message")
    def message(good: Any, self: Requests, outgoing: bool, tensor: torch.Tensor, *args: Any) -> Any:
        return good(self, outgoing, first.setdefault(tensor.numel(), tensor) if outgoing else tensor, *args)


@fault("P2P-5[recv-world]")
def source_rank_lost() -> None:
    """A receive from any rank reports rank 0."""
    disable(Work, "source_rank", "_source_rank", result=0)


@fault("P2P-6[receive-size3]")
def messages_take_turns() -> None:
    """One thread serves all sends and receives, in order."""
    around(Order, "__init__")(lambda good, self, info: good(self, info) or setattr(self, "_concurrent", False))


@fault("P2P-7[send-all_reduce]")
def collectives_share_the_users_tag() -> None:
    """Collectives that are built from messages use tag 0."""
    around(DerivedWire, "__init__")(lambda good, self, link, tag, *more: good(self, link, 0, *more))


@fault("P2P-8")
def message_to_self_dropped() -> None:
    """A rank's message to itself succeeds and delivers nothing."""
    disable(Mailbox, "receive")


@fault("COAL-1[ring-send-size1025]")
def batch_deadlocks_above_1024_floats() -> None:
    """The large members of a batch run one after another, in the order listed."""

    @around(Link, "post")
    def post(good: Any, self: Link, operation: Operation, messages: Any) -> None:
        for message in messages:
            good(self, operation, [message])
            if message.tensor.numel() > 1024 and not message.tag:
                self.complete(operation)


@fault("COAL-2[broadcast-async]")
def batch_loses_its_last_member() -> None:
    """The work of a batch leaves out the last member."""
    around(Operation, "absorb")(lambda good, self, members: good(self, members[:-1]))


@fault("COAL-3")
def batches_only_on_cuda() -> None:
    """torch sends the members of a batch one by one unless they are on CUDA."""
    Common.supports_coalescing = False
    around(coalescing, "batch_isend_irecv")(lambda good, stock, batch: stock(batch))


@fault("COAL-5")
def batch_belongs_to_the_group() -> None:
    """While one thread has a batch open, the calls of every thread join it."""
    disable(batch, "flow", result="any thread")
