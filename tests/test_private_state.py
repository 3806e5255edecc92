"""Canaries for what c10dplug assumes of torch's private state, where a change would raise nothing."""

import pytest
import torch
import torch.distributed as dist

from c10dplug.bridge import probing
from c10dplug.bridge.common import repeats
from c10dplug.bridge.elastic import renewal
from c10dplug.bridge.version import HAS_PYTHON_BACKEND, RELEASE
from c10dplug.runtime.link import loans
from ranks import run_ranks


def test_cdata_names_a_storage_and_its_count_follows_the_tensors():
    """The work registry is mirrored by the first, and symmetric memory reuses a block by the second."""
    storage = torch.UntypedStorage(16)
    assert torch._C._storage_Use_Count(storage._cdata) == 1
    tensor = torch.empty(0).set_(storage)
    assert tensor[1:].untyped_storage()._cdata == storage._cdata != tensor.clone().untyped_storage()._cdata
    assert torch._C._storage_Use_Count(storage._cdata) == 2
    del tensor
    assert torch._C._storage_Use_Count(storage._cdata) == 1


@pytest.mark.skipif(RELEASE < (2, 12), reason="a library gets a copy there")
def test_a_storage_can_be_given_another_block():
    """Without this, every call of a plugin that is not interruptible would silently pay for a copy."""
    view = (tensor := torch.ones(4))[2:]
    lent = (loan := loans.Loans([tensor])).lend(tensor)
    assert lent.data_ptr() == tensor.data_ptr()
    loan.reclaim()
    lent.zero_()
    assert (tensor.tolist(), view.data_ptr()) == ([1] * 4, tensor.data_ptr() + 8)


def test_dynamos_guards_tell_apart_what_a_plan_depends_on():
    fits = repeats._guard(torch.ones(2, 2))
    assert fits(torch.zeros(2, 2))
    square = torch.ones(2, 2)
    for other in square.t(), square.double(), square[:1], square.to("meta"), square._neg_view(), square.to_sparse():
        assert not fits(other), other
    assert not fits(square.requires_grad_())


@pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="a group's members cannot change there")
def test_dtensors_caches_are_found():
    """One that has moved is passed over, and would keep a rank's coordinates from before a reconfigure."""
    assert probing.missing(renewal._CACHES) == []


def _tables(rank):
    group = dist.new_group()
    world = dist.distributed_c10d._world
    tables = {name: table for name in dir(world) if isinstance(table := getattr(world, name), dict)}
    return {name for name, table in tables.items() if group in table and not name.startswith("_")}


def test_torch_files_a_group_in_no_table_that_a_reconfigure_overlooks():
    (tables,) = run_ranks(_tables, size=1)
    assert tables == {"pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag"}
