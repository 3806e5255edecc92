"""Reject, when a plugin registers, the mistakes that pluggy would let through in silence."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from c10dplug.errors import PluginError
from c10dplug.hookspec import SPEC_VERSION, BackendInfo, GroupHooks, ReduceOp, SymmetricMemoryHooks
from c10dplug.operations import OPERATIONS


def parameters_of(specs: type) -> dict[str, tuple[str, ...]]:
    """Map each hook of a specification class to its parameter names."""
    return {
        name: tuple(inspect.signature(spec).parameters)[1:]
        for name, spec in vars(specs).items()
        if hasattr(spec, "c10dplug_spec")
    }


def check_hooks(label: str, holder: object, specs: type, *, wrappers: bool = False) -> dict[str, inspect.Signature]:
    """Return the signature of each hook on a module, class or object, having checked it against `specs`."""
    known = parameters_of(specs)
    found = {}
    for attribute in dir(holder):
        member = inspect.getattr_static(holder, attribute, None)  # Static, so that no property runs.
        function = getattr(member, "__func__", member) if isinstance(member, staticmethod | classmethod) else member
        options = getattr(function, "c10dplug_impl", None) if inspect.isfunction(function) else None
        if options is None:
            if attribute in known and inspect.isroutine(function):
                raise PluginError(f"{label}: {attribute} is named like a hook but lacks @hookimpl, so it never runs")
            continue
        name = options["specname"] or attribute
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the hooks here are {', '.join(known)}"
            raise PluginError(f"{label}: unknown hook {name}; {advice}")
        if name in found:
            raise PluginError(f"{label}: hook {name} is implemented twice")
        if options["hookwrapper"] or options["wrapper"] != wrappers:
            raise PluginError(f"{label}: hook {name} must {'' if wrappers else 'not '}be marked wrapper=True")
        signature = inspect.signature(getattr(holder, attribute))
        if inspect.isclass(holder) and inspect.isfunction(member):
            signature = signature.replace(parameters=list(signature.parameters.values())[1:])
        _check_parameters(f"{label}: hook {name}", signature, known[name])
        found[name] = signature
    return found


def _check_parameters(label: str, signature: inspect.Signature, known: Collection[str]) -> None:
    for parameter in signature.parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.POSITIONAL_ONLY):
            raise PluginError(f"{label} would never be passed {parameter.name}, which is {parameter.kind.description}")
        if parameter.default is not parameter.empty:
            raise PluginError(f"{label} would never be passed {parameter.name}, which has a default")
        if parameter.name not in known:
            raise PluginError(f"{label} has the unknown parameter {parameter.name}; it takes ({', '.join(known)})")


def check_backend(label: str, info: Any) -> frozenset[str]:
    """Return the hooks of a backend's communicator, having checked that they fit its description."""
    if not isinstance(info, BackendInfo):
        raise PluginError(f"{label}: hook describe_backend returned {info!r}, not a BackendInfo")
    if info.spec_version not in range(1, SPEC_VERSION + 1):
        raise PluginError(
            f"{label} was written for version {info.spec_version!r} of the hook specification, "
            f"and this c10dplug has versions 1 to {SPEC_VERSION}"
        )
    if not inspect.isclass(info.communicator):
        raise PluginError(f"{label}: BackendInfo.communicator is {info.communicator!r}, not a class")
    if not all(isinstance(op, ReduceOp) for op in info.reduce_ops):
        raise PluginError(f"{label}: BackendInfo.reduce_ops takes members of c10dplug.ReduceOp")
    hooks = check_hooks(label, info.communicator, GroupHooks)
    _check_data_hooks(label, info, hooks)
    _check_progress(label, info, hooks)
    _check_limits(label, info)
    _check_variables(label, info)
    _check_single_thread(label, info, hooks)
    _check_symmetric_memory(label, info, hooks)
    for first, second in ("send", "recv"), ("start_coalescing", "end_coalescing"):
        if (first in hooks) != (second in hooks):
            raise PluginError(f"{label}: hooks {first} and {second} come together, and one is missing")
    if "send" not in hooks and "all_gather" not in hooks:
        raise PluginError(f"{label} needs the hook all_gather, or send and recv, to derive the other operations from")
    if ("supports_coalescing" in hooks) != ("start_coalescing" in hooks):
        raise PluginError(f"{label}: hook supports_coalescing comes with start_coalescing and end_coalescing")
    if info.interruptible and "abort" not in hooks:
        raise PluginError(f"{label} claims interruptible without the hook abort")
    for claim in "tags", "any_source", "concurrent_p2p":
        if getattr(info, claim) and "send" not in hooks:
            raise PluginError(f"{label} claims {claim} without the hooks send and recv")
    blocks_host = info.blocking and not info.streams
    if info.concurrent_p2p and blocks_host and (not info.thread_safe or "start_coalescing" in hooks):
        raise PluginError(f"{label} blocks, so concurrent_p2p needs thread_safe and no coalescing hooks")
    return frozenset(hooks)


def _check_progress(label: str, info: BackendInfo, hooks: Collection[str]) -> None:
    in_flight = info.collectives_in_flight
    if type(in_flight) is not int or in_flight < 1:
        raise PluginError(f"{label}: BackendInfo.collectives_in_flight is {in_flight!r}, not a positive number")
    if in_flight > 1 and info.blocking:
        raise PluginError(f"{label} blocks, so it cannot have {in_flight} collectives in flight")
    if "poll" in hooks and (info.blocking or info.streams):
        raise PluginError(f"{label}: hook poll is for handles on a device without streams, so it would never run")
    if info.connects_lazily and not info.streams:
        raise PluginError(f"{label}: connects_lazily is for a device with streams; without them any hook may block")


def _check_variables(label: str, info: BackendInfo) -> None:
    if isinstance(info.variables, str) or not all(isinstance(name, str) and name for name in info.variables or ()):
        raise PluginError(f"{label}: BackendInfo.variables is {info.variables!r}, not a list of beginnings of names")
    variables = info.sharing_variables or {}
    if not isinstance(variables, Mapping) or not all(
        isinstance(text, str) for pair in variables.items() for text in pair
    ):
        raise PluginError(f"{label}: BackendInfo.sharing_variables is {variables!r}, not a mapping of strings")


def _check_limits(label: str, info: BackendInfo) -> None:
    for name, least in ("max_count", 16), ("max_tag", 0), ("alignment", 1), ("eager_bytes", 64):
        value = getattr(info, name)
        if value is not getattr(BackendInfo, name) and (type(value) is not int or value < least):
            raise PluginError(f"{label}: BackendInfo.{name} is {value!r}, not a whole number of at least {least}")
    if info.alignment & (info.alignment - 1):
        raise PluginError(f"{label}: BackendInfo.alignment is {info.alignment}, not a power of two")
    if info.eager_bytes and info.max_count:
        raise PluginError(f"{label}: eager_bytes excludes max_count")
    if info.max_tag is not None and not info.tags:
        raise PluginError(f"{label}: max_tag needs tags=True")


def _check_single_thread(label: str, info: BackendInfo, hooks: Mapping[str, inspect.Signature]) -> None:
    if info.single_thread is None:
        return
    if info.single_thread not in ("communicator", "process"):
        raise PluginError(f"{label}: single_thread is {info.single_thread!r}, not 'communicator' or 'process'")
    if info.streams or info.thread_safe:
        raise PluginError(f"{label}: single_thread excludes streams and thread_safe")
    if "poll" in hooks and "seconds" in hooks["poll"].parameters:
        raise PluginError(f"{label}: with single_thread, hook poll must not wait; leave out seconds")
    if "poll" not in hooks and (info.concurrent_p2p or info.interruptible):
        raise PluginError(f"{label}: with single_thread, concurrent_p2p and interruptible need the hook poll")


def doubts(info: BackendInfo, hooks: Collection[str]) -> list[str]:
    """What loads, and serves some programs, but is likely to be a mistake."""
    found = near_misses(info.communicator, hooks)
    if info.single_thread == "process" and "poll" not in hooks:
        found.append("with single_thread='process' and no poll, a call that waits holds up every group, so GRP-2 hangs")
    if info.max_tag is not None and info.max_tag < 2**15 - 1:
        found.append(f"the suite asks for tags up to 32767, so with max_tag={info.max_tag} leave out tags=True")
    return found


def near_misses(communicator: type, hooks: Collection[str]) -> list[str]:
    """Methods that may be meant as hooks. A plugin may have one on purpose, so they are not refused."""
    unused = {name.replace("_", ""): name for name in OPERATIONS if name not in hooks}
    return [
        f"the method {name} never runs; if it is meant as a hook, name it {hook} and mark it @hookimpl"
        for name in dir(communicator)
        if name[0] != "_"
        and (hook := unused.get(name.lower().replace("_", ""))) not in (None, name)
        and inspect.isfunction(inspect.getattr_static(communicator, name, None))
    ]


def _check_symmetric_memory(label: str, info: BackendInfo, hooks: Mapping[str, inspect.Signature]) -> None:
    holder, signals = info.symmetric_memory, {"put_signal", "wait_signal"}
    if signals & hooks.keys() and (holder is None or not info.streams):
        raise PluginError(f"{label}: the signal hooks are for symmetric memory with streams, so they would never run")
    if holder is None:
        return
    if inspect.isclass(holder):
        raise PluginError(f"{label}: BackendInfo.symmetric_memory is a class; give an instance or a module")
    found = check_hooks(label, holder, SymmetricMemoryHooks)
    missing = parameters_of(SymmetricMemoryHooks).keys() - found.keys()
    if missing := missing | ({*signals, "abort"} - hooks.keys() if info.streams else set()):
        raise PluginError(f"{label} claims symmetric memory without the hooks {', '.join(sorted(missing))}")


def _check_data_hooks(label: str, info: BackendInfo, hooks: dict[str, inspect.Signature]) -> None:
    optional = {"async_op", "signature"} if info.tags else {"async_op", "signature", "tag"}
    if "poll" in hooks and "handle" not in hooks["poll"].parameters:
        raise PluginError(f"{label}: hook poll leaves out handle, which it cannot ignore")
    for name in hooks.keys() & OPERATIONS.keys():
        missing = [p for p in OPERATIONS[name].parameters if p not in hooks[name].parameters and p not in optional]
        if missing:
            raise PluginError(f"{label}: hook {name} leaves out {', '.join(missing)}, which it cannot ignore")
        if not info.blocking and hooks[name].return_annotation in (None, "None"):
            raise PluginError(f"{label}: hook {name} returns None; return a Handle, or declare blocking=True")
