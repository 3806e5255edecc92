"""C10DPLUG_REPLACE, which runs a program that names torch's own backends on plugins."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from c10dplug.bridge.common.access import backends_in
from c10dplug.bridge.patches import REPLACE
from c10dplug.errors import PluginError
from c10dplug.loading import catalog

_NOT_REPLACEABLE = frozenset({"undefined", "fake", "mpi"})  # With MPI, torch leaves the ranks to the backend.

_python: Any = dist.distributed_c10d


def parse(text: str, builtin: Collection[str]) -> dict[str, str]:
    """Return the plugin that stands in for each backend."""
    table: dict[str, str] = {}
    for pair in filter(None, (part.strip() for part in text.lower().split(","))):
        stock, equals, plugin = (word.strip() for word in pair.partition("="))
        if not (stock and equals and plugin):
            raise _bad(text, f"{pair!r} is not of the form BACKEND=PLUGIN, as in gloo=plug-shm,nccl=plug-nccl")
        if stock not in builtin or stock in _NOT_REPLACEABLE:
            known = ", ".join(sorted(set(builtin) - _NOT_REPLACEABLE))
            raise _bad(text, f"{stock!r} cannot be replaced; the backends that can are {known}")
        if plugin not in catalog.names():
            raise _bad(text, f"{plugin!r} is no installed plugin; the plugins are {', '.join(catalog.names())}")
        if table.setdefault(stock, plugin) != plugin:
            raise _bad(text, f"{stock!r} is replaced twice")
    return table


def _bad(text: str, problem: str) -> PluginError:
    return PluginError(f"{REPLACE}={text}: {problem}")


@contextlib.contextmanager
def advising(text: str) -> Iterator[None]:
    """A rank without the variable waits for its peers in another place, so they never meet."""
    try:
        yield
    except dist.DistError as error:
        advice = f"This rank has {REPLACE}={text}, and every rank needs the same. Open MPI passes it on only with -x"
        error.args = (f"{str(error).rstrip('. ')}. {advice}",)
        raise


def substitute(pairs: Sequence[tuple[str | None, str]], table: dict[str, str]) -> list[tuple[str | None, str]]:
    """A plugin serves one device type. So "cpu:gloo,cuda:gloo", which is how torch spells "gloo", means the same."""
    names = [name for _, name in pairs]
    replaced = [(None if name in table and names.count(name) > 1 else device, name) for device, name in pairs]
    if len(replaced := [*dict.fromkeys(replaced)]) == 1:
        return [(device, table[name]) for device, name in replaced]
    return [(device, table.get(name, name)) for device, name in pairs]


def spell(pairs: Sequence[tuple[str | None, str]]) -> Any:
    """Return torch's backend string for (device type, name) pairs."""
    return ",".join(f"{device}:{name}" if device else name for device, name in pairs)


def defaults() -> list[tuple[str | None, str]]:
    return [*dist.BackendConfig(dist.Backend("undefined")).get_device_backend_map().items()]


@functools.cache
def _announce(stock: str, plugin: str) -> None:
    logging.getLogger("c10dplug").warning("%s: %s runs in place of %s", REPLACE, plugin, stock)


def group_name(stock: Any, group: Any) -> str:
    if (name := stock(group)) != "custom":
        return name
    backends = sorted(backends_in(group), key=lambda backend: backend._group.info.device == "cpu")
    return (backends and backends[0]._stands_in_for) or name


def keep_name(group: Any, backend: str, stock_names: dict[str, str]) -> None:
    """Have torch report what the program asked for, which is also what its subgroups inherit."""
    for plugin, stock in stock_names.items():
        _announce(stock, plugin)
    if (world := _python._world).pg_map.get(group) is None:  # This rank is not a member.
        return
    world.pg_map[group] = backend, *world.pg_map[group][1:]
    pairs = (pair.partition(":") for pair in world.pg_backend_config[group].split(","))
    world.pg_backend_config[group] = spell([(device, stock_names.get(name, name)) for device, _, name in pairs])
