"""What patches.py puts in place of torch's functions and methods. `stock` is the one replaced."""

from __future__ import annotations

import time
from typing import Any

import torch.distributed as dist

from c10dplug.bridge.common.access import backends_in
from c10dplug.bridge.common.backend import Common, creating, destroying
from c10dplug.bridge.patching import is_ours
from c10dplug.runtime.group import letting_others_pass
from c10dplug.runtime.process import captures
from c10dplug.runtime.process.signals import held

_python: Any = dist.distributed_c10d


def _doomed(group: Any) -> list[Any]:
    return list(_python._world.pg_names) if group is None or group is dist.GroupMember.WORLD else [group]


def destroy_process_group(stock: Any, group: Any = None) -> None:
    if any(map(is_ours, _doomed(group))):
        _destroy(stock, group)
    else:
        stock(group)


def abort_process_group(stock: Any, group: Any = None) -> None:
    listed = [each for each in _doomed(group) if each in _python._world.pg_names]  # torch refuses any other.
    backends = [backend for each in listed for backend in backends_in(each)]
    for backend in backends:  # One may fail while those before it are being aborted.
        backend._group.spare_the_process()
    stock(group)
    for backend in backends:
        backend._lease.end()


@held
def _destroy(stock: Any, group: Any) -> None:
    errors: list[BaseException] = []
    destroying.errors, destroying.since = errors, time.monotonic()
    try:
        stock(group)
    finally:
        destroying.errors = destroying.since = None
    if errors:
        raise errors.pop(0)


def split_source(stock: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    source = None if creating.ours else stock(group, *args, **kwargs)
    return None if isinstance(source, Common) else source


def wait_for_future(stock: Any, future: Any) -> Any:
    with letting_others_pass(future.done):
        return stock(future)


def capture_begin(stock: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    with captures.edge(graph, begins=True):
        return stock(graph, *args, **kwargs)


def capture_end(stock: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    with captures.edge(graph, begins=False):
        return stock(graph, *args, **kwargs)


def replay(stock: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    return captures.replay(graph, lambda: stock(graph, *args, **kwargs))
