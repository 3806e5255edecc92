"""From a torch process group to the plugin's backend in it."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch
import torch.distributed as dist

from c10dplug.bridge.patching import is_ours

if TYPE_CHECKING:
    from c10dplug.bridge.common.backend import Common


class GroupBackend(Protocol):
    """A plugin's side of one process group, the same on every torch. It also has the plugin's ``exports``."""

    @property
    def mem_allocator(self) -> Any:
        """The plugin's allocator. Raises ``UnsupportedError`` if it has none."""

    def supports_tensor_alloc(self, device: torch.device) -> bool: ...

    def allocate_tensor(
        self, size: int, *, dtype: torch.dtype | None = None, device: torch.device | None = None
    ) -> torch.Tensor:
        """Allocate `size` elements in the plugin's memory. Raises ``UnsupportedError`` if it has none."""

    def get_error(self) -> Any:
        """Return torch's ``ErrorType``: SUCCESS, TIMEOUT, COMM_ERROR or REMOTE_ERROR."""

    def set_timeout(self, timeout: timedelta) -> None: ...

    def abort(self) -> None:
        """Make every pending and later operation of the group raise, on all its ranks."""

    def register_abort_hook(self, hook_id: int, hook: Callable[[], object]) -> None:
        """Have `hook` called when the group fails, before its library is aborted."""

    def unregister_abort_hook(self, hook_id: int) -> None: ...

    def __getattr__(self, name: str) -> Callable[..., Any]: ...


def backend_of(group: dist.ProcessGroup | None = None, device: torch.device | str | None = None) -> GroupBackend:
    """Return the plugin's backend in a group (by default the default group). `device` picks one in a mixed group."""
    group = dist.distributed_c10d._get_default_group() if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"expected a process group that this rank is a member of, not {group!r}")
    backend = find_backend(group, device)
    if backend is None:
        where = f" for {device}" if device else ""
        raise ValueError(f"the group's backend{where} is no c10dplug plugin: it is {dist.get_backend_config(group)!r}")
    return cast(GroupBackend, backend)


def find_backend(group: Any, device: torch.device | str | None = None) -> Common | None:
    return next(iter(backends_in(group, device)), None) if is_ours(group) else None


def backends_in(group: Any, device: torch.device | str | None = None) -> list[Common]:
    if not is_ours(group):
        return []
    from c10dplug.bridge.common.backend import Common  # Late, so that `backend_of` can be imported beside any torch.

    found = []
    for candidate in group._device_types:
        if device is None or torch.device(device).type == candidate.type:
            backend = group._get_backend(candidate)
            backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
            if isinstance(backend, Common):
                found.append(backend)
    return found


def named(group: Any, backend: Common, description: str) -> Any:
    """Name a group that torch has not made, as torch would."""
    group._set_group_name(backend._group.context.name)
    group._set_group_desc(description)
    backend._group.describe(description)
    return group
