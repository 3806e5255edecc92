"""Run torchft on a plugin. Only this module needs torchft to be installed."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves
from torchft.process_group import ProcessGroupWrapper

from c10dplug.bridge.common.access import backends_in
from c10dplug.bridge.common.calls import collective_methods
from c10dplug.bridge.common.work import Work
from c10dplug.bridge.elastic.unlisted import answer_for
from c10dplug.bridge.patching import adopt
from c10dplug.discovery import create_group

__all__ = ["ProcessGroupPlugin"]


class ProcessGroupPlugin(ProcessGroupWrapper):
    """What ``torchft.Manager`` takes as ``pg``. Each quorum gets a new group of the plugin `name`.

    The other arguments are those of ``c10dplug.create_group``.
    """

    _pg: Any

    def __init__(
        self,
        name: str,
        timeout: timedelta = timedelta(seconds=60),
        *,
        device: torch.device | str | None = None,
        options: Any = None,
    ) -> None:
        super().__init__(timeout)
        self._plugin, self._device, self._options = name, device, options
        self._aborted: Exception | None = None
        answer_for(adopt(self), name)

    def getBackendName(self) -> str:
        return f"torchft-{self._plugin}"

    def getRank(self) -> int:
        return 0 if self._pg is None else self._pg.rank()

    def getSize(self) -> int:
        return 1 if self._pg is None else self._pg.size()

    @property
    def _device_types(self) -> list[torch.device]:
        return [] if self._pg is None else self._pg._device_types

    def _get_backend(self, device: torch.device) -> Any:
        return self.parent._get_backend(device)

    def _start_coalescing(self, device_type: torch.device) -> None:
        self.parent._start_coalescing(device_type)

    def _end_coalescing(self, device_type: torch.device) -> dist.Work:
        return self.parent._end_coalescing(device_type)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        backends_in(self.parent)[0].monitored_barrier(timeout, wait_all_ranks)

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        self._aborted = None
        return create_group(
            self._plugin, store, rank, world_size, timeout=self._timeout, device=self._device, options=self._options
        )

    def abort(self, errored: bool = True) -> None:
        if errored:
            self._aborted = RuntimeError(f"{self._plugin}: the group was aborted")
            super().abort()
        else:  # A new quorum has come, which is no failure.
            self.shutdown()

    def shutdown(self) -> None:
        group, self._pg = self._pg, None
        for backend in backends_in(group):
            backend._group.retire("torchft has closed it")
            backend._lease.end()

    def errored(self) -> Exception | None:
        for backend in backends_in(self._pg):
            if backend._group.failure() is not None:
                return RuntimeError(str(backend._group.error_for("the step")))
        return self._aborted

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        for backend in backends_in(self._pg):
            backend.set_timeout(timeout)

    def send(self, tensors: list[torch.Tensor], dst_rank: int, tag: int) -> dist.Work:
        return super().send(tensors, dst_rank, self._usable(tag))

    def recv(self, tensors: list[torch.Tensor], src_rank: int, tag: int) -> dist.Work:
        return super().recv(tensors, src_rank, self._usable(tag))

    def _usable(self, tag: int) -> int:
        """torchft's messages have tags, and are received in the order sent, since NCCL ignores those too."""
        return tag if all(backend._group.info.tags for backend in backends_in(self._pg)) else 0


def _passed_on(name: str) -> Callable[..., Any]:
    def method(self: ProcessGroupPlugin, *args: Any, **kwargs: Any) -> Any:
        group = self.parent
        work = getattr(group, name)(*args, **kwargs)
        if work is None:  # The call was blocking. torch's C++ crashes on an override that returns no work.
            outputs = [leaf for leaf in tree_leaves(args[:1]) if isinstance(leaf, torch.Tensor)]
            return Work.finished(backends_in(group)[0]._group, outputs)
        return work

    return method


# torchft's wrapper has only some of them, and under the names of older releases.
for _name in collective_methods():
    if _name not in vars(ProcessGroupPlugin):
        setattr(ProcessGroupPlugin, _name, _passed_on(_name))
