"""The bridge of torch 2.14 and later: a Backend inside torch's own ProcessGroup."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from c10dplug.bridge import version
from c10dplug.bridge.common import registry
from c10dplug.bridge.common.backend import Common, registry_tensors
from c10dplug.bridge.common.calls import collective_methods
from c10dplug.bridge.common.overloads import by_position
from c10dplug.bridge.common.repeats import MISS, repeating
from c10dplug.bridge.common.work import Work
from c10dplug.bridge.dynamo import hide, hide_methods
from c10dplug.runtime.group import Group
from c10dplug.runtime.operation import Operation


class _Issued(threading.local):
    expected = False  # Set while a patched ProcessGroup method waits for the work behind the holder.
    work: Work | None = None


issued = _Issued()


@hide_methods
class PluginBackend(Common, c10d.Backend):
    def __init__(self, group: Group, stands_in_for: str | None, store: Any) -> None:
        c10d.Backend.__init__(self, group.context.rank, group.context.size)
        Common.__init__(self, group, stands_in_for)
        self._store = store

    def shutdown(self) -> None:
        self._store = None  # A store frees its port or its file with its last reference.
        super().shutdown()

    def _issue(self, operation: Operation, async_op: bool) -> Work | None:
        if not registry.in_flight_context():
            return self._hand_over(self._run(operation, async_op))
        # torch is about to register whatever this returns, so it must be a work, which the caller then waits for.
        tensors = registry_tensors(operation)
        work = self._run(operation, async_op) or Work.finished(self._group, tensors)
        # Each member of a batch gets a holder of its own, and the caller waits on none of those.
        if not version.HOLDER_FORWARDS_ALL or work.refusal is not None:
            if operation.name == "barrier" and issued.expected:
                # torch would register it under a tensor that nobody can reach. The patched method undoes this switch.
                registry.set_in_flight_context(False)
                tensors = [torch.empty(1)]
                registry.add(work, tensors)
            work.registered = [*work.registered, *tensors]
        return self._hand_over(work)

    @staticmethod
    def _hand_over(work: Work | None) -> Work | None:
        if work is not None and issued.expected:
            issued.work = work
        return work

    def start_coalescing(self) -> None:
        self._begin_batch()

    def end_coalescing(self) -> Work | None:
        return self._hand_over(self._end_batch())

    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing

    @property
    def options(self) -> Any:
        options = c10d.Backend.Options(self._group.name, timedelta(seconds=self._group.timeout))
        options.group_name = self._group.context.name
        options.global_ranks_in_group = list(self._group.context.global_ranks)
        return options

    def split(self, store: Any, ranks: Sequence[int], opts: Any) -> PluginBackend | None:
        users_own = None if type(opts) is c10d.Backend.Options else opts
        group = self._split(store, ranks, opts.group_name, opts._timeout, users_own)
        return None if group is None else type(self)(group, self._stands_in_for, store)


def _taking_keywords(name: str) -> Callable[..., Any]:
    """C++ passes arguments by position, but a program may call the backend itself."""
    plain = getattr(Common, name)
    positional, repeat = by_position(name, plain), repeating(name)

    def method(self: PluginBackend, *args: Any, **kwargs: Any) -> Any:
        if repeat and (work := repeat(self._group, args, kwargs)) is not MISS:
            return self._hand_over(work)
        return plain(self, *(positional(args, kwargs) if kwargs else args))

    return hide(method)


for _name in collective_methods():
    setattr(PluginBackend, _name, _taking_keywords(_name))
