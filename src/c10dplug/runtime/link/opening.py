"""Makes a communicator, on the thread that its plugin asks for."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from c10dplug.devices import chosen_device, on_device
from c10dplug.hookspec import GroupContext
from c10dplug.loading.plugin import Variant
from c10dplug.runtime.health import Health
from c10dplug.runtime.link.link import Link
from c10dplug.runtime.link.owner import Owner
from c10dplug.runtime.link.tracing import is_tracing, trace

T = TypeVar("T")
Create = Callable[[GroupContext], object]


def open_link(
    variant: Variant, context: GroupContext, health: Health, create: Create | None = None, shared: Owner | None = None
) -> Link:
    """`create` replaces the plugin's way to make the communicator, and `shared` a thread of its own."""
    construct = partial(create or variant.create_communicator, context)
    if is_tracing():
        who = f"{health.backend} {health.where}"
        construct = partial(trace, who, "create_communicator", {"context": context}, construct)
    scope = variant.info.single_thread
    owner = scope and (shared.share() if shared else Owner.for_communicator(variant.library.name, scope))

    def connect() -> Link:
        return Link(variant.info, context, variant.checked(construct()), health, owner)

    return owner.construct(as_on_this_thread(connect, context.device)) if owner else connect()


def as_on_this_thread(function: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """Libraries bind to the current device, which is a property of the thread."""
    chosen = chosen_device(device.type)
    variables = contextvars.copy_context()

    def call() -> T:
        if chosen is None:
            return variables.run(function)
        with on_device(chosen):
            return variables.run(function)

    return call
