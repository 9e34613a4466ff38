"""Quantising a model's experts, and saving and loading the result."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.moe import ExpertsInterface
from transformers.quantizers import auto

from sparsetile import QuantizedExperts, load_sparse, save_sparse, sparsify
from sparsetile.integrations.transformers import quantize_experts
from tests.integrations.transformers.models import padded, tiny

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def assert_same_tensors(first, second):
    first, second = first.state_dict(), second.state_dict()
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert tensor.dtype == second[name].dtype, name
        assert torch.equal(tensor.float(), second[name].float()), name


@pytest.mark.parametrize(
    ("kind", "changes", "layers"),
    [("granitemoe", {}, 2), ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, 2), ("qwen3_moe", {}, 1)],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.int8, 0.03), (FP8, 0.1)], ids=["int8", "fp8"])
def test_a_quantised_model_is_close_and_reloads_exactly(device, tmp_path, kind, changes, layers, dtype, tolerance):
    model, inputs = tiny(kind, device, torch.bfloat16, **changes), padded("no mask", 40, device)
    original = copy.deepcopy(model)
    names = quantize_experts(model, [padded("left", 60, "cpu"), torch.arange(64)], dtype=dtype)
    assert len(names) == layers
    assert {model.get_submodule(name).down_weight.dtype for name in names} == {dtype}
    expected, result = original(**inputs).logits.float(), model(**inputs).logits
    # The median, because rounding sends a few tokens to another expert.
    assert 0 < ((result - expected).norm(dim=2) / expected.norm(dim=2)).median() < tolerance

    model.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    AutoModelForCausalLM.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "second", attn_implementation="eager").to(device)
    assert_same_tensors(loaded, model)
    assert torch.equal(loaded(**inputs).logits, result)
    loaded.set_attn_implementation("sparsetile")
    assert loaded.generate(**inputs, max_new_tokens=2).shape == (3, 42)


def test_loading_without_register_is_an_error(tmp_path, monkeypatch):
    model = tiny("granitemoe", "cpu")
    quantize_experts(model, torch.arange(64))
    model.save_pretrained(tmp_path / "first")
    AutoModelForCausalLM.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    with pytest.raises(ValueError, match="has float weights"):
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "first"))(torch.arange(9)[None])
    for table in (auto.AUTO_QUANTIZER_MAPPING, auto.AUTO_QUANTIZATION_CONFIG_MAPPING, ExpertsInterface._global_mapping):
        monkeypatch.delitem(table, "sparsetile-experts")
    for name in ("first", "second"):
        with pytest.raises(ValueError, match='"sparsetile-experts"` is not supported'):
            AutoModelForCausalLM.from_pretrained(tmp_path / name)


@pytest.mark.parametrize("saver", ["save_sparse", "save_pretrained"])
@pytest.mark.parametrize(("kind", "dtype"), [("mixtral", torch.int8), ("qwen3_moe", FP8)])
def test_a_model_that_is_also_pruned_reloads_exactly(device, tmp_path, kind, dtype, saver):
    model, inputs = tiny(kind, device, torch.bfloat16), padded("no mask", 40, device)
    quantize_experts(model, inputs, dtype=dtype)
    sparsify(model, "wanda", calibration=inputs, progress=False)
    if saver == "save_sparse":
        save_sparse(model, tmp_path / "first")
    else:
        model.save_pretrained(tmp_path / "first")
    loaded = load_sparse(tmp_path / "first", device=device, attn_implementation="eager")
    save_sparse(loaded, tmp_path / "second")
    filled = load_sparse(tmp_path / "second", model=tiny(kind, device, torch.bfloat16))
    for each in (loaded, load_sparse(tmp_path / "second", model=filled, dtype=torch.bfloat16)):
        assert_same_tensors(each, model)
        assert torch.equal(each(**inputs).logits, model(**inputs).logits)


def test_load_sparse_refuses_experts_that_are_damaged_or_do_not_fit(tmp_path):
    model = tiny("qwen3_moe", "cpu", torch.bfloat16)
    sparsify(model, "magnitude", progress=False)
    (name,) = quantize_experts(model, torch.arange(64))
    model.save_pretrained(tmp_path)
    for changes, message in [
        ({"moe_intermediate_size": 8}, "the model's is"),
        ({"mlp_only_layers": [0, 1]}, "no place"),
    ]:
        other = tiny("qwen3_moe", "cpu", **changes)
        before = copy.deepcopy(other)
        with pytest.raises(ValueError, match=message):
            load_sparse(tmp_path, model=other)
        assert_same_tensors(other, before)
    model.get_submodule(name).down_scale.fill_(torch.nan)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{name} is damaged: its down_scale"):
        load_sparse(tmp_path)


def test_calibration_sees_each_layers_real_tokens(device):
    model, batch = tiny("mixtral", device), padded("right", 60, device)
    experts, seen = model.model.layers[1].mlp.experts, []
    with experts.register_forward_pre_hook(lambda module, arguments: seen.append(arguments[:2])):
        for ids, real in zip(batch["input_ids"], batch["attention_mask"], strict=True):
            model(ids[None, real.bool()])
    expected = QuantizedExperts.from_float(experts.gate_up_proj, experts.down_proj, seen, alpha=0.7)
    quantize_experts(model.train(), batch, alpha=0.7)
    assert all(module.training for module in model.modules())
    for name in ("gate_up_smooth", "down_smooth"):
        torch.testing.assert_close(
            *(getattr(x, name) for x in (model.model.layers[1].mlp.experts, expected)), rtol=1e-3, atol=0
        )


def test_the_dtype_of_loading_leaves_the_experts_alone(tmp_path):
    model = tiny("granitemoe", "cpu")
    (name, _) = quantize_experts(model, torch.arange(64), dtype=FP8)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert loaded.dtype == torch.bfloat16
    assert_same_tensors(loaded.get_submodule(name), model.get_submodule(name))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration": []}, ValueError, "calibration holds no batch"),
        ({"calibration": ["some text"]}, TypeError, "calibration must yield token ids .* got str"),
        ({"calibration": [torch.arange(9), torch.ones(9)]}, TypeError, "got torch.float32 of shape"),
        ({"dtype": torch.float16}, (TypeError, ValueError), "dtype"),
        ({"alpha": 2}, ValueError, "alpha must be from 0 to 1"),
        ({}, ValueError, "cannot quantise model.layers.1.mlp.experts: down holds NaN"),
    ],
)
def test_an_error_leaves_the_model_unchanged(options, error, message):
    model = tiny("mixtral", "cpu")
    model.model.layers[1].mlp.experts.down_proj[0, 0, 0] = torch.nan
    with pytest.raises(error, match=message):
        quantize_experts(model, **{"calibration": torch.arange(64), **options})
    assert not any(isinstance(module, QuantizedExperts) or module._forward_pre_hooks for module in model.modules())
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {}, "LlamaForCausalLM has no experts"),
        ("gpt_oss", {}, "its experts have biases and a gating function of their own"),
        ("mixtral", {"hidden_act": "relu2"}, "an activation other than silu"),
        ("mixtral", {"quantization_config": {"quant_method": "fp8"}}, "already quantised"),
    ],
)
def test_other_models_are_refused(kind, changes, message):
    with pytest.raises(ValueError, match=message):
        quantize_experts(tiny(kind, "cpu", **changes), torch.arange(64))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda config, tensors, key: tensors.pop(key), "layers.0.* lacks down_scale"),
        (lambda config, tensors, key: tensors[key].fill_(torch.nan), "negative or not finite"),
        (lambda config, tensors, key: config["quantization_config"].update(version=2), "has version 2"),
        (lambda config, tensors, key: config["quantization_config"].update(experts_dtype="int4"), "got 'int4'"),
        (
            lambda config, tensors, key: config["quantization_config"].update(experts_dtype="float8_e4m3fn"),
            "in torch.float8",
        ),
        (lambda config, tensors, key: config.update(hidden_act="relu"), "saved with activation 'silu'"),
    ],
    ids=["missing", "NaN", "newer", "unknown dtype", "other dtype", "other activation"],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, damage, message):
    model = tiny("granitemoe", "cpu")
    (name, _) = quantize_experts(model, torch.arange(64))
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    damage(config, tensors, f"{name}.down_scale")
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path)
