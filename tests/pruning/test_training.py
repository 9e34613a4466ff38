"""`densify` and `keep_2_4`."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from sparsetile import SparseLinear, densify, keep_2_4, sparsify
from tests.pruning.models import assert_same_state, language_model, mlp, sparse_names, tokens


def pruned(model, **options):
    sparsify(model, "magnitude", progress=False, **options)
    return model


def step(model, optimizer):
    optimizer.zero_grad()
    weight = model[0].weight
    (model(torch.randn(9, 12).to(weight)) * torch.randn(9, 8).to(weight)).sum().backward()
    optimizer.step()


def zeros(model):
    return torch.cat([(model[n].weight == 0).flatten().cpu() for n in (0, 2)])


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
def test_densify_gives_the_model_that_was_never_compressed(device, kind):
    model = language_model(kind).to(device)
    expected = pruned(copy.deepcopy(model), compress=False)
    names = sparse_names(pruned(model))
    assert densify(model) == names != [] and densify(model) == []
    assert_same_state(model, expected)
    assert [type(module) for module in model.modules()] == [type(module) for module in expected.modules()]
    assert all(weight.requires_grad for weight in model.parameters()) and not model.get_submodule(names[0]).training
    ids = tokens(1, device)[0]
    assert torch.equal(model(ids).logits, expected(ids).logits)


@pytest.mark.parametrize(("quantize", "error"), [(torch.int8, 0.01), (torch.float8_e4m3fn, 0.05)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_densify_applies_the_scales_of_8_bit_weights(quantize, error, dtype):
    model = mlp(dtype)
    expected = pruned(copy.deepcopy(model), compress=False)
    densify(pruned(model, quantize=quantize))
    assert {weight.dtype for weight in model.parameters()} == {dtype} and zeros(model)[zeros(expected)].all()
    assert (model[0].weight - expected[0].weight).norm() < error * expected[0].weight.norm()


def test_densify_takes_a_dtype_and_keeps_shared_layers_shared():
    layer = nn.Linear(8, 8, bias=False).half()
    model = pruned(nn.Sequential(layer, layer))
    densify(model, dtype=torch.float32)
    assert model[0] is model[1] and model[0].bias is None and torch.equal(model[0].weight, layer.weight.float())


OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.1),
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), 0.01, fused=True),
    "muon": lambda model: torch.optim.Muon([model[0].weight, model[2].weight], 0.01),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_keeps_the_zeros_until_the_block_ends(device, name):
    model = mlp(torch.float32).to(device)
    optimizer = OPTIMIZERS[name](model)
    step(model, optimizer)  # It now has momentum where the zeros will be.
    before = copy.deepcopy(pruned(model, compress=False))
    with keep_2_4(model) as kept:
        for _ in range(3):
            step(model, optimizer)
        assert kept.layers == ["0", "2"] and torch.equal(zeros(model), zeros(before))
        assert not model[0].weight.grad[before[0].weight == 0].any() and not torch.equal(
            model[0].weight, before[0].weight
        )
    step(model, optimizer)
    assert not zeros(model).any()


def test_it_survives_casts_unfreezing_and_a_dropped_handle(device):
    model = pruned(mlp(), compress=False).requires_grad_(False)
    before = zeros(model)
    keep_2_4(model)
    assert not model[0].weight.requires_grad
    model.to(device, torch.float32).requires_grad_()
    model(torch.randn(9, 12, device=device))[:, 0].sum().backward()
    model[0].weight.data -= model[0].weight.grad
    assert torch.equal(zeros(model), before)
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


def test_another_models_optimizer_leaves_the_graph_alone():
    model, other = pruned(mlp(torch.float32), compress=False), mlp(torch.float32)
    with keep_2_4(model):
        loss = model(torch.randn(9, 12))[:, 0].sum()
        step(other, OPTIMIZERS["sgd"](other))
        loss.backward()
    assert model[0].weight.grad.any()


def test_dense_layers_and_layers_that_start_at_zero_stay_free():
    model = pruned(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)), compress=False, skip=["1", "2"])
    nn.init.zeros_(model[2].weight)
    with keep_2_4(model) as kept:
        assert kept.layers == ["0"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: keep_2_4(mlp()), ValueError, "compress=False"),
        (lambda: keep_2_4(pruned(mlp())), ValueError, r"call densify\(model\) first"),
        (lambda: keep_2_4(mlp().to("meta")), ValueError, "0 is on the meta device"),
        (lambda: keep_2_4(mlp().parameters()), TypeError, "model must be"),
        (lambda: densify(pruned(mlp()).to("meta")), ValueError, "0 is on the meta device"),
        (lambda: densify(SparseLinear(4, 4)), TypeError, "nn.Sequential"),
        (lambda: densify(pruned(mlp()), dtype=torch.int8), TypeError, "dtype must be"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
