"""Builds the core of plug-shm with the package. If that fails, the package is built without it."""

from __future__ import annotations

import runpy
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SOURCE_ROOT = Path(__file__).resolve().with_name("src")


class CoreHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        core = runpy.run_path(str(_SOURCE_ROOT / "c10dplug_shm/build.py"))  # Importing the package would need torch.
        self._folder = tempfile.mkdtemp()
        in_place: Path = core["LIBRARY"]
        target = in_place if version == "editable" else Path(self._folder, in_place.name)
        try:
            core["build"](target)
        except core["BuildError"] as error:
            self.app.display_warning(f"plug-shm will be unavailable, because its core cannot be built: {error}")
            target.unlink(missing_ok=True)  # One from an earlier install may be stale.
            return
        if version != "editable":
            build_data["force_include"][str(target)] = in_place.relative_to(_SOURCE_ROOT).as_posix()
            build_data["pure_python"] = False
            # It uses nothing of Python, so one wheel serves every release.
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._folder)
