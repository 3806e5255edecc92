"""A backend whose members can change, as torch allows from 2.14: ``shrink_group`` and ``reconfigure``."""

from __future__ import annotations

from collections.abc import Collection
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from c10dplug.bridge.common.access import backends_in
from c10dplug.bridge.common.work import Work
from c10dplug.bridge.dynamo import hide_methods
from c10dplug.bridge.elastic import renewal
from c10dplug.bridge.torch214.backend import PluginBackend
from c10dplug.errors import UnsupportedError
from c10dplug.runtime.lifecycle import membership

_python: Any = dist.distributed_c10d


@hide_methods
class ElasticBackend(PluginBackend):
    supports_shrinking = True
    #: Only with ``enable_reconfigure=True``.
    _membership: membership.Membership | None = None

    def shutdown(self) -> None:
        self._membership = None  # It refers to the store.
        super().shutdown()

    def shrink(self, ranks_to_exclude: Collection[int], shrink_flags: int = 0, opts_override: Any = None) -> Any:
        if self._store is None:
            raise self._group.error_for("shrink")
        if shrink_flags & _python.SHRINK_ABORT:
            self._group.abort()  # First, so that peers who are stuck in it can come.
        group, store = membership.shrink(self._group, self._store, ranks_to_exclude, self._is_default(), opts_override)
        child = type(self)(group, self._stands_in_for, store)
        child._membership = self._membership
        return child

    def _is_default(self) -> bool:
        return self in backends_in(_python.GroupMember.WORLD)

    @property
    def supports_reconfigure(self) -> bool:  # type: ignore[override]
        return self._membership is not None

    def get_reconfigure_handle(self) -> str:
        return self._elastic().handle(self.rank())

    def reconfigure(self, opts: Any) -> Work:
        """It blocks, as Gloo's does."""
        elastic, old = self._elastic(), self._group
        timeout = timedelta(seconds=old.timeout) if opts.timeout is None else opts.timeout
        if timeout <= timedelta(0):
            raise ValueError(f"{old.name}: the timeout of reconfigure must be positive, not {timeout}")
        members = elastic.read(opts.handles)
        self._discard_batch()
        life = elastic.reconfigure(old, opts.uuid, members, timeout, _python._world.group_count)
        self._group, self._store = life.group, life.store
        if self._is_default():
            renewal.after_reconfigure(life.store, len(members), life.groups_named)
        return Work.finished(self._group, ())

    def _elastic(self) -> membership.Membership:
        if self._store is None:
            raise self._group.error_for("reconfigure")
        if self._membership is None:
            raise UnsupportedError(
                f"{self._group.name} supports reconfigure only after init_process_group(..., enable_reconfigure=True)"
            )
        return self._membership
