"""Quantising a model's experts, and saving and loading the result."""

import copy
import gc
import json
import weakref
from functools import partial
from pathlib import Path

import accelerate
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.moe import ExpertsInterface
from transformers.quantizers import auto

from sparsetile import QuantizedExperts, load_sparse, save_sparse, sparsify
from sparsetile.integrations.transformers import quantize_experts
from tests.integrations.transformers import shrinking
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


def test_load_sparse_opens_a_model_with_nothing_but_its_experts_compressed(tmp_path):
    model, ids = tiny("mixtral", "cpu"), torch.arange(64)[None]
    quantize_experts(model, ids)
    save_sparse(model, tmp_path / "saved")
    for options in ({"attn_implementation": "eager"}, {"model": tiny("mixtral", "cpu")}):
        assert torch.equal(load_sparse(tmp_path / "saved", **options)(ids).logits, model(ids).logits)
    other = tiny("mixtral", "cpu")
    accelerate.cpu_offload(other.model.layers[1].mlp.experts, torch.device("cpu"))
    with pytest.raises(ValueError, match="on the meta device, or offloaded"):
        load_sparse(tmp_path / "saved", model=other)


ODD = {
    "qwen3_omni_moe_text": "its experts are initialised by their parent",
    "diffusion_gemma": "its encoder and decoder share their experts",
    "deepseek_ocr2": "its eager attention is the base class of its usual one",
}


@pytest.mark.filterwarnings("ignore:calibration sent no token")
@pytest.mark.parametrize("kind", ODD)
def test_odd_architectures_reload_exactly(tmp_path, kind):
    if kind == "diffusion_gemma":
        pytest.importorskip("transformers", "5.27", reason="no tiny model of it can be built")
    found = shrinking.model_class(kind)
    model = shrinking.build(found, shrinking.tiny_config(kind, narrow=True), "eager")
    quantize_experts(model, torch.arange(3, 43))
    model.save_pretrained(tmp_path / "pretrained")
    save_sparse(model, tmp_path / "sparse")
    assert_same_tensors(found.from_pretrained(tmp_path / "pretrained"), model)
    assert_same_tensors(load_sparse(tmp_path / "sparse"), model)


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


def live_bytes():
    storages = (each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cpu)
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def test_calibration_keeps_no_tokens():
    model, held = tiny("mixtral", "cpu"), []

    def batches():
        for number in range(7):
            yield torch.randint(64, (1, 100))
            if number in (1, 6):
                held.append(live_bytes())

    quantize_experts(model, batches())
    assert held[1] <= held[0]


def offloaded(model, how, device, folder):
    """The same model, with the experts of its second layer in the CPU's memory or on disk."""
    if how == "cpu_offload":
        return accelerate.cpu_offload(copy.deepcopy(model), device)
    model.save_pretrained(folder / "float")
    main = device.index if device.type == "cuda" else "cpu"
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), main)
    places["model.layers.1"] = "disk"
    if how == "embeddings too":
        places["model.embed_tokens"] = "disk"
    options = {
        "attn_implementation": "eager",
        "experts_implementation": "eager",
        "offload_folder": folder / "offloaded",
    }
    return AutoModelForCausalLM.from_pretrained(folder / "float", device_map=places, **options)


@pytest.mark.parametrize(("how", "dtype"), [("cpu_offload", FP8), ("one layer", FP8), ("embeddings too", torch.int8)])
def test_an_offloaded_model_gets_the_same_experts_and_they_stay_offloaded(device, tmp_path, how, dtype):
    whole, batches = tiny("mixtral", device), [padded("left", 60, "cpu"), torch.arange(64)]
    model, inputs = offloaded(whole, how, device, tmp_path), padded("no mask", 20, device)
    floats = weakref.ref(model.model.layers[1].mlp.experts._hf_hook.weights_map["down_proj"])
    quantize_experts(whole, batches, dtype=dtype)
    quantize_experts(model, batches, dtype=dtype)
    gc.collect()
    assert floats() is None and torch.equal(model(**inputs).logits, whole(**inputs).logits)
    assert all(tensor.is_meta for tensor in model.model.layers[1].mlp.experts.state_dict().values())
    layer = model.model.layers[1].mlp.experts
    for use in (partial(layer.take, range(2)), partial(layer.save, tmp_path / "layer")):
        with pytest.raises(ValueError, match="if it is offloaded"):
            use()
    with accelerate.utils.align_module_device(layer):
        assert_same_tensors(layer.take(range(2)), whole.model.layers[1].mlp.experts.take(range(2)))
    if how != "cpu_offload":
        assert not model.model.layers[0].mlp.experts.down_weight.is_meta
        if (maps := Path("/proc/self/maps")).exists():  # What was on disk is still there, in a file without a name.
            assert sum(f"{tmp_path}/offloaded/tmp" in line for line in maps.read_text().splitlines()) == 1
        model.save_pretrained(tmp_path / "quantised")
        assert_same_tensors(AutoModelForCausalLM.from_pretrained(tmp_path / "quantised").to(device), whole)


@pytest.mark.gpu
def test_a_model_that_is_spread_over_devices_stays_so(device):
    model, inputs = tiny("mixtral", "cpu"), padded("no mask", 20, device)
    places = {name: 0 for name, _ in model.named_modules() if name.count(".") == 1 and name != "model.layers"}
    places |= {"lm_head": 0, "model.layers.0": 0, "model.layers.1": "cpu"}
    model = accelerate.dispatch_model(model, places, main_device="cpu")
    expected = model(**inputs).logits
    names = quantize_experts(model, padded("left", 60, "cpu"))
    assert [model.get_submodule(name).down_weight.device.type for name in names] == ["cuda", "cpu"]
    assert 0 < ((model(**inputs).logits - expected).norm(dim=2) / expected.norm(dim=2)).median() < 0.03


def test_a_model_without_weights_is_refused():
    with pytest.raises(ValueError, match="its weights are on the meta device"):
        quantize_experts(tiny("mixtral", "meta"), torch.arange(64))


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
    assert not any(isinstance(module, QuantizedExperts) or "forward" in vars(module) for module in model.modules())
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
            "experts are float8_e4m3fn, but they are int8",
        ),
        (
            lambda config, tensors, key: tensors.update(
                {name: tensor.to(FP8) for name, tensor in tensors.items() if tensor.dtype == torch.int8}
            ),
            "experts are int8, but they are float8_e4m3fn",
        ),
        (lambda config, tensors, key: config.update(hidden_act="relu"), "saved with activation 'silu'"),
    ],
    ids=["missing", "NaN", "newer", "unknown dtype", "other dtype", "other weights", "other activation"],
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


@pytest.mark.parametrize("claimed", ["int8", "16-bit"])
def test_pruned_layers_are_not_cast_to_the_type_that_a_wrong_configuration_names(tmp_path, claimed):
    model, config = tiny("mixtral", "cpu", torch.bfloat16), tmp_path / "config.json"
    sparsify(model, "magnitude", quantize=FP8, progress=False)
    model.save_pretrained(tmp_path)
    config.write_text(config.read_text().replace("float8_e4m3fn", claimed))
    with pytest.raises(ValueError, match="lists 0 of the 8 float8_e4m3fn layers"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
