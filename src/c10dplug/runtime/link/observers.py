"""Route a group's collectives, and its work and lifecycle hooks, through the wrappers of its observers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from c10dplug.derive.collectives import Collectives
from c10dplug.errors import PluginError
from c10dplug.hookspec import GroupContext, GroupHooks
from c10dplug.loading.checks import check_hooks
from c10dplug.loading.plugin import Manager
from c10dplug.operations import COLLECTIVES, OPERATIONS
from c10dplug.runtime.link.link import Link
from c10dplug.runtime.operation import current
from c10dplug.signatures import OBSERVER, signature_of

_NOTIFICATIONS = {"register_work", "release_work", "abort", "shutdown"}


class Observed:
    """Has the methods of `Collectives`."""

    def __init__(
        self, collectives: Collectives, link: Link, context: GroupContext, observers: Mapping[str, Manager]
    ) -> None:
        manager, wrapped = Manager(GroupHooks), set[str]()
        manager.register(collectives, "framework")
        for name, factory in observers.items():
            observer = factory.hook.create_observer(context=context, all_gather=partial(_unobserved, collectives))
            label = f"observer {name!r}"
            wrapped |= (hooks := check_hooks(label, observer, GroupHooks, wrappers=True).keys())
            if others := hooks - {*COLLECTIVES, *_NOTIFICATIONS}:
                raise PluginError(f"{label}: hook {min(others)} cannot be observed")
            manager.register(observer, label)
        for name in COLLECTIVES:
            setattr(self, name, partial(_through_wrappers, link, name, getattr(manager.hook, name)))
        for name in wrapped & _NOTIFICATIONS:
            link.hooks[name] = partial(_notify, getattr(manager.hook, name), link.hooks.get(name))
        link.hooks["shutdown"] = partial(_shut_down, manager, link.hooks.get("shutdown", bool))

    def takes_blocks(self, *args: object) -> bool:
        """Wrappers get flat tensors, and see the uneven forms root by root."""
        return False

    is_native = try_all_gather_uneven = try_reduce_scatter_uneven = takes_blocks


def _unobserved(collectives: Collectives, output: torch.Tensor, input: torch.Tensor) -> None:
    """It has a signature of its own, so that it works between ranks whose calls differ."""
    operation = current.operation
    own = operation.call, operation.compared
    operation.call, operation.compared = (OBSERVER, input.numel(), input.dtype, None, None, 0), None
    try:
        collectives.all_gather(output, input)
    finally:
        operation.call, operation.compared = own


def _through_wrappers(link: Link, name: str, hook: Any, *args: Any) -> None:
    operation = current.operation
    args = (*args, operation.is_async, signature_of(operation.call, operation.sequence))
    # Never while handles are only collected: then the wrapper would resume before its collective has run.
    link.then_call(partial(hook, **dict(zip(OPERATIONS[name].parameters, args, strict=True))))


def _notify(hook: Any, own: Callable[..., Any] | None, **arguments: Any) -> None:
    hook.call_extra([lambda: own(**arguments)] if own else [], arguments)


def _shut_down(manager: Manager, shutdown: Callable[[], object]) -> None:
    try:
        shutdown()
    finally:  # What the observers hold goes now, even if the group object is kept.
        for plugin in manager.get_plugins():
            manager.unregister(plugin)
