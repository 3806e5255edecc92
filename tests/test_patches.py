"""The table of patches is what patches torch."""

import pytest
import torch
import torch.distributed as dist

from c10dplug import PluginError
from c10dplug.bridge import applying, patching, probing, table
from c10dplug.bridge.common import replacements
from c10dplug.bridge.common.calls import collective_methods
from c10dplug.bridge.patching import Function, Method, Patch, When
from c10dplug.bridge.torch214.patches import RETURN_A_WORK
from c10dplug.bridge.version import HAS_PYTHON_BACKEND
from ranks import run_ranks


def init():
    dist.init_process_group("plug-gloo", store=dist.HashStore(), rank=0, world_size=1)


def add_rows(*targets):
    calls = []
    replacements.spy = lambda stock, *args, **kwargs: calls.append(stock.__name__) or stock(*args, **kwargs)
    table.PATCHES += tuple(Patch(target, patching.ALL, "A test", "common.replacements.spy") for target in targets)
    return calls


def _new_rows(rank):
    calls = add_rows(Function(f"{patching.PYTHON}.destroy_process_group"), Method("torch._C.Future.wait"))
    init()
    dist.new_group()  # It does not patch again.
    (future := torch.futures.Future()).set_result(3)
    assert future.wait() == 3
    dist.destroy_process_group()
    assert calls == ["wait", "destroy_process_group"]


def test_a_function_or_a_method_takes_one_row():
    run_ranks(_new_rows, size=1, backend=None)


def _state():
    rows = applying.due(table.PATCHES, When.FIRST_GROUP, "cpu")
    paths = [path for row in rows for path in row.target.paths if probing.exists(path)]
    kernels = torch._C._dispatch_dump("c10d::send"), dict(vars(dist.ProcessGroup))
    return [probing.find(path) for path in paths], kernels, dist.batch_isend_irecv, dist._coalescing_manager


def _last_row_fails(rank):
    rows = table.PATCHES
    add_rows(Method("torch.Size.numel"))  # The type is immutable.
    before = _state()
    with pytest.raises(PluginError, match=r"'plug-gloo'.* torch 2\..*numel"):
        init()
    assert _state() == before
    table.PATCHES = rows
    init()
    assert _state() != before


def test_a_patch_that_fails_undoes_the_others():
    run_ranks(_last_row_fails, size=1, backend=None)


def test_every_row_of_this_release_resolves():
    for row in table.PATCHES:
        if probing.release() in row.releases:
            assert callable(row.load())
            assert row.missing() == []


@pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="the row is for later releases")
def test_every_collective_is_unwrapped():
    assert {*RETURN_A_WORK, "barrier"} == {*collective_methods(), "_end_coalescing"}
