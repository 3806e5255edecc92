"""Plugins whose hooks do nothing, so that a call costs what the framework costs."""

from __future__ import annotations

from collections.abc import Sequence

from contestants import Plugin
from torch import Tensor

from c10dplug import FINISHED, GroupContext, Handle, ReduceOp, hookimpl, register_plugin


class IdleHandle:
    def wait(self) -> None:
        pass


class Idle:
    outcome: Handle | None = None

    def __init__(self, context: GroupContext) -> None:
        pass

    @hookimpl
    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> Handle | None:
        return self.outcome

    @hookimpl
    def broadcast(self, tensor: Tensor, root: int) -> Handle | None:
        return self.outcome

    @hookimpl
    def reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> Handle | None:
        return self.outcome

    @hookimpl
    def all_gather(self, output: Tensor, input: Tensor) -> Handle | None:
        return self.outcome

    @hookimpl
    def reduce_scatter(self, output: Tensor, input: Tensor, op: ReduceOp) -> Handle | None:
        return self.outcome

    @hookimpl
    def all_to_all(
        self, output: Tensor, input: Tensor, output_splits: Sequence[int], input_splits: Sequence[int]
    ) -> Handle | None:
        return self.outcome

    @hookimpl
    def gather(self, output: Tensor | None, input: Tensor, root: int) -> Handle | None:
        return self.outcome

    @hookimpl
    def scatter(self, output: Tensor, input: Tensor | None, root: int) -> Handle | None:
        return self.outcome

    @hookimpl
    def barrier(self) -> Handle | None:
        return self.outcome

    @hookimpl
    def send(self, tensor: Tensor, peer: int) -> Handle | None:
        return self.outcome

    @hookimpl
    def recv(self, tensor: Tensor, peer: int) -> Handle | None:
        return self.outcome

    @hookimpl
    def abort(self) -> None:
        pass


class IdleWithHandles(Idle):
    outcome = IdleHandle()


class IdleAndFinished(Idle):
    outcome = FINISHED


def register_idle_plugins() -> None:
    register_plugin("idle-blocking", Plugin(Idle, blocking=True, interruptible=True))
    register_plugin("idle-handles", Plugin(IdleWithHandles, blocking=False, interruptible=True))
    register_plugin("idle-finished", Plugin(IdleAndFinished, blocking=False, interruptible=True))
