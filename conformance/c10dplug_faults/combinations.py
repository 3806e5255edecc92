"""Faults that need two conditions to meet, or a call before them."""

from __future__ import annotations

import threading
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from c10dplug.bridge.common.backend import Common
from c10dplug.bridge.common.calls import Calls
from c10dplug.derive.collectives import Collectives
from c10dplug.runtime.plan.fusion import Fusion
from c10dplug.runtime.plan.requests import SUM, Requests
from c10dplug_faults.data import spoil_last_element
from c10dplug_faults.model import around, fault


@fault(
    "COMB-1[all_gather-alone-float8_e4m3fn-copy-large-contiguous-aligned-repeated_output-reordered-wait_timeout-plain-together-more]"
)
def repeated_output_is_torn() -> None:
    """One buffer that an output list repeats ends with parts of several ranks' blocks."""

    @around(Requests, "all_gather")
    def all_gather(good: Any, self: Requests, outputs: Any, input: torch.Tensor) -> Any:
        if len(outputs) < 2 or outputs[0].data_ptr() != outputs[1].data_ptr():
            return good(self, outputs, input)
        operation, half = good(self, apart := [torch.empty_like(each) for each in outputs], input), len(input) // 2
        (run,) = operation.collectives

        def tear() -> None:
            outputs[0][:half], outputs[0][half:] = apart[0][:half], apart[1][half:]

        operation.collectives = (lambda: (run(), self._then(tear)),)
        return operation


@fault("VAL-26[all_gather]")
def repeated_output_is_sent_on() -> None:
    """A rank whose outputs are one tensor has its own block overwritten before it is sent."""

    @around(Requests, "all_gather")
    def all_gather(good: Any, self: Requests, outputs: Any, input: torch.Tensor) -> Any:
        is_repeated = len(outputs) > 1 and outputs[0].data_ptr() == outputs[1].data_ptr()
        return good(self, outputs, outputs[0].clone() if is_repeated else input)


@fault("GRP-12[send_recv]", since=(2, 13))
def global_rank_in_every_send() -> None:
    """A send takes its peer's global rank for its rank in the group."""
    around(Calls, "send")(
        lambda good, self, tensors, peer, tag: good(self, tensors, self._group.context.global_ranks[peer], tag)
    )


@fault(
    "COMB-2[send_recv-alone-int16-copy-tiny-output_columns-input_unaligned-separate-reordered-thread-deterministic-late_receiver-exit]"
)
def buffered_send_lost_at_exit() -> None:
    """An asynchronous send is finished once it is buffered, and nothing flushes the buffer when the process exits."""

    @around(dist, "isend")
    def isend(good: Any, tensor: torch.Tensor, *args: Any) -> Any:
        buffered = tensor.clone()
        timer = threading.Timer(2, lambda: good(buffered, *args).wait())
        timer.daemon = True
        timer.start()
        return SimpleNamespace(wait=lambda: True)


@fault("COMB-3[1]")
def scratch_keeps_the_last_dtype() -> None:
    """A collective is wrong if the one before it in its group was of another dtype."""
    last: dict[Collectives, torch.dtype] = {}

    def follows_another(self: Collectives, output: torch.Tensor) -> bool:
        previous, last[self] = last.get(self, output.dtype), output.dtype
        return previous is not output.dtype

    for hook in "all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all":
        spoil_last_element(hook, follows_another)


@fault("VAL-18[reduce_scatter_uneven]")
def uneven_reduce_scatter_always_sums() -> None:
    """The path for a list of uneven tensors forgets the reduction."""
    around(Requests, "_uneven_reduce_scatter")(lambda good, self, output, inputs, how: good(self, output, inputs, SUM))


@fault("VAL-18[all_gather_uneven-int64-world]")
def uneven_all_gather_counts_four_bytes() -> None:
    """The path for a list of uneven tensors moves four bytes for each element."""

    @around(Requests, "_uneven_all_gather")
    def all_gather(good: Any, self: Requests, outputs: Any, input: torch.Tensor) -> Any:
        sent = input.clone()
        sent.view(-1)[sent.numel() * 4 // sent.element_size() :] = 0
        return good(self, outputs, sent)


@fault("ARG-9[managed.all_gather]")
def coalesced_all_gather_packs_in_one_dtype() -> None:
    """A coalesced all-gather converts its members to the dtype of the first."""
    around(Fusion, "all_gather")(
        lambda good, self, outputs, inputs: good(self, outputs, [t.to(inputs[0].dtype).to(t.dtype) for t in inputs])
    )


@fault("P2P-5[tagged-world]")
def receive_from_any_rank_drops_its_tag() -> None:
    """A receive that names no sender takes messages with the tag 0."""
    around(Requests, "message")(
        lambda good, self, out, tensor, peer, tag: good(self, out, tensor, peer, 0 if peer is None else tag)
    )


@fault("GRP-7[descending]", since=(2, 14))
def split_sorts_its_ranks() -> None:
    """A split numbers its members in ascending order, not as they were listed."""
    around(Common, "_split")(lambda good, self, store, ranks, *args: good(self, store, sorted(ranks), *args))
