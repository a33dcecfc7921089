"""The optimizers under DDP and FSDP2, with two processes on loopback."""

import copy
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from bitsandbytes import optim


def train(model, optimizer, batch):
    for _ in range(3):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return optimizer


def check_rank(rank, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store, 2),
        rank=rank,
        world_size=2,
        timeout=timedelta(seconds=60),
    )
    torch.manual_seed(0)
    # Each shard is a whole number of blocks, so sharding leaves the 8-bit state as it is.
    alone, batch = torch.nn.Linear(64, 64), torch.randn(8, 64)
    replicated = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    sharded = fully_shard(copy.deepcopy(alone), mesh=init_device_mesh("cpu", (2,)))
    for model in (alone, replicated, sharded):
        optimizer = train(model, optim.AdamW8bit(model.parameters()), batch)
    torch.testing.assert_close(replicated.module.weight, alone.weight)
    torch.testing.assert_close(sharded.weight.full_tensor(), alone.weight)
    assert optimizer.state[sharded.weight]["state1"].shape == (32, 64)

    saved = [None, None]
    dist.all_gather_object(saved, optimizer.state_dict())
    optimizer.load_state_dict(saved[rank])
    with pytest.raises(ValueError, match="another shard"):
        optimizer.load_state_dict(saved[1 - rank])
    with pytest.raises(ValueError, match="sharded"):
        optim.LAMB(sharded.parameters()).step()
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_match_one_process(tmp_path):
    torch.multiprocessing.spawn(check_rank, (str(tmp_path / "store"),), nprocs=2)
