"""Run torchft on a plugin. Only this module needs torchft to be installed."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from c10dplug.bridge.access import backends_in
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

    def getBackendName(self) -> str:
        return f"torchft-{self._plugin}"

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
            backend._group.closing.retire("torchft has closed it")

    def errored(self) -> Exception | None:
        for backend in backends_in(self._pg):
            if backend._group.inspection.failure() is not None:
                return RuntimeError(str(backend._group.health.error_for("the step")))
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
