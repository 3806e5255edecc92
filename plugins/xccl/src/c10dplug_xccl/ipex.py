"""intel-extension-for-pytorch, which is optional and works only beside the torch release that it was built for."""

from __future__ import annotations

import importlib
import warnings
from importlib import metadata

import torch

_DISTRIBUTION = "intel-extension-for-pytorch"


def import_if_usable() -> bool:
    """Import it if it is installed and matches torch. Beside another release its import would crash."""
    try:
        version = metadata.version(_DISTRIBUTION)
    except metadata.PackageNotFoundError:
        return False
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        _note(f"{version} was not built for torch {torch.__version__}")
        return False
    try:
        importlib.import_module(_DISTRIBUTION.replace("-", "_"))
    except (Exception, SystemExit) as error:  # It calls exit() when it dislikes the build of torch.
        _note(f"{version} failed to import ({error!r})")
        return False
    return True


def _note(problem: str) -> None:
    warnings.warn(f"plug-xccl: {_DISTRIBUTION} {problem}; going on without it, which torch's XCCL can", stacklevel=2)
