"""A device that has no kernels of ours."""

import warnings

import bitsandbytes as bnb
import torch
from any_device import assert_same, quantized, tensors_of, train
from bitsandbytes import _device


def test_there_is_one_warning(device):
    _device._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quantized(torch.randn(4, 64).to(device))
        bnb.nn.LinearNF4(64, 8).to(device)(torch.randn(2, 64).to(device))
        train("Adam8bit", torch.randn(4096), device)
    assert ["copies other tensors to the CPU" in str(one.message) for one in caught] == [True]


def test_get_paged_gives_an_ordinary_tensor(device):
    for place in (device, torch.device("cpu")):
        tensor = bnb.functional.get_paged(2, 3, dtype=torch.uint8, device=place)
        bnb.functional.prefetch_tensor(tensor)
        assert (tensor.shape, tensor.dtype, tensor.device) == ((2, 3), torch.uint8, place)
    assert bnb.functional.GlobalPageManager.get_instance().paged_tensors == []


def test_paged_optimizers_run_unpaged(device):
    start = torch.randn(100_000)
    found = tensors_of(*train("PagedAdamW8bit", start, device))
    assert_same(found, tensors_of(*train("AdamW8bit", start, "cpu")), device)
