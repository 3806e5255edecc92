import pytest
import torch

from c10dplug.kits import bytes_of


def test_view_is_writable_and_outlives_the_name_of_its_tensor():
    view = bytes_of(tensor := torch.zeros(2, dtype=torch.bfloat16))
    view[2:] = bytes_of(torch.ones(1, dtype=torch.bfloat16))
    assert tensor.tolist() == [0, 1]
    assert tensor.untyped_storage().resizable()


@pytest.mark.parametrize("tensor", [torch.ones(4)[::2], torch.ones(1, device="meta")], ids=["strided", "elsewhere"])
def test_memory_that_is_no_run_of_host_bytes_is_refused(tensor):
    with pytest.raises(ValueError, match="contiguous CPU tensor"):
        bytes_of(tensor)
