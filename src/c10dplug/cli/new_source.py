"""What the kinds of ``c10dplug new`` share in writing source."""

from __future__ import annotations

import importlib
import json
from collections.abc import Iterable

from c10dplug.errors import PluginError


def import_all(modules: Iterable[str]) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise PluginError(f"cannot import {module}: {error!r}") from None


def literal(value: object) -> str:
    """As the formatter would write it, where JSON is Python."""
    return json.dumps(value) if repr(value).isascii() and "\\" not in repr(value) else ascii(value)
