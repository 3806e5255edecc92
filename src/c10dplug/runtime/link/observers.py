"""Route a group's collectives through the wrappers of its observers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from c10dplug.derive.collectives import Collectives
from c10dplug.errors import PluginError
from c10dplug.hookspec import GroupContext, GroupHooks
from c10dplug.loading.checks import check_hooks
from c10dplug.loading.plugin import Manager
from c10dplug.operations import COLLECTIVES, OPERATIONS
from c10dplug.runtime.link.link import Link, current
from c10dplug.signatures import OBSERVER, signature_of

_OBSERVABLE = {*COLLECTIVES, "register_work", "release_work", "abort", "shutdown"}


class Observed:
    """Has the methods of `Collectives`."""

    def __init__(
        self, collectives: Collectives, link: Link, context: GroupContext, observers: Mapping[str, Manager]
    ) -> None:
        link.manager.register(collectives, "framework")
        for name, factory in observers.items():
            observer = factory.hook.create_observer(context=context, all_gather=partial(_unobserved, collectives))
            label = f"observer {name!r}"
            if others := check_hooks(label, observer, GroupHooks, wrappers=True).keys() - _OBSERVABLE:
                raise PluginError(f"{label}: hook {min(others)} cannot be observed")
            link.manager.register(observer, label)
        for name in COLLECTIVES:
            setattr(self, name, _through_wrappers(link, name))

    def takes_blocks(self, *args: object) -> bool:
        """Wrappers get flat tensors."""
        return False

    def try_all_gather_uneven(self, *args: object) -> bool:
        """Wrappers see the uneven forms root by root."""
        return False

    try_reduce_scatter_uneven = try_all_gather_uneven


def _unobserved(collectives: Collectives, output: torch.Tensor, input: torch.Tensor) -> None:
    """It has a signature of its own, so that it works between ranks whose calls differ."""
    operation = current.operation
    own = operation.call, operation.compared
    operation.call, operation.compared = (OBSERVER, input.numel(), input.dtype, None, None, 0), None
    try:
        collectives.all_gather(output, input)
    finally:
        operation.call, operation.compared = own


def _through_wrappers(link: Link, name: str) -> Any:
    hook = link.manager.subset_hook_caller(name, [link.communicator])  # `Collectives` calls the communicator itself.

    def call(*args: Any) -> None:
        # Never while handles are only collected: then the wrapper would resume before its collective has run.
        operation = current.operation
        args = (*args, operation.is_async, signature_of(operation.call, operation.sequence))
        arguments = dict(zip(OPERATIONS[name].parameters, args, strict=True))
        link.then_call(lambda: hook(**arguments))

    return call
