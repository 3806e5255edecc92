"""Create a torch process group whose backend string names plugins."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from c10dplug.bridge import patches, version
from c10dplug.bridge.autoload import blaming_torch
from c10dplug.bridge.patching import When
from c10dplug.errors import PluginError
from c10dplug.hookspec import GroupContext
from c10dplug.loading.plugin import Manager, Variant
from c10dplug.runtime.group import Group


def create_group(
    variants: Sequence[Variant],
    others: Sequence[str],
    observers: Mapping[str, Manager],
    bound: torch.device | None,
    stock: Callable[[], Any],
) -> Any:
    """Register the plugins with torch, and let its `stock` function make the group."""
    for variant in variants:
        if (reason := variant.unavailable()) is not None:
            raise PluginError(f"{variant.plugin.label} cannot run here: {reason}")
    variant = _only_plugin(variants, others)
    for module in variant.info.rank_imports:
        importlib.import_module(module)
    name, device_type = variant.plugin.name, variant.info.device
    device = bound if bound is not None and bound.type == device_type else torch.device(device_type)
    with blaming_torch(name):
        # Imported here, since a failure inside torch's call would come after the patches.
        importlib.import_module(f"{__package__}.{'backend' if version.HAS_PYTHON_BACKEND else 'process_group'}")
        patches.apply(When.FIRST_GROUP, device_type)

    defaults = dict(dist.Backend.default_device_backend_map)
    created = []

    def create(spec: Any, options: Any) -> Any:
        created.append(_create_backend(variant, device, observers, spec, options))
        return created[-1]

    dist.Backend.register_backend(name, create, extended_api=True, devices=[device_type])
    if device_type in defaults:  # Being named does not make a plugin its device's default.
        dist.Backend.default_device_backend_map[device_type] = defaults[device_type]
    else:
        dist.Backend.default_device_backend_map.pop(device_type, None)
    from c10dplug.bridge.common import creating

    outer, creating.ours = creating.ours, True
    try:
        result = stock()
        if created and version.HAS_PYTHON_BACKEND:
            # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the backend in C++, which would let its Python half be collected.
            weakref.finalize(result[0], list(created).clear).atexit = False
        return result
    finally:
        creating.ours = outer
        created.clear()
        if not version.HAS_PYTHON_BACKEND:
            # While any backend is registered, these releases give a later "cpu:gloo" group no default backend.
            del dist.Backend._plugins[name.upper()]


def _only_plugin(variants: Sequence[Variant], others: Sequence[str]) -> Variant:
    first, *rest = variants
    if others and not version.HAS_PYTHON_BACKEND:
        raise PluginError(
            f"{first.plugin.label} cannot share a group with {others[0]!r} on torch {torch.__version__}: "
            "that needs torch 2.14 or later. Make one group for each backend with new_group(backend=...)"
        )
    custom = dist.ProcessGroup.BackendType.CUSTOM
    rivals = [v.plugin.name for v in rest] + [n for n in others if dist.Backend.backend_type_map.get(n) == custom]
    if rivals:
        raise PluginError(
            f"{first.plugin.label} cannot share a group with {rivals[0]!r}: torch keeps one third-party backend "
            "per group. Make one group for each device with new_group(backend=...)"
        )
    return first


def _create_backend(
    variant: Variant, device: torch.device, observers: Mapping[str, Manager], spec: Any, options: Any
) -> Any:
    context = GroupContext(
        store=spec.store,
        rank=spec.group_rank,
        size=spec.group_size,
        global_ranks=tuple(spec.global_ranks_in_group or range(spec.group_size)),
        name=spec.group_id,
        device=device,
        timeout=spec.timeout,
        options=options,
    )
    group = Group(variant, context, observers)
    if version.HAS_PYTHON_BACKEND:
        from c10dplug.bridge.backend import PluginBackend

        return PluginBackend(group)
    from c10dplug.bridge.process_group import PluginProcessGroup

    return PluginProcessGroup(group, spec.store)
