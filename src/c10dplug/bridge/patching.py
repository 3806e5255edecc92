"""What a row of the table in patches.py is, and how each kind of target is replaced.

A replacement is called with what it replaces as its first argument. Importing this does not import torch.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from c10dplug.bridge import probing

Replacement = Callable[..., Any]
Release = tuple[int, int]

_libraries: list[Any] = []  # A kernel lasts as long as its library.


class Releases:
    """From `first` to `last`, both included. None leaves that end open."""

    def __init__(self, first: Release | None = None, last: Release | None = None) -> None:
        self.first, self.last = first, last

    def __contains__(self, release: Release) -> bool:
        return (self.first or release) <= release <= (self.last or release)


ALL = Releases()


class When(enum.Enum):
    IMPORT = enum.auto()
    INSTEAD = enum.auto()  # At import too, if the rows of IMPORT cannot be applied.
    IMPORT_IF_ABLE = enum.auto()  # A torch that lacks its target loses only that feature.
    FIRST_GROUP = enum.auto()
    FIRST_SYMMETRIC = enum.auto()  # The first group or allocation of a plugin that has symmetric memory.
    FIRST_SYMMETRIC_WITHOUT_NCCL = enum.auto()
    FIRST_STANDALONE = enum.auto()
    FIRST_REPLACEMENT = enum.auto()
    FIRST_MODE = enum.auto()  # When a call of a plugin's group first has to pass through the dispatcher.


class Target:
    """Something in torch, by its dotted names. `label` stands for them in the docs."""

    per_device = False

    def __init__(self, *paths: str, label: str | None = None) -> None:
        self.paths, self.label = paths, label

    def missing(self) -> list[str]:
        return probing.missing(self.paths)

    def replace(self, replacement: Replacement, device_type: str, undo: contextlib.ExitStack) -> None:
        """Put the replacement in place, and push on `undo` what takes it out again."""
        raise NotImplementedError


class Function(Target):
    """Functions of a module. They are also rebound in the modules that have imported them by name."""

    def replace(self, replacement: Replacement, device_type: str, undo: contextlib.ExitStack) -> None:
        for path in self.paths:
            name, stock = path.rpartition(".")[2], probing.find(path)
            patched = self._wrap(stock, replacement)
            for namespace in _module_namespaces():
                if namespace.get(name) is stock:
                    namespace[name] = patched
                    undo.callback(namespace.__setitem__, name, stock)

    def _wrap(self, stock: Any, replacement: Replacement) -> Any:
        return _bind(stock, replacement)


class TracedFunction(Function):
    """A function that `torch.compile` may trace. It then sees torch's own."""

    _question = "is_compiling"

    def _wrap(self, stock: Any, replacement: Replacement) -> Any:
        import torch

        from c10dplug.bridge.dynamo import pass_over

        is_tracing = getattr(torch.compiler, self._question)

        @pass_over
        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if is_tracing():
                return stock(*args, **kwargs)
            return replacement(stock, *args, **kwargs)

        return patched


class CompilersFunction(TracedFunction):
    """One whose replacement is for the compiler's own calls. Only a program that is traced sees torch's."""

    _question = "is_dynamo_compiling"


class Method(Target):
    """Methods of a class. The replacement's second argument is the instance."""

    def replace(self, replacement: Replacement, device_type: str, undo: contextlib.ExitStack) -> None:
        for path in self.paths:
            owner_path, _, name = path.rpartition(".")
            owner = probing.find(owner_path)
            own = vars(owner).get(name)
            setattr(owner, name, self._wrap(getattr(owner, name), replacement))
            if own is None:
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, own)

    def _wrap(self, stock: Any, replacement: Replacement) -> Any:
        from c10dplug.bridge.dynamo import hide

        patched = _bind(stock, replacement)
        if inspect.isfunction(inspect.unwrap(stock)):
            return patched
        patched.__code__ = patched.__code__.replace()  # Its own, since dynamo's settings belong to the code.
        return hide(patched)  # Dynamo could not see into the C++ method either.


class StaticMethod(Method):
    def _wrap(self, stock: Any, replacement: Replacement) -> Any:
        return staticmethod(_bind(stock, replacement))


class DeviceKernel(Target):
    """An operator's kernel for the plugin's device type. The replacement gets the operator in place of a kernel."""

    per_device = True

    def __init__(self, namespace: str, name: str, optional: Releases | None = None) -> None:
        super().__init__(f"torch.ops.{namespace}.{name}", label=f"The kernel of `{namespace}::{name}`")
        self._namespace, self._name, self._optional = namespace, name, optional

    def missing(self) -> list[str]:
        own = [] if self._optional is not None and probing.release() in self._optional else super().missing()
        return own + probing.missing(["torch._C._dispatch_key_for_device"])

    def replace(self, replacement: Replacement, device_type: str, undo: contextlib.ExitStack) -> None:
        import torch

        if probing.exists(self.paths[0]):
            kernel = functools.partial(replacement, probing.find(self.paths[0]).default)
            _library(self._namespace, undo).impl(self._name, kernel, torch._C._dispatch_key_for_device(device_type))


class NewKernels(Target):
    """Kernels of operators that have none for the plugin's device type. The replacement gets the operator's name."""

    per_device = True

    def __init__(self, namespace: str, *names: str, label: str) -> None:
        super().__init__(*(f"torch.ops.{namespace}.{name}" for name in names), label=label)
        self._namespace, self._names = namespace, names

    def replace(self, replacement: Replacement, device_type: str, undo: contextlib.ExitStack) -> None:
        import torch

        library, key = _library(self._namespace, undo), torch._C._dispatch_key_for_device(device_type)
        for name in self._names:
            library.impl(name, functools.partial(replacement, name), key)


class GroupKernels(Target):
    """The kernels for some dispatch keys of every `c10d` operator that takes a group.

    The replacement gets the stock kernel, the operator, the position of the group, the key set and the arguments.
    `new` says that torch has no kernel for these keys, and the replacement then gets None.
    """

    def __init__(self, *keys: str, new: bool = False) -> None:
        self._new = new
        named = " and ".join(f"`{key}`" for key in keys)
        super().__init__(*(f"torch._C.DispatchKey.{key}" for key in keys), label=f"{named} kernels of `c10d` operators")

    def missing(self) -> list[str]:
        getter = [] if self._new else ["torch.library.get_kernel"]
        return probing.missing([*self.paths, "torch._C._dispatch_get_all_op_names", *getter])

    def replace(self, replacement: Replacement, device_type: str, undo: contextlib.ExitStack) -> None:
        import torch

        operators = list(self._operators())
        if not operators:
            raise probing.Mismatch("lacks c10d operators with the parameter 'process_group'")
        library = _library("c10d", undo)
        for key in map(probing.find, self.paths):
            for name, operator, position in operators:
                stock = None if self._new else torch.library.get_kernel(operator, key)
                library.impl(
                    name, functools.partial(replacement, stock, operator, position), key.name, with_keyset=True
                )

    @staticmethod
    def _operators() -> Iterator[tuple[str, Any, int]]:
        import torch

        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, name = qualified.partition("::")
            if namespace == "c10d" and "." not in name:
                operator = getattr(torch.ops.c10d, name).default
                parameters = [argument.name for argument in operator._schema.arguments]
                if "process_group" in parameters:
                    yield name, operator, parameters.index("process_group")


class Patch(NamedTuple):
    target: Target
    releases: Releases
    reason: str
    #: "module.function" in this package. It is imported only when the row is applied.
    replacement: str
    #: The private names of torch that the replacement reads when it is called.
    needs: tuple[str, ...] = ()
    when: When = When.FIRST_GROUP
    #: The device types of the plugins that need it, if not all do.
    devices: tuple[str, ...] = ()

    def missing(self) -> list[str]:
        return self.target.missing() + probing.missing(self.needs)

    def load(self) -> Replacement:
        module, _, name = self.replacement.rpartition(".")
        replacement = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        if self.when in (When.IMPORT, When.INSTEAD, When.IMPORT_IF_ABLE):
            return replacement
        from c10dplug.bridge.dynamo import hide

        return hide(replacement)


def _bind(stock: Any, replacement: Replacement) -> Any:
    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    return patched


def _module_namespaces() -> Iterator[dict[str, Any]]:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            yield ModuleType.__getattribute__(module, "__dict__")  # A plain read would load a lazy module.


def _library(namespace: str, undo: contextlib.ExitStack) -> Any:
    import torch

    _libraries.append(library := torch.library.Library(namespace, "IMPL"))
    undo.callback(lambda: _libraries.pop()._destroy())
    return library
