"""Numbers that do not fit where a backend keeps them."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

import torch

from c10dplug.derive import collectives
from c10dplug.derive.collectives import Collectives
from c10dplug.runtime.engine.queue import Queue
from c10dplug.runtime.plan.fusion import Fusion
from c10dplug.runtime.plan.requests import Reduction, Requests
from c10dplug_faults.data import spoil_last_element
from c10dplug_faults.model import around, fault


@fault("LIM-5[broadcast-4GiB]")
def count_of_32_bits() -> None:
    """broadcast moves only as many elements as the low 32 bits of its count say."""
    around(Collectives, "broadcast")(lambda good, self, tensor, root: good(self, tensor[: len(tensor) % 2**32], root))


@fault("LIM-1[bit16]")
def tags_cut_to_16_bits() -> None:
    """Tags that differ only above their low 16 bits are the same."""
    around(Requests, "message")(lambda good, self, out, tensor, peer, tag: good(self, out, tensor, peer, tag % 2**16))


@fault("LIM-2[messages-10_bits]")
def sequence_number_of_10_bits() -> None:
    """A small message is taken for the small one that was sent 1,024 before it."""
    counts, slots = Counter[int](), dict[tuple[int, int], torch.Tensor]()

    @around(Requests, "message")
    def message(good: Any, self: Requests, outgoing: bool, tensor: torch.Tensor, peer: int, tag: int) -> Any:
        if outgoing:
            counts[peer] += 1
            earlier = slots.pop((peer, counts[peer] % 1024), None)
            if tensor.nbytes <= 64:
                slots[peer, counts[peer] % 1024] = tensor.clone()
                tensor = earlier if earlier is not None and earlier.shape == tensor.shape else tensor
        return good(self, outgoing, tensor, peer, tag)


@fault("LIM-3[coalesced_tensors]")
def coalesced_call_has_1024_slots() -> None:
    """The tensors beyond a fixed table are left as they were."""
    around(Fusion, "all_reduce")(lambda good, self, tensors, how: good(self, tensors[:1024], how))


@fault("LIM-4[all_reduce-to_8MiB]")
def last_slot_exactly_full() -> None:
    """all_reduce is wrong at exactly 4 MiB."""
    spoil_last_element("all_reduce", lambda self, output: output.nbytes == 4 << 20)


@fault("LIM-6[32_bits_of_ms]")
def timeout_of_32_bits() -> None:
    """The group's timeout is kept as 32 bits of milliseconds."""
    around(Queue, "__init__")(
        lambda good, self, info, health, seconds, log: good(self, info, health, seconds * 1000 % 2**32 / 1000, log)
    )


@fault("LIM-7[alive]")
def group_id_of_6_bits() -> None:
    """The 65th group of a process has the first one's channel, and its sums go wrong."""
    numbers, confused = itertools.count(), set[Collectives]()
    around(Collectives, "__init__")(
        lambda good, self, *args: good(self, *args) or (confused.add(self) if next(numbers) >= 64 else None)
    )
    spoil_last_element("all_reduce", lambda self, output: self in confused)


@fault("LIM-8[factor-53_bits]")
def factor_kept_as_float32() -> None:
    """The factor of PREMUL_SUM loses its low bits."""
    around(Reduction, "scale")(
        lambda good, self, flat: good(self._replace(factor=self.factor and torch.tensor(self.factor).item()), flat)
    )


@fault("LIM-9[reduce_scatter_tensor-float16_avg]")
def last_widened_piece_is_dropped() -> None:
    """A reduction that is widened in pieces leaves out the last."""
    around(collectives, "pieces")(lambda good, numel, blocks: list(good(numel, blocks))[:-1])


@fault("LIM-10[all_reduce_coalesced-ragged]")
def empty_member_ends_the_list() -> None:
    """A coalesced all_reduce stops at an empty tensor that follows a full one."""

    @around(Fusion, "all_reduce")
    def all_reduce(good: Any, self: Fusion, tensors: list[torch.Tensor], how: Reduction) -> Any:
        return good(self, [tensors[0], *itertools.takewhile(torch.Tensor.numel, tensors[1:])], how)


@fault("LIM-4[all_gather_into_tensor-32MiB]")
def share_cut_at_16_mib() -> None:
    """all_gather spoils the end of a share that is larger than its staging buffer."""
    spoil_last_element("all_gather", lambda self, output: output.nbytes // self.size > 2**24)


@fault("LIM-4[all_reduce-256MiB]")
def last_of_many_pieces_is_dropped() -> None:
    """all_reduce spoils the end of a tensor of more than 128 MiB."""
    spoil_last_element("all_reduce", lambda self, output: output.nbytes > 2**27)


@fault("LIM-11[send_recv]")
def slot_shared_across_large_messages() -> None:
    """A small message brings the values of the one 1,024 before it, if only large ones lie between."""
    counts, last = Counter[int](), dict[int, tuple[int, torch.Tensor]]()

    @around(Requests, "message")
    def message(good: Any, self: Requests, outgoing: bool, tensor: torch.Tensor, peer: int, tag: int) -> Any:
        counts[peer] += outgoing
        if outgoing and tensor.nbytes <= 64:
            number, earlier = last.get(peer, (0, tensor))
            last[peer] = counts[peer], tensor.clone()
            tensor = earlier if counts[peer] - number == 1024 and earlier.shape == tensor.shape else tensor
        return good(self, outgoing, tensor, peer, tag)
