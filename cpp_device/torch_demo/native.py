"""The compiled parts."""

from __future__ import annotations

import ctypes
import importlib.machinery
import importlib.util
from types import ModuleType

import torch.distributed  # noqa: F401  The backend's class derives from one of torch's.

from torch_demo.compiling import build

FOLDER = build()
runtime = ctypes.PyDLL(str(FOLDER / "libdemo.so"))  # None of its functions blocks, so they keep the GIL.


def load_extension() -> None:
    ctypes.CDLL(str(FOLDER / "libtorch_demo.so"))


def load_backend() -> ModuleType:
    loader = importlib.machinery.ExtensionFileLoader("dccl_backend", str(FOLDER / "dccl_backend.so"))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path))
    loader.exec_module(module)
    return module
