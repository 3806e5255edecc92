"""What a row of a patches.py is, and how each kind of target is replaced.

A replacement is called with what it replaces as its first argument. Importing this does not import torch.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import MethodType, ModuleType
from typing import Any, NamedTuple

from c10dplug.bridge import probing

Replacement = Callable[..., Any]
Release = tuple[int, int]

PYTHON = "torch.distributed.distributed_c10d"
CPP = "torch._C._distributed_c10d"
GROUP = f"{CPP}.ProcessGroup"
SYMMETRIC = f"{CPP}._SymmetricMemory"

_ours: dict[int, weakref.ref[Any]] = {}  # By id, since a WeakSet takes five times as long to say no.


def adopt(group: Any) -> Any:
    """Count a ProcessGroup among those that a plugin serves, for as long as it lives."""
    if (key := id(group)) not in _ours:
        _ours[key] = weakref.ref(group, functools.partial(_ours.pop, key))
    return group


def is_ours(group: Any) -> bool:
    """It asks nothing of the group, which may be anybody's."""
    return id(group) in _ours


class Releases:
    """From `first` to `last`, both included. None leaves that end open."""

    def __init__(self, first: Release | None = None, last: Release | None = None) -> None:
        self.first, self.last = first, last

    def __contains__(self, release: Release) -> bool:
        return (self.first or release) <= release <= (self.last or release)


ALL, FROM_2_13, FROM_2_14 = Releases(), Releases(first=(2, 13)), Releases(first=(2, 14))


def names_in(owner: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{owner}.{name}" for name in names)


class When(enum.Enum):
    IMPORT = enum.auto()
    IMPORT_IF_ABLE = enum.auto()  # A torch that lacks its target loses only that feature.
    FIRST_GROUP = enum.auto()
    FIRST_SYMMETRIC = enum.auto()  # The first group or allocation of a plugin that has symmetric memory.
    FIRST_SYMMETRIC_WITHOUT_NCCL = enum.auto()
    FIRST_STANDALONE = enum.auto()
    FIRST_REPLACEMENT = enum.auto()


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
            _rebind(name, stock, patched := self._wrap(stock, replacement))
            undo.callback(_rebind, name, patched, stock)

    def _wrap(self, stock: Any, replacement: Replacement) -> Any:
        return _bind(stock, replacement)


class TracedFunction(Function):
    """A function that `torch.compile` may trace. It then sees torch's own."""

    _question = "is_compiling"

    def _wrap(self, stock: Any, replacement: Replacement) -> Any:
        return _bind_unless_tracing(stock, replacement, self._question)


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
            setattr(owner, name, patched := self._member(own, getattr(owner, name), replacement))
            undo.callback(_put_back, owner, name, patched, own)

    def _member(self, own: Any, stock: Any, replacement: Replacement) -> Any:
        return self._wrap(stock, replacement)

    def _wrap(self, stock: Any, replacement: Replacement) -> Any:
        from c10dplug.bridge.dynamo import hide

        patched = _bind(stock, replacement)
        if inspect.isfunction(inspect.unwrap(stock)):
            return patched
        patched.__code__ = patched.__code__.replace()  # Its own, since dynamo's settings belong to the code.
        return hide(patched)  # Dynamo could not see into the C++ method either.


class GroupMethod(Method):
    """Methods of ProcessGroup, replaced for the plugins' groups alone."""

    def _member(self, own: Any, stock: Any, replacement: Replacement) -> Any:
        from c10dplug.bridge.dynamo import hide

        hide(_ForOurGroups.__get__)
        if isinstance(own, _ForOurGroups):
            own, stock = own.stock, own.patched
        return _ForOurGroups(own, self._wrap(stock, replacement))


class CollectiveMethod(GroupMethod):
    """Its replacement takes only what it replaces, and returns the method. That spares each call a frame."""

    def _wrap(self, stock: Any, replacement: Replacement) -> Any:
        from c10dplug.bridge.dynamo import hide

        return hide(functools.wraps(stock)(replacement(stock)))


class _ForOurGroups:
    """Gives any other group, and the class, torch's own method.

    pybind would take a Python function on the class for every subclass's override, and C++ would call it back. Nor can
    our groups have methods of their own: they have no ``__dict__``, and Python refuses to change their class.
    """

    __slots__ = ("_theirs", "patched", "stock")

    def __init__(self, stock: Any, patched: Any) -> None:
        self.stock, self.patched = stock, patched
        self._theirs = stock.__get__

    def __get__(self, group: Any, owner: Any = None) -> Any:
        return MethodType(self.patched, group) if id(group) in _ours else self._theirs(group, owner)


class StaticMethod(Method):
    def _wrap(self, stock: Any, replacement: Replacement) -> Any:
        return staticmethod(_bind(stock, replacement))


class GraphMethod(Method):
    """A method of each class of graphs that the plugin's device has."""

    per_device = True

    def __init__(self, name: str) -> None:
        super().__init__(label=f"`{name}` of the device's graphs")
        self._name = name

    def replace(self, replacement: Replacement, device_type: str, undo: contextlib.ExitStack) -> None:
        classes = "torch.accelerator.Graph", f"torch.{device_type}.{device_type.upper()}Graph"
        paths = [] if device_type == "cpu" else [f"{each}.{self._name}" for each in classes]
        Method(*filter(probing.exists, paths)).replace(replacement, device_type, undo)


class OperatorCalls(Target):
    """The calls that Python makes of operators, as a traced graph or a dispatch mode does.

    A kernel would also get those that C++ makes for other backends. The replacement's second argument is the operator.
    """

    def __init__(self, *names: str, optional: Releases | None = None, label: str | None = None) -> None:
        super().__init__(*(f"torch.ops.{name}" for name in names), label=label)
        self._optional = optional

    def missing(self) -> list[str]:
        if self._optional is not None and probing.release() in self._optional:
            return []
        return super().missing() or probing.missing(f"{path}.default._op" for path in self.paths)

    def replace(self, replacement: Replacement, device_type: str, undo: contextlib.ExitStack) -> None:
        for packet in map(probing.find, filter(probing.exists, self.paths)):
            for operator in packet, packet.default:
                stock = operator._op
                operator._op = patched = _Call(replacement, stock, packet.default)
                undo.callback(_put_back, operator, "_op", patched, stock)


class _Call(functools.partial[Any]):
    """An operator takes its hash and some attributes from the function that it calls."""

    def __hash__(self) -> int:
        return hash(self.args[0])

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.args[0])  # It raises, and TorchScript counts on that.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.args[0], name)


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

    The replacement gets the operator, the position of the group, the key set and the arguments.
    """

    def __init__(self, *keys: str) -> None:
        self._latest: list[Any] = []
        named = " and ".join(f"`{key}`" for key in keys)
        super().__init__(*(f"torch._C.DispatchKey.{key}" for key in keys), label=f"{named} kernels of `c10d` operators")

    def missing(self) -> list[str]:
        return probing.missing([*self.paths, "torch._C._dispatch_get_all_op_names", "torch.library.get_kernel"])

    def replace(self, replacement: Replacement, device_type: str, undo: contextlib.ExitStack) -> None:
        import torch

        operators = list(self._operators())
        if not operators:
            raise probing.Mismatch("lacks c10d operators with the parameter 'process_group'")
        library, kernels = _library("c10d", undo), []
        for key in map(probing.find, self.paths):
            for name, operator, position in operators:
                library.impl(name, functools.partial(replacement, operator, position), key.name, with_keyset=True)
                kernels.append(torch.library.get_kernel(operator, key))
        # Another thread may be entering a kernel as it is taken out, so each lives on until its successor is.
        undo.callback(setattr, self, "_latest", kernels)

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
    #: "folder.module.function" in this package. It is imported only when the row is applied.
    replacement: str
    #: The private names of torch that the replacement reads when it is called.
    needs: tuple[str, ...] = ()
    when: When = When.FIRST_GROUP
    #: The device types of the plugins that need it, if not all do.
    devices: tuple[str, ...] = ()
    #: Whether it serves something that outlives the groups.
    stays: bool = False

    def missing(self) -> list[str]:
        return self.target.missing() + probing.missing(self.needs)

    def load(self) -> Replacement:
        module, _, name = self.replacement.rpartition(".")
        replacement = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        if self.when in (When.IMPORT, When.IMPORT_IF_ABLE):
            return replacement
        from c10dplug.bridge.dynamo import hide
        from c10dplug.runtime.process import signals

        signals.passed_through.update((__name__, replacement.__module__))
        return hide(replacement)


def _bind(stock: Any, replacement: Replacement) -> Any:
    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    return patched


@functools.lru_cache(maxsize=256)  # A later group gets the same function, since compiled code is guarded by it.
def _bind_unless_tracing(stock: Any, replacement: Replacement, question: str) -> Any:
    import torch
    from torch.distributed._functional_collectives import traceable_collective_remaps

    from c10dplug.bridge.dynamo import pass_over

    is_tracing = getattr(torch.compiler, question)

    @pass_over
    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return stock(*args, **kwargs)
        return replacement(stock, *args, **kwargs)

    if stock in traceable_collective_remaps:  # Dynamo knows such a function by its identity.
        traceable_collective_remaps[patched] = traceable_collective_remaps[stock]
    return patched


def _rebind(name: str, old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            namespace = ModuleType.__getattribute__(module, "__dict__")  # A plain read would load a lazy module.
            if namespace.get(name) is old:
                namespace[name] = new


def _put_back(owner: Any, name: str, patched: Any, own: Any) -> None:
    if vars(owner).get(name) is not patched:  # Another library has wrapped it since, and keeps its place.
        return
    if own is None:
        delattr(owner, name)
    else:
        setattr(owner, name, own)


def _library(namespace: str, undo: contextlib.ExitStack) -> Any:
    import torch

    library = torch.library.Library(namespace, "IMPL")  # A kernel lasts as long as its library.
    undo.callback(library._destroy)
    return library
