"""What the commands need to know of a backend, as plain data."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from c10dplug.bridge import version
from c10dplug.discovery import parse_backend
from c10dplug.loading import catalog
from c10dplug.loading.checks import doubts
from c10dplug.loading.plugin import Variant
from c10dplug.operations import COLLECTIVES
from c10dplug.runtime.link.tracing import is_tracing
from c10dplug_conformance.variables import shown_variables


@dataclass(frozen=True)
class Description:
    device: str
    capabilities: frozenset[str]
    unavailable: str | None
    distribution: str
    prepare: tuple[str, ...]


def known_names() -> list[str]:
    """Return the plugins, and the backends that this torch was built with or has had registered."""
    native = [n for n in dist.Backend.backend_list if n not in ("undefined", "fake") and dist.is_backend_available(n)]
    return sorted({*catalog.names(), *native})


def describe(name: str, device: str | None) -> dict[str, Any] | None:
    """Describe, for the suite, the plugin that a backend string uses for a device type. None if that is no plugin."""
    wanted = device.partition(":")[0] if device else None
    for named_device, backend in parse_backend(name):
        if backend in catalog.names() and (None in (wanted, named_device) or wanted == named_device):
            is_tracing()  # A bad C10DPLUG_LOG is the user's mistake, and no fault of the backend.
            variant = catalog.load(backend).variant(wanted or named_device)
            found = describe_variant(variant)
            return vars(found) | {"capabilities": sorted(found.capabilities)} | _for_reports(variant, found)
    return None


def _for_reports(variant: Variant, description: Description) -> dict[str, Any]:
    info = variant.info
    modules = {cls.__module__.partition(".")[0] for cls in info.communicator.__mro__} - {"c10dplug", "builtins"}
    files = (getattr(sys.modules.get(name), "__file__", None) for name in modules - sys.stdlib_module_names)
    return {
        "plugin": {
            "hooks": sorted(variant.hooks),
            "dtypes": [str(dtype).removeprefix("torch.") for dtype in info.dtypes],
            "warnings": [*doubts(info, variant.hooks), *filter(None, [version.UNTESTED])],
        },
        "library": None if description.unavailable else variant.library_version(),
        "variables": shown_variables(tuple(info.variables or ())),
        "sources": sorted(file.removesuffix("__init__.py") for file in files if file),
    }


def _compares_calls(variant: Variant) -> bool:
    """Each collective is derived or takes a signature. With streams the host cannot read a peer's."""
    hooks = (getattr(variant.info.communicator, name) for name in variant.hooks.intersection(COLLECTIVES))
    return not variant.info.streams and all("signature" in inspect.signature(hook).parameters for hook in hooks)


def describe_variant(variant: Variant) -> Description:
    info = variant.info
    claims = {
        # The framework gives these to every plugin.
        **dict.fromkeys(("coalescing", "allgather-coalesced", "gather-single", "completion-hooks"), True),
        # Only the library can take a stuck operation off a stream.
        **dict.fromkeys(("abort", "errors"), not info.streams or "abort" in variant.hooks),
        "agreement": _compares_calls(variant),
        "split": version.SPLITS_PYTHON_GROUPS,
        **dict.fromkeys(("reconfigure", "shrink"), version.HAS_PYTHON_BACKEND),
        "sparse": info.device in ("cpu", "cuda", "xpu"),  # Other device types have no sparse kernels.
        "monitored-barrier": info.device == "cpu",
        "p2p": "send" in variant.hooks,
        "tags": info.tags,
        "any-source": info.any_source,
        "concurrent-p2p": info.concurrent_p2p,
        "mem-allocator": "mem_allocator" in variant.hooks,
        "symmetric-memory": info.symmetric_memory is not None and version.HAS_SYMMETRIC_MEMORY,
        "streams": info.streams,
    }
    return Description(
        device=info.device,
        capabilities=frozenset(name for name, claimed in claims.items() if claimed),
        unavailable=variant.unavailable(),
        distribution=catalog.distribution_of(variant.plugin.name),
        prepare=tuple(info.rank_imports),
    )
