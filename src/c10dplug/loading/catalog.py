"""The plugins that are installed, by their packaging metadata. Only `load` imports one."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from importlib import metadata

from c10dplug.errors import PluginError
from c10dplug.hookspec import GroupContext, ObserverHooks
from c10dplug.loading.checks import check_hooks
from c10dplug.loading.plugin import Manager, Plugin, Variant

BACKENDS = "c10dplug"
DEFAULTS = "c10dplug.defaults"
OBSERVERS = "c10dplug.observers"

_loaded: dict[str, Plugin] = {}
_unnamed: dict[int, tuple[object, Plugin]] = {}  # By id, with the object that keeps it.


@functools.cache
def _entry_points(group: str) -> dict[str, list[metadata.EntryPoint]]:
    found: dict[str, list[metadata.EntryPoint]] = {}
    for entry in metadata.entry_points(group=group):
        found.setdefault(entry.name.lower(), []).append(entry)
    return found


def _origin(entry: metadata.EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value


def _only(group: str, name: str, what: str) -> metadata.EntryPoint:
    entries = _entry_points(group)[name]
    if len(entries) > 1:
        raise PluginError(f"{what} is claimed by {' and '.join(sorted(map(_origin, entries)))}; uninstall all but one")
    return entries[0]


def names() -> list[str]:
    return sorted({*_entry_points(BACKENDS), *_loaded})


def distribution_of(name: str) -> str:
    return " and ".join(map(_origin, _entry_points(BACKENDS).get(name, []))) or "registered by the program"


def add(name: str, holder: object) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise PluginError(f"{name!r} is no backend name: use lower-case letters, digits, '-' and '_', a letter first")
    if name in names():
        raise PluginError(f"the backend name {name!r} is taken ({distribution_of(name)})")
    _loaded[name] = Plugin(name, holder)


def is_loaded(name: str) -> bool:
    return name in _loaded


def load(name: str) -> Plugin:
    if name not in _loaded:
        entry = _only(BACKENDS, name, f"the backend name {name!r}")
        try:
            _loaded[name] = Plugin(name, entry.load(), _origin(entry))
        except PluginError:
            raise
        except (Exception, SystemExit) as error:
            raise PluginError(f"plugin {name!r} (from {_origin(entry)}) failed to load: {error!r}") from error
    return _loaded[name]


def resolve(plugin: object) -> Plugin:
    """Load a plugin that another one names, or gives as it would to `register_plugin`."""
    if isinstance(plugin, str):
        if plugin.lower() not in names():
            raise PluginError(f"{plugin!r} is no installed plugin; they are {', '.join(names())}")
        return load(plugin.lower())
    if id(plugin) not in _unnamed:
        _unnamed[id(plugin)] = plugin, Plugin(getattr(plugin, "__name__", type(plugin).__name__), plugin)
    return _unnamed[id(plugin)][1]


def serving(variant: Variant, context: GroupContext) -> Variant:
    """Return the backend as it is for this group."""
    if variant.delegate or (other := variant.plugin.hook.delegate(context=context)) is None:
        return variant
    delegate = resolve(other).variant(variant.info.device)
    info = dataclasses.replace(delegate.info, symmetric_memory=None)  # Its memory is tied to the plugin that was named.
    return Variant(variant.plugin, info, delegate.hooks, delegate)


def default_for(device: str) -> str | None:
    """Return the backend that a distribution declares as the default of a device type."""
    if device not in _entry_points(DEFAULTS):
        return None
    default = _only(DEFAULTS, device, f"the default backend of {device!r}")
    for name, entries in _entry_points(BACKENDS).items():
        if any(entry.value == default.value for entry in entries):
            return name
    raise PluginError(
        f"{_origin(default)} makes {default.value} the default of {device!r}, "
        f"but no entry point in the group {BACKENDS!r} has that value"
    )


def requested_observers() -> dict[str, Manager]:
    requested = os.environ.get("C10DPLUG_OBSERVERS", "").lower().replace(" ", "").split(",")
    return {name: _load_observer(name) for name in requested if name}


def _load_observer(name: str) -> Manager:
    if name not in _entry_points(OBSERVERS):
        known = ", ".join(sorted(_entry_points(OBSERVERS)))
        raise PluginError(f"C10DPLUG_OBSERVERS names {name!r}, which is not installed; the observers are {known}")
    entry = _only(OBSERVERS, name, f"the observer name {name!r}")
    label = f"observer {name!r} (from {_origin(entry)})"
    try:
        holder = entry.load()
    except Exception as error:
        raise PluginError(f"{label} failed to load: {error!r}") from error
    if not check_hooks(label, holder, ObserverHooks):
        raise PluginError(f"{label} lacks the hook create_observer")
    manager = Manager(ObserverHooks)
    manager.register(holder, name)
    return manager
