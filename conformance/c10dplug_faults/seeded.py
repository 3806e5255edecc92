"""Importing ``c10dplug_faults.seeded.NAME`` injects the fault NAME into this process."""

from __future__ import annotations

import importlib
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

from c10dplug_faults.model import all_faults

__path__: list[str] = []  # This makes it a package, whose modules the finder below supplies.


class _Injector(Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.rpartition(".")
        return ModuleSpec(fullname, self) if package == __name__ and name in all_faults() else None

    def exec_module(self, module: ModuleType) -> None:
        fault = all_faults()[module.__name__.rpartition(".")[2]]
        fault.inject()
        if not fault.keeps_plans:
            importlib.import_module("c10dplug_faults.unplanned")


sys.meta_path.append(_Injector())
