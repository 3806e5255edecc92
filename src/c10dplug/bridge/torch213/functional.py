"""The functional collectives that C++ cannot bring to a Python ProcessGroup, on torch 2.8 to 2.13."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge.common.backend import Common
from c10dplug.bridge.torch213.dispatch import is_last_stop


def _route(ours: Callable[..., Any]) -> Callable[..., Any]:
    def call(stock: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
        group = kwargs.get("group_name", args[-1] if args else None)
        if isinstance(group, str):
            try:
                group = c10d._resolve_process_group(group)
            except RuntimeError:  # A tracer takes any name.
                group = None
        if not isinstance(group, Common) or not is_last_stop((args, kwargs)):
            return stock(*args, **kwargs)
        return ours(group, *args[: None if kwargs.pop("group_name", None) else -1], **kwargs)

    return call


@_route
def all_gather_out(group: Common, input: torch.Tensor, group_size: int, *, out: torch.Tensor) -> torch.Tensor:
    c10d._register_work(out, group.all_gather_single(out, input))
    return out


@_route
def batch_p2p(
    group: Common,
    op_list: Sequence[str],
    peer_list: Sequence[int],
    tag_list: Sequence[int],
    tensors: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    def issue_members() -> None:
        for op, peer, tag, tensor in zip(op_list, peer_list, tag_list, tensors, strict=True):
            {"isend": group.send, "irecv": group.recv}[op]([tensor], peer, tag)

    work = group._as_one_batch(issue_members)
    results = [tensor.new_empty(0) if op == "isend" else tensor for op, tensor in zip(op_list, tensors, strict=True)]
    for result in results:
        c10d._register_work(result, work)
    return results
