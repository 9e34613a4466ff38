"""Pruned and quantised models under `save_pretrained`, `from_pretrained`, accelerate's offloading and peft."""

import copy
import json

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.integrations.moe import ExpertsInterface
from transformers.quantizers import auto

from sparsetile import QuantizedExperts, SparseLinear, densify, is_2_4, keep_2_4, load_sparse, prune_2_4, sparsify
from sparsetile.integrations.transformers import quantize_experts
from sparsetile.ops.sparse24 import pretrained
from tests.processes import run_python
from tests.pruning.models import assert_same_state, edit_json, edit_tensors, language_model, sparse_names, tokens

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")

INT8, FP8 = torch.int8, torch.float8_e4m3fn
MODELS = {
    "tied": ("llama", None, None),
    "biases in int8": ("qwen2", INT8, None),
    "gpt2 in fp8": ("gpt2", FP8, None),
    "float experts": ("mixtral", None, None),
    "8-bit experts": ("mixtral", None, FP8),
}
every_model = pytest.mark.parametrize("case", MODELS)
pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|offloaded modules|sent no token|config file)")


def build(case="tied", **options):
    kind, quantize, experts = MODELS[case]
    model = language_model(kind)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(std=0.1)
    if experts:
        quantize_experts(model, tokens(), dtype=experts)
    sparsify(model, "magnitude", quantize=quantize, progress=False, **options)
    return model


@torch.no_grad()
def logits(model, device="cpu"):
    return model(torch.arange(24, device=device).view(2, 12)).logits.cpu()


def resident_bytes(model):
    return sum(tensor.nbytes for tensor in model.parameters() if not tensor.is_meta)


@every_model
def test_a_saved_model_loads_exactly(tmp_path, case):
    model = build(case)
    config = model.config.to_dict()
    model.save_pretrained(tmp_path / "first", max_shard_size="5KB")
    assert model.config.to_dict() | {"architectures": None, "dtype": None} == config | {"dtype": None}
    AutoModelForCausalLM.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "second", output_loading_info=True)
    assert not any(report.values())
    for each in (loaded, load_sparse(tmp_path / "second")):
        assert_same_state(each, model)
        assert torch.equal(logits(each), logits(model))
        assert each.num_parameters() == language_model(MODELS[case][0]).num_parameters()
        assert each.num_parameters(only_trainable=True) == model.num_parameters(only_trainable=True)


@pytest.mark.parametrize("case", ["tied", "gpt2 in fp8"])
def test_a_densified_model_is_an_ordinary_one(tmp_path, case):
    build(case).save_pretrained(tmp_path / "first")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    densify(model)
    model.float().save_pretrained(tmp_path / "second")
    assert "sparsetile" not in (tmp_path / "second" / "config.json").read_text()
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "second")), logits(model))


def test_layers_that_were_swapped_by_hand_or_in_one_block_are_saved_too(tmp_path):
    model = language_model()
    sparsify(model.model.layers[1], "magnitude", quantize=INT8, progress=False)
    mlp = model.model.layers[0].mlp
    prune_2_4(mlp.up_proj.weight, inplace=True)
    mlp.up_proj = SparseLinear.from_dense(mlp.up_proj)
    model.save_pretrained(tmp_path)
    assert_same_state(AutoModelForCausalLM.from_pretrained(tmp_path), model)


def test_it_loads_with_another_head_or_dtype(tmp_path):
    model = build("biases in int8", skip="mlp")
    sparsify(model, "magnitude", progress=False)
    model.save_pretrained(tmp_path / "whole")
    model.model.save_pretrained(tmp_path / "base")
    assert_same_state(AutoModel.from_pretrained(tmp_path / "whole"), model.model)
    assert_same_state(AutoModelForSequenceClassification.from_pretrained(tmp_path / "base").model, model.model)
    with pytest.raises(ValueError, match=r"cannot be loaded in torch\.float32.*densify"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "whole", dtype=torch.float32)
    half = AutoModelForCausalLM.from_pretrained(tmp_path / "whole", dtype=torch.float16)
    assert half.model.layers[0].mlp.up_proj.weight.dtype == torch.float16
    torch.testing.assert_close(logits(half).float(), logits(model).float(), atol=0.1, rtol=0)


def test_loading_without_register_is_an_error(tmp_path, monkeypatch):
    build().save_pretrained(tmp_path)
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, pretrained.METHOD)
    monkeypatch.delitem(ExpertsInterface._global_mapping, pretrained.IMPLEMENTATION)
    for kind in (AutoModelForCausalLM, transformers.LlamaModel):
        with pytest.raises(ValueError, match=r"register\(\) first, or use sparsetile.load_sparse"):
            kind.from_pretrained(tmp_path)


@pytest.mark.exhaustive
def test_saving_needs_no_register(tmp_path):
    code = f"""
import torch, transformers, sparsetile
model = transformers.GPT2Model(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2)).half()
model.h[0].mlp.c_fc = sparsetile.SparseLinear(16, 64)
model.save_pretrained({str(tmp_path)!r})
try:
    transformers.AutoModel.from_pretrained({str(tmp_path)!r})
except ValueError as error:
    print(error)
"""
    assert "load_sparse" in run_python(code) and sparse_names(AutoModel.from_pretrained(tmp_path)) == ["h.0.mlp.c_fc"]


LAYER = "model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(f"{LAYER}.weight.values"), "q_proj.weight from the checkpoint: it lacks values"),
        (lambda tensors: tensors.pop(f"{LAYER}.bias"), "q_proj from the checkpoint: it lacks bias"),
        (lambda tensors: tensors[f"{LAYER}.weight.positions"].zero_(), "q_proj from the checkpoint.*do not ascend"),
        (lambda tensors: tensors[f"{LAYER}.weight.header"][:1].fill_(2), "version 2"),
        (lambda tensors: tensors[f"{LAYER}.weight_scale"].fill_(torch.inf), "not finite"),
    ],
)
def test_damaged_tensors_are_refused(tmp_path, damage, message, offloads):
    build("biases in int8").save_pretrained(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", damage)
    options = (
        {"device_map": {"model": "disk", "lm_head": "cpu"}, "offload_folder": tmp_path / "off"} if offloads else {}
    )
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda names: {"layers": {"16-bit": names[1:]}}, "lists 13 of the 14 compressed layers.*load_sparse"),
        (lambda names: {"layers": {"16-bit": [*names, "model.norm"]}}, "no linear layer model.norm"),
        (lambda names: {"layers": {"16-bit": [*names, "model.absent"]}}, "no linear layer model.absent"),
        (lambda names: {"layers": {"int8": names}}, "lists 0 of the 14 16-bit layers"),
        (lambda names: {"layers": names}, "layers must give lists"),
        (lambda names: {"version": 2}, "has version 2"),
    ],
)
def test_a_configuration_that_does_not_fit_is_refused(tmp_path, change, message):
    build().save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    edit_json(tmp_path / "config.json", quantization_config=settings | change(settings["layers"]["16-bit"]))
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@every_model
def test_a_device_map_offloads_the_compressed_layers(device, tmp_path, case):
    model = build(case)
    model.save_pretrained(tmp_path / "first")
    blocks = [name for name, module in model.named_modules() if type(module).__name__ in model._no_split_modules]
    outside = [name for name, _ in model.base_model.named_children() if name != blocks[0].split(".")[1]]
    main = device.index if device.type == "cuda" else "cpu"
    places = {f"{model.base_model_prefix}.{name}": main for name in outside} | {"lm_head": main}
    places |= {blocks[0]: "cpu", blocks[1]: "disk"}
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path / "first", device_map=places, offload_folder=tmp_path / "off"
    )
    assert torch.equal(logits(loaded, device), logits(model.to(device), device))
    assert not resident_bytes(loaded.get_submodule(blocks[1])) and loaded.num_parameters() == model.num_parameters()
    loaded.save_pretrained(tmp_path / "second")
    assert_same_state(AutoModelForCausalLM.from_pretrained(tmp_path / "second", device_map="auto"), model)


@every_model
@pytest.mark.parametrize("where", ["cpu", "disk"])
def test_accelerate_offloads_all_weights_and_brings_them_back(device, tmp_path, case, where):
    model = build(case).to(device)
    expected, before = logits(model, device), copy.deepcopy(model)
    if where == "cpu":
        accelerate.cpu_offload(model, device)
    else:
        accelerate.disk_offload(model, tmp_path, device, offload_buffers=True)
    for _ in range(2):
        assert not resident_bytes(model) and torch.equal(logits(model, device), expected)
    assert model.get_submodule(sparse_names(model)[0]).packed.is_meta
    dense = accelerate.cpu_offload(language_model(MODELS[case][0]), device)  # Offloading unties weights.
    assert model.num_parameters() == dense.num_parameters()
    accelerate.hooks.remove_hook_from_submodules(model)
    assert_same_state(model, before)


def with_lora(model, **options):
    """On Mixtral, "all-linear" adapts the routers in a way that peft cannot offload."""
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if model.config.model_type == "mixtral" else "all-linear"
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **options))


def train(model, steps=3, device="cpu"):
    ids, losses = tokens(1, device)[0], []
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("case", ["tied", "biases in int8", "gpt2 in fp8", "8-bit experts"])
def test_lora_trains_saves_and_reloads(device, tmp_path, case):
    build(case).save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", device_map=device)
    names, before = sparse_names(base), copy.deepcopy(base)
    model = with_lora(base)
    assert sparse_names(base) == [f"{name}.base_layer" for name in names]
    trained, total = model.get_nb_trainable_parameters()
    assert total - trained == before.num_parameters()
    losses = train(model, device=device)
    assert losses[-1] < losses[0] and all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    model.save_pretrained(tmp_path / "adapter")
    again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").to(device)
    assert torch.equal(logits(again, device), logits(model, device))
    assert torch.equal(logits(accelerate.cpu_offload(again, device), device), logits(model, device))
    assert_same_state(model.unload(), before)


def test_a_model_with_adapters_is_dispatched_partly_to_disk(tmp_path):
    model = with_lora(build(), init_lora_weights=False)
    expected, inner = logits(model), "base_model.model.model"
    places = {f"{inner}.{name}": "cpu" for name in ("embed_tokens", "rotary_emb", "layers.0", "norm")}
    accelerate.dispatch_model(
        model, places | {f"{inner}.layers.1": "disk", "base_model.model.lm_head": "cpu"}, offload_dir=tmp_path
    )
    assert torch.equal(logits(model), expected) and not resident_bytes(model.get_submodule(f"{inner}.layers.1"))


def test_an_adapter_before_8_bit_experts_gets_the_float_models_gradient():
    model = language_model("mixtral", torch.float32, num_experts_per_tok=4)
    other, ids, gradients = copy.deepcopy(model), tokens(1)[0], []
    quantize_experts(other, tokens())
    for each in (model, other):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(each, peft.LoraConfig(r=4, target_modules=["o_proj"]))
        adapted(ids, labels=ids).loss.backward()
        gradients.append(each.model.layers[0].self_attn.o_proj.lora_B["default"].weight.grad)
    assert isinstance(other.model.layers[0].mlp.experts, QuantizedExperts)
    assert (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("first", ["adapters", "pruning"])
def test_only_base_weights_are_pruned_and_merging_needs_densify(kind, first):
    model = language_model(kind)
    if first == "pruning":
        sparsify(model, "magnitude", progress=False)
    model = with_lora(model, init_lora_weights=False)
    adapters = {name: weight.clone() for name, weight in model.named_parameters() if weight.requires_grad}
    if first == "adapters":
        report = sparsify(model, "wanda", calibration=[{"input_ids": ids} for ids in tokens()], progress=False)
        assert report.pruned and all(name.endswith(".base_layer") for name in report.pruned)
        assert set(report.dense.values()) == {"an adapter", "the output layer"}
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    torch.testing.assert_close(trainable, adapters, atol=0, rtol=0)
    expected = logits(model)
    with pytest.raises(TypeError, match=r"merging an adapter ends the 2:4 pattern; call sparsetile\.densify"):
        model.merge_and_unload()
    assert torch.equal(logits(model), expected)
    names = densify(model)
    assert model.get_nb_trainable_parameters()[0] == sum(map(torch.numel, adapters.values()))
    with keep_2_4(model) as kept:
        assert kept.layers == names
    weight = model.get_submodule(names[0]).weight
    merged = model.merge_and_unload()
    assert not is_2_4(weight) and (logits(merged) - expected).norm() < 0.05 * expected.norm()


def test_a_wrapped_head_stays_dense_and_trainable():
    model = with_lora(language_model(auto="AutoModelForSequenceClassification"), task_type="SEQ_CLS")
    before = model.get_nb_trainable_parameters()
    report = sparsify(model, "magnitude", progress=False)
    assert not any("score" in name for name in report.pruned) and model.get_nb_trainable_parameters() == before
