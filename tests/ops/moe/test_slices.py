"""A `QuantizedExperts` that holds some of a layer's experts."""

from pathlib import Path

import pytest
import torch

from sparsetile import QuantizedExperts
from tests.ops.moe import oracle
from tests.ops.moe.oracle import FP8, INT8, same_bytes

RUNS = range(2), range(2, 3), range(3, 6)


def problem(device, dtype=INT8):
    """The float weights, their layer, and inputs with padding among the ids."""
    weights = [weight.to(device) for weight in oracle.float_weights(6, 32, 16)]
    x, ids = torch.randn(40, 32, device=device), torch.randint(-1, 7, (40, 3), device=device)
    layer = QuantizedExperts.from_float(*weights, [(x, ids)], dtype=dtype)
    return weights, layer, (x, ids, torch.rand(40, 3, device=device))


@pytest.mark.parametrize("dtype", [INT8, FP8], ids=["int8", "fp8"])
def test_results_and_gradients_of_slices_add_up_to_the_layers(device, dtype):
    _, layer, (x, ids, weights) = problem(device, dtype)
    leaves, grad = (x.requires_grad_(), weights.requires_grad_()), torch.randn_like(x)
    whole, summed = layer(x, ids, weights), sum(layer.take(run)(x, ids, weights) for run in RUNS)
    torch.testing.assert_close(summed, whole)
    torch.testing.assert_close(*(torch.autograd.grad(result, leaves, grad) for result in (summed, whole)))


def test_a_slice_compiles_whole(device):
    _, layer, inputs = problem(device)
    part = layer.take(RUNS[2])
    assert torch.equal(torch.compile(part, fullgraph=True, backend="aot_eager")(*inputs), part(*inputs))


def test_every_way_to_a_slice_gives_the_same_bytes(device, tmp_path):
    pytest.importorskip("safetensors")
    (gate_up, down), layer, (x, ids, _) = problem(device)
    part = layer.take(range(3, 5))
    layer.save(tmp_path / "whole")
    part.save(tmp_path / "part")
    empty = QuantizedExperts(2, 32, 16, first_expert=3, device=device)
    empty.load_state_dict(part.state_dict())
    for other in (
        empty,
        layer.take(range(2, 6)).take(range(3, 5)),
        QuantizedExperts.from_float(gate_up[3:5], down[3:5], [(x, ids)], first_expert=3),
        QuantizedExperts.load(tmp_path / "whole", device=device, experts=range(3, 5)),
        QuantizedExperts.load(tmp_path / "part", device=device),
    ):
        assert other.first_expert == 3 and same_bytes(other.state_dict().values(), part.state_dict().values())
    assert part.down_weight.untyped_storage().nbytes() == 2 * 32 * 16
    assert layer.header.tolist() == [1, 0] and part.header.tolist() == [2, 0, 3]


def test_a_file_of_version_2_opens_as_its_slice():
    pytest.importorskip("safetensors")
    saved = Path(__file__).with_name("saved")
    part = QuantizedExperts.load(saved / "version-2-int8.safetensors")
    whole, x, ids = QuantizedExperts.load(saved / "version-1-int8.safetensors"), torch.randn(5, 16), torch.arange(2)
    ids = ids.expand(5, 2)
    assert torch.equal(part(x, ids, torch.ones(5, 2)), whole(x, ids, ids.float()))


def test_a_slice_does_not_load_into_another():
    _, layer, _ = problem("cpu")
    with pytest.raises(ValueError, match="saved with first_expert 2, and the layer has 0"):
        layer.take(range(2)).load_state_dict(layer.take(range(2, 4)).state_dict())


def test_the_warning_names_experts_by_their_ids():
    (gate_up, down), _, (x, ids, _) = problem("cpu")
    with pytest.warns(UserWarning, match="no token to experts 7, 8;"):
        QuantizedExperts.from_float(gate_up, down, [(x, ids)], first_expert=3)


@pytest.mark.parametrize("experts", [range(3, 3), range(1, 4), range(4, 7), range(2, 6, 2), slice(2, 4), 3], ids=str)
def test_other_ranges_are_refused(experts):
    part = problem("cpu")[1].take(range(2, 6))
    with pytest.raises(ValueError if isinstance(experts, range) else TypeError, match="experts must be"):
        part.take(experts)


def test_bad_ids_and_first_experts_are_refused():
    _, layer, (x, ids, weights) = problem("cpu")
    with pytest.raises(TypeError, match="topk_ids"):
        layer.take(RUNS[1])(x, ids > 0, weights)
    with pytest.raises(ValueError, match="first_expert must be at least 0"):
        QuantizedExperts(2, 32, 16, first_expert=-1)
