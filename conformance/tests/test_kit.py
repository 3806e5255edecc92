"""The suite's own instruments."""

import pytest
import torch

from c10dplug_conformance.kit import oracle
from c10dplug_conformance.kit.buffers import STRIDED_LAYOUTS, Buffer
from c10dplug_conformance.kit.comparison import difference


@pytest.mark.parametrize("layout", STRIDED_LAYOUTS)
def test_guards_tell_the_view_from_its_surroundings(layout):
    values = torch.arange(120.0).view(2, 3, 4, 5)
    buffer = Buffer(values, torch.device("cpu"), layout)
    assert torch.equal(buffer.tensor, values)
    assert buffer.is_untouched()
    buffer.tensor.add_(1)
    assert (buffer.is_untouched(), buffer.damaged_guard_bytes()) == (False, 0)
    buffer.tensor.as_strided((1,), (1,), buffer.tensor.storage_offset() - 1).zero_()
    assert buffer.damaged_guard_bytes() == 4


@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.parametrize("reduction", ["sum", "product"])
def test_inputs_reduce_exactly_in_any_order(dtype, reduction):
    inputs = [oracle.values((500,), getattr(torch, dtype), seed, reduction, 4) for seed in range(4)]
    combine = torch.add if reduction == "sum" else torch.mul
    narrow = combine(combine(inputs[3], inputs[0]), combine(inputs[2], inputs[1]))
    assert torch.equal(narrow, oracle.reduce(inputs, reduction))
    assert not torch.equal(inputs[0], inputs[1])


def test_comparison_sees_bytes_and_accepts_nan():
    assert difference(torch.tensor([2], dtype=torch.uint8).view(torch.bool), torch.tensor([True]))
    assert difference(torch.tensor([1.0]), torch.tensor([1.0], dtype=torch.float64))
    assert difference(torch.tensor([-torch.nan]), torch.tensor([torch.nan])) is None
