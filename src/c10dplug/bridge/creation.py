"""Create a torch process group whose backend string names plugins."""

from __future__ import annotations

import contextlib
import importlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from c10dplug.bridge import applying, table, version
from c10dplug.bridge.common.access import backends_in
from c10dplug.bridge.common.leases import Lease
from c10dplug.bridge.patching import When, adopt
from c10dplug.bridge.probing import blaming_torch
from c10dplug.errors import PluginError
from c10dplug.hookspec import GroupContext
from c10dplug.loading.plugin import Manager, Variant
from c10dplug.runtime.group import Group
from c10dplug.runtime.lifecycle.membership import Membership

_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM
# A group keeps one backend of each type. torch casts none that has this type, so a second plugin can take it.
_SPARE_SLOT = dist.ProcessGroup.BackendType.MPI


def create_group(
    variants: Sequence[Variant],
    others: Sequence[str],
    stock_names: Mapping[str, str],
    observers: Mapping[str, Manager],
    bound: torch.device | None,
    stock: Callable[[], Any],
) -> Any:
    """Register the plugins with torch, and let its `stock` function make the group.

    `stock_names` has the backend of torch's that a plugin stands in for, by the plugin's name.
    """
    for variant in variants:
        _check_available(variant)
    _check_company(variants, others, stock_names)
    created: list[Any] = []
    is_handled = any(each._group.handles_failures for each in backends_in(dist.GroupMember.WORLD))

    def create(variant: Variant, spec: Any, options: Any) -> Any:
        device = bound if bound is not None and bound.type == variant.info.device else torch.device(variant.info.device)
        from c10dplug.bridge.assembly import backend_for, enclose

        context, stock_name = _context(spec, device, options), stock_names.get(variant.plugin.name)
        if not getattr(spec, "enable_reconfigure", False):
            created.append(backend_for(Group(variant, context, observers), stock_name, spec.store))
            return created[-1]
        if len(variants) + len(others) > 1:
            raise PluginError(f"{variant.plugin.label}: torch cannot reconfigure a group that has several backends")
        membership = Membership(variant, context, observers)
        backend = backend_for(membership.unconnected(), stock_name, spec.store)
        backend._membership = membership
        return enclose(backend, "default_pg")

    with Lease(), contextlib.ExitStack() as stack:
        for variant in variants:
            _load_bridge(variant)
            slot = _SPARE_SLOT if len(variants) > 1 and variant.info.device == "cpu" else _CUSTOM
            stack.enter_context(_registered(variant, slot, partial(create, variant)))
        if stock_names:
            with blaming_torch(variants[0].plugin.name):
                applying.apply(table.PATCHES, When.FIRST_REPLACEMENT)
        from c10dplug.bridge.common.backend import creating

        stack.callback(setattr, creating, "ours", creating.ours)
        stack.callback(created.clear)
        creating.ours = True
        result = stock()
        if len(created) > 1:
            result[0]._set_default_backend(_CUSTOM)
        for backend in created:
            backend._group.handles_failures |= is_handled
            backend._group.describe(result[0].group_desc)
        if created and version.HAS_PYTHON_BACKEND:
            adopt(result[0])
            # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the backend in C++, which would let its Python half be collected.
            weakref.finalize(result[0], list(created).clear).atexit = False
        return result


def prepare(variant: Variant) -> None:
    """Do what has to come before a group that torch does not make. The caller has a lease."""
    _check_available(variant)
    _load_bridge(variant)


def _check_available(variant: Variant) -> None:
    if (reason := variant.unavailable()) is not None:
        raise PluginError(f"{variant.plugin.label} cannot run here: {reason}")


def _load_bridge(variant: Variant) -> None:
    for module in variant.info.rank_imports:
        importlib.import_module(module)
    with blaming_torch(variant.plugin.name):
        # Here, since a failure inside torch's call would come after the patches.
        from c10dplug.bridge.assembly import backend_class

    backend_class(variant)  # A bad export is refused before any rank connects.
    with blaming_torch(variant.plugin.name):
        applying.apply(table.PATCHES, When.FIRST_GROUP, variant.info.device)
    if variant.info.symmetric_memory is not None and version.HAS_SYMMETRIC_MEMORY:
        with contextlib.suppress(PluginError, AttributeError):  # On a changed torch, only an allocation has to fail.
            importlib.import_module(f"{__package__}.symmetric.api").serve(variant)


@contextlib.contextmanager
def _registered(variant: Variant, slot: Any, create: Callable[..., Any]) -> Iterator[None]:
    name, device_type = variant.plugin.name, variant.info.device
    defaults = dict(dist.Backend.default_device_backend_map)
    dist.Backend.register_backend(name, create, extended_api=True, devices=[device_type])
    if device_type in defaults:  # Being named does not make a plugin its device's default.
        dist.Backend.default_device_backend_map[device_type] = defaults[device_type]
    else:
        dist.Backend.default_device_backend_map.pop(device_type, None)
    dist.Backend.backend_type_map[name] = slot
    try:
        yield
    finally:
        dist.Backend.backend_type_map[name] = _CUSTOM
        if not version.HAS_PYTHON_BACKEND:
            # While any backend is registered, these releases give a later "cpu:gloo" group no default backend.
            del dist.Backend._plugins[name.upper()]


def _check_company(variants: Sequence[Variant], others: Sequence[str], stock_names: Mapping[str, str]) -> None:
    label, names = variants[0].plugin.label, [variant.plugin.name for variant in variants]
    if (company := [*others, *names[1:]]) and not version.HAS_PYTHON_BACKEND:
        raise PluginError(
            f"{label} cannot share a group with {company[0]!r} on torch {torch.__version__}: "
            "that needs torch 2.14 or later. Make one group for each backend with new_group(backend=...)"
        )
    is_pair = bool(stock_names) and len(set(names)) == 2 and sum(each.info.device == "cpu" for each in variants) == 1
    third_party = names[is_pair:]
    third_party += [name for name in others if dist.Backend.backend_type_map.get(name) == _CUSTOM]
    if len(third_party) > 1:
        raise PluginError(
            f"{label} cannot share a group with {third_party[-1]!r}: torch keeps one third-party backend "
            "per group. Make one group for each device with new_group(backend=...)"
        )


def _context(spec: Any, device: torch.device, options: Any) -> GroupContext:
    return GroupContext(
        store=spec.store,
        rank=spec.group_rank,
        size=spec.group_size,
        global_ranks=tuple(spec.global_ranks_in_group or range(spec.group_size)),
        name=spec.group_id,
        device=device,
        timeout=spec.timeout,
        options=options,
    )
