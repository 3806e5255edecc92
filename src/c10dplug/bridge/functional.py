"""Kernels for the functional collectives that C++ cannot bring to a Python ProcessGroup, on torch 2.8 to 2.13."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge.common import Common


def all_gather_out(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return _route(operator, _all_gather_out, args, kwargs)


def batch_p2p(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return _route(operator, _batch_p2p, args, kwargs)


def _route(operator: Any, ours: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    group = c10d._resolve_process_group(args[-1]) if isinstance(args[-1], str) else args[-1]
    if isinstance(group, Common):
        return ours(group, *args[:-1], **kwargs)
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def _all_gather_out(group: Common, input: torch.Tensor, group_size: int, *, out: torch.Tensor) -> torch.Tensor:
    c10d._register_work(out, group.all_gather_single(out, input))
    return out


def _batch_p2p(
    group: Common, ops: Sequence[str], peers: Sequence[int], tags: Sequence[int], tensors: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    def issue_members() -> None:
        for op, peer, tag, tensor in zip(ops, peers, tags, tensors, strict=True):
            {"isend": group.send, "irecv": group.recv}[op]([tensor], peer, tag)

    work = group._as_one_batch(issue_members)
    results = [tensor.new_empty(0) if op == "isend" else tensor for op, tensor in zip(ops, tensors, strict=True)]
    for result in results:
        c10d._register_work(result, work)
    return results
