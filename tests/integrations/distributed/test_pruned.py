"""Pruned models under PyTorch's data parallelism."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from sparsetile import keep_2_4, prune_2_4, sparsify
from tests.pruning.models import mlp


def check_replicas():
    torch.manual_seed(dist.get_rank())
    model = mlp()
    sparsify(model, "magnitude", progress=False)
    replica = torch.nn.parallel.DistributedDataParallel(model)
    replica(torch.randn(5, 12).bfloat16())[:, 0].sum().backward()
    return model[0].weight.to_dense().tolist(), model[0].bias.grad.tolist()


def test_replicas_get_the_first_ranks_weights_and_share_their_gradients(groups):
    first, second = groups["gloo2"].run(check_replicas)
    assert first == second and any(first[1])


def check_sharded_zeros():
    model = mlp(torch.float32)
    sparsify(model, "magnitude", compress=False, progress=False)
    before = model[0].weight.detach().clone()
    with keep_2_4(model):
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        model(torch.randn(5, 12))[:, 0].sum().backward()
        optimizer.step()
    after = model[0].weight.full_tensor()
    assert torch.equal(after == 0, before == 0) and not torch.equal(after, before)


def test_a_sharded_model_keeps_its_zeros(groups):
    groups["gloo2"].run(check_sharded_zeros)


def check_pruning_of_shards():
    torch.manual_seed(0)
    model = mlp(torch.float32)  # gloo cannot gather the bits of 16-bit values.
    expected = prune_2_4(model[0].weight.detach())
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    for options in ({"quantize": torch.int8}, {"compress": False, "calibration": torch.randn(5, 12)}):
        with pytest.raises(ValueError, match="0 is split among processes"):
            sparsify(model, "magnitude", progress=False, **options)
    sparsify(model, "magnitude", compress=False, progress=False)
    assert torch.equal(model[0].weight.full_tensor(), expected)


def test_a_sharded_model_takes_only_zeros_by_magnitude(groups):
    groups["gloo2"].run(check_pruning_of_shards)
