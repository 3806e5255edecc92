"""A plugin made of two others: one within a host, and one between hosts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from c10dplug.derive.wire import Staged
from c10dplug.errors import PluginError
from c10dplug.hookspec import BackendInfo, GroupContext, ReduceOp, hookimpl
from c10dplug.loading import catalog
from c10dplug.loading.plugin import Variant


class TwoLevelPlugin:
    """Each argument is a plugin's name, or what ``register_plugin`` takes.

    It serves the devices of ``within``. ``between`` has to serve the CPU, with ``send`` and ``recv``.
    """

    def __init__(self, *, within: object, between: object) -> None:
        self._within, self._between = within, between

    def _levels(self, device: str) -> tuple[Variant, Variant]:
        within, plugin = catalog.resolve(self._within).variant(device), catalog.resolve(self._between)
        if "send" not in (between := plugin.variant("cpu")).hooks:
            raise PluginError(f"{plugin.label} has no hooks send and recv, so it cannot be the level between hosts")
        return within, between

    @hookimpl
    def describe_backend(self) -> list[BackendInfo]:
        return [_info_of(*self._levels(each.info.device)) for each in catalog.resolve(self._within).variants]

    @hookimpl
    def unavailable_reason(self, device: str) -> str | None:
        reasons = ((level.plugin.name, level.unavailable()) for level in self._levels(device))
        return next((f"{name} cannot: {reason}" for name, reason in reasons if reason is not None), None)

    @hookimpl
    def library_version(self, device: str) -> str:
        within, between = (level.library_version() or level.plugin.name for level in self._levels(device))
        return f"{within} within hosts, {between} between them"

    @hookimpl
    def delegate(self, context: GroupContext) -> object:
        """A group that needs only one level has that plugin, and all of its speed."""
        within, _ = self._levels(context.device.type)
        if (hosts := len(set(context.hosts))) == 1 and "send" in within.hooks:
            return self._within
        return self._between if hosts == context.size and context.device.type == "cpu" else None

    @hookimpl
    def create_communicator(self, context: GroupContext) -> TwoLevelCommunicator:
        return TwoLevelCommunicator(*self._levels(context.device.type), context)


def _info_of(within: Variant, between: Variant) -> BackendInfo:
    """It claims what holds wherever the ranks are."""
    both = within.info, between.info
    carriers = both if "send" in within.hooks else both[1:]
    # A message can be left to a library only if that takes the program's tensor, and does not block.
    is_concurrent = within.info.device == "cpu" and all(each.concurrent_p2p and not each.blocking for each in carriers)
    has_tags = all(each.tags for each in carriers)
    can_end = within.info.interruptible or (within.info.streams and "abort" in within.hooks)
    return BackendInfo(
        spec_version=2,
        device=within.info.device,
        communicator=TwoLevelCommunicator,
        blocking=not is_concurrent,
        reduce_ops=[op for op in ReduceOp if op is not ReduceOp.AVG],
        tags=has_tags,
        max_tag=min((each.max_tag for each in carriers if has_tags and each.max_tag is not None), default=None),
        any_source=is_concurrent and all(each.any_source and not each.max_count for each in carriers),
        concurrent_p2p=is_concurrent,
        interruptible=can_end and between.info.interruptible,
        sharing_variables=within.info.sharing_variables,
        variables=[prefix for each in both for prefix in each.variables or ()],
        rank_imports=[module for each in both for module in each.rank_imports],
        note=f"{within.plugin.name} within a host, {between.plugin.name} between hosts",
    )


class TwoLevelCommunicator:
    def __init__(self, within: Variant, between: Variant, context: GroupContext) -> None:
        from c10dplug.runtime.levels.composite import Composite  # Describing a plugin does not load the runtime.

        self._levels = Composite(_info_of(within, between), within, between, context)

    @hookimpl
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp, async_op: bool, signature: bytes) -> Any:
        return self._levels.collective("all_reduce", signature, async_op, tensor, op)

    @hookimpl
    def broadcast(self, tensor: torch.Tensor, root: int, async_op: bool, signature: bytes) -> Any:
        return self._levels.collective("broadcast", signature, async_op, tensor, root)

    @hookimpl
    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int, async_op: bool, signature: bytes) -> Any:
        return self._levels.collective("reduce", signature, async_op, tensor, op, root)

    @hookimpl
    def all_gather(self, output: torch.Tensor, input: torch.Tensor, async_op: bool, signature: bytes) -> Any:
        return self._levels.collective("all_gather", signature, async_op, output, input)

    @hookimpl
    def reduce_scatter(
        self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp, async_op: bool, signature: bytes
    ) -> Any:
        return self._levels.collective("reduce_scatter", signature, async_op, output, input, op)

    @hookimpl
    def all_to_all(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        async_op: bool,
        signature: bytes,
    ) -> Any:
        return self._levels.collective("all_to_all", signature, async_op, output, input, output_splits, input_splits)

    @hookimpl
    def gather(
        self, output: torch.Tensor | None, input: torch.Tensor, root: int, async_op: bool, signature: bytes
    ) -> Any:
        return self._levels.collective("gather", signature, async_op, output, input, root)

    @hookimpl
    def scatter(
        self, output: torch.Tensor, input: torch.Tensor | None, root: int, async_op: bool, signature: bytes
    ) -> Any:
        return self._levels.collective("scatter", signature, async_op, output, input, root)

    @hookimpl
    def barrier(self, async_op: bool, signature: bytes) -> Any:
        return self._levels.collective("barrier", signature, async_op)

    @hookimpl
    def send(self, tensor: torch.Tensor, peer: int, tag: int, signature: bytes) -> Any:
        return self._levels.message(Staged(True, tensor, peer, tag, signature))

    @hookimpl
    def recv(self, tensor: torch.Tensor, peer: int | None, tag: int, signature: bytes) -> Any:
        return self._levels.message(Staged(False, tensor, peer, tag, signature))

    @hookimpl
    def get_error(self) -> str | None:
        return self._levels.error()

    @hookimpl
    def abort(self) -> None:
        self._levels.abort()

    @hookimpl
    def shutdown(self) -> None:
        self._levels.shut_down()
