"""`c10dplug.testing.run_ranks`, with what most of these tests want."""

import tempfile
import time

import torch.distributed as dist

from c10dplug import testing
from c10dplug.testing import init_method

__all__ = ["await_post", "init_method", "post", "run_ranks"]


def run_ranks(function, *args, backend="plug-gloo", env=None, **choices):
    """With a `backend`, the ranks first call the `register_plugins()` of the function's module, if it has one."""
    setup = function.__globals__.get("register_plugins") if backend else None
    with tempfile.TemporaryDirectory() as cache:  # The flight recorder's dumps go there.
        variables = {"XDG_CACHE_HOME": cache, **(env or {})}
        return testing.run_ranks(function, *args, backend=backend, setup=setup, env=variables, **choices)


def post(key):
    """Tell the other ranks something, past the backend."""
    dist.distributed_c10d._get_default_store().set(key, "")


def await_post(key):
    store = dist.distributed_c10d._get_default_store()
    while not store.check([key]):  # A blocking wait would keep signals and other threads from the store.
        time.sleep(0.005)
