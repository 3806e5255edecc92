"""The public surface, as lists of words. Run as a script, it prints what a release freezes."""

import argparse
import enum
import importlib
import inspect
import json

import c10dplug
from c10dplug import cli, hookspec, kits
from c10dplug_conformance.capabilities import CAPABILITIES
from c10dplug_conformance.catalog import all_clauses


def names():
    """Sets that may grow, and must lose nothing."""
    found = {module.__name__: list(module.__all__) for module in (c10dplug, kits)}
    for name, value in _public():
        if inspect.isclass(value):
            found[name] = _members(value)
    for spec in hookspec.ProcessHooks, hookspec.ObserverHooks, hookspec.GroupHooks:
        for name in _members(spec):
            found[f"hook {name}"] = list(inspect.signature(getattr(spec, name)).parameters)[1:]
    for command, (module, _) in cli._COMMANDS.items():
        importlib.import_module(f"c10dplug.cli.{module}").add_arguments(parser := argparse.ArgumentParser())
        found[f"c10dplug {command}"] = [flag for action in parser._actions for flag in action.option_strings]
    return found | {"capabilities": list(CAPABILITIES), "clauses": [clause.id for clause in all_clauses()]}


def signatures():
    """Of the public functions, constructors and methods."""
    functions = dict(_public())
    for name, value in _public():
        if inspect.isclass(value):
            functions |= {f"{name}.{member}": getattr(value, member, None) for member in _members(value)}
            built_by_users = not issubclass(value, Exception | enum.Enum) and not getattr(value, "_is_protocol", False)
            functions[name] = value.__init__ if built_by_users else None
    return {name: inspect.signature(f) for name, f in functions.items() if inspect.isfunction(f) or inspect.ismethod(f)}


def _public():
    return [(f"{m.__name__}.{name}", getattr(m, name)) for m in (c10dplug, kits) for name in m.__all__]


def _members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("c10dplug")]
    members = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in members if not name.startswith("_"))


def parameters(signature):
    each = signature.parameters.values()
    return {
        "positional": " ".join(p.name for p in each if p.kind is p.POSITIONAL_OR_KEYWORD),
        "keyword": " ".join(p.name for p in each if p.kind is p.KEYWORD_ONLY),
        "required": " ".join(p.name for p in each if p.default is p.empty),
    }


if __name__ == "__main__":
    surface = {
        "names": {owner: " ".join(words) for owner, words in names().items()},
        "signatures": {name: parameters(signature) for name, signature in signatures().items()},
    }
    print(json.dumps(surface, indent=1))
