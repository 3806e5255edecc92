"""One loaded and checked plugin: the process tier of hooks."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import pluggy

from c10dplug.errors import PluginError
from c10dplug.hookspec import BackendInfo, GroupContext, ProcessHooks
from c10dplug.loading.checks import check_backend, check_hooks


class Manager(pluggy.PluginManager):
    def __init__(self, specs: type) -> None:
        super().__init__("c10dplug")
        self.add_hookspecs(specs)

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        # pluggy would evaluate every property of the plugin while it looks for hooks.
        member = inspect.getattr_static(plugin, name, None)
        if inspect.isfunction(member) or isinstance(member, staticmethod | classmethod):
            return super().parse_hookimpl_opts(plugin, name)
        return None


class Plugin:
    def __init__(self, name: str, holder: object, distribution: str | None = None) -> None:
        self.name = name
        self.label = f"plugin {name!r}" + (f" (from {distribution})" if distribution else "")
        if inspect.ismodule(holder) and not hasattr(holder, "describe_backend"):
            holder = self._plugin_in(holder)
        if inspect.isclass(holder):
            holder = holder()
        if "describe_backend" not in check_hooks(self.label, holder, ProcessHooks):
            raise PluginError(f"{self.label} lacks the hook describe_backend")
        manager = Manager(ProcessHooks)
        manager.register(holder, name)
        self.hook = manager.hook
        described = self.hook.describe_backend()
        infos = described if isinstance(described, Sequence) and described else [described]
        self.variants = [Variant(self, info, check_backend(self.label, info)) for info in infos]

    def _plugin_in(self, module: ModuleType) -> object:
        """A module without hooks stands for its ``plugin``."""
        members = {name: each for name, each in vars(module).items() if _has_hooks(each, module)}
        if members and "plugin" not in members:
            named = " or ".join(f"{module.__name__}:{name}" for name in members)
            raise PluginError(f"{self.label} is a module without the hook describe_backend; name {named} instead")
        return members.get("plugin", module)

    def variant(self, device: str | None) -> Variant:
        """Return the backend for a device type, or with none named the first that can run here."""
        if device is None:
            return next((v for v in self.variants if v.unavailable() is None), self.variants[0])
        for variant in self.variants:
            if variant.info.device == device:
                return variant
        served = ", ".join(variant.info.device for variant in self.variants)
        raise PluginError(f"{self.label} does not serve the device type {device!r}; it serves {served}")


def _has_hooks(member: object, module: ModuleType) -> bool:
    is_imported = inspect.ismodule(member) or (inspect.isclass(member) and member.__module__ != module.__name__)
    return not is_imported and inspect.getattr_static(member, "describe_backend", None) is not None


@dataclass(frozen=True)
class Variant:
    """A plugin's backend on one device type."""

    plugin: Plugin
    info: BackendInfo
    hooks: frozenset[str]
    delegate: Variant | None = None  # The one that makes the communicators, if that is another.

    @property
    def library(self) -> Plugin:
        """The plugin whose code the communicators run."""
        return (self.delegate or self).plugin

    def unavailable(self) -> str | None:
        try:
            return self.plugin.hook.unavailable_reason(device=self.info.device)
        except Exception as error:
            raise PluginError(f"{self.plugin.label}: hook unavailable_reason raised {error!r}") from error

    def library_version(self) -> str | None:
        try:
            version = self.plugin.hook.library_version(device=self.info.device)
        except Exception as error:
            raise PluginError(f"{self.plugin.label}: hook library_version raised {error!r}") from error
        return None if version is None else str(version)

    def create_communicator(self, context: GroupContext) -> object:
        create = self.library.hook.create_communicator
        return self.checked(create(context=context) if create.get_hookimpls() else self.info.communicator(context))

    def checked(self, communicator: object) -> object:
        expected = self.info.communicator
        if not isinstance(communicator, expected):
            raise PluginError(f"{self.plugin.label} made the communicator {communicator!r}, not a {expected.__name__}")
        if type(communicator) is not expected:
            check_backend(self.plugin.label, BackendInfo(**{**vars(self.info), "communicator": type(communicator)}))
        return communicator
