"""Compressed models that transformers splits among processes, against the same model in one process."""

import dataclasses
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers")

from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from sparsetile import load_sparse, sparsify
from sparsetile.integrations.transformers import quantize_experts, register
from tests.integrations.transformers.models import padded, tiny

FP8 = torch.float8_e4m3fn
LAST = "model.layers.1.mlp.experts"
HAS_EP_SIZE = "ep_size" in {field.name for field in dataclasses.fields(DistributedConfig)}


def load(folder, **settings):
    """By default with expert parallelism over all processes. The environment is the one that torchrun gives."""
    register()
    rank, size = dist.get_rank(), dist.get_world_size()
    default = {"tp_size": size, **({"ep_size": size} if HAS_EP_SIZE else {"enable_expert_parallel": True})}
    with mock.patch.dict(os.environ, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size)):
        return AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(**settings or default))


def batch():
    torch.manual_seed(1)
    return padded("left", 40, "cpu")


def outcome(model):
    """Logits, greedy tokens, and the gradient that reaches the input through every layer."""
    ids = batch()["input_ids"][:2, :9]
    with torch.no_grad():
        logits, embedded = model(ids).logits, model.get_input_embeddings()(ids)
        tokens = model.generate(ids[:1, :1], max_new_tokens=3, do_sample=False)
    model(inputs_embeds=embedded.requires_grad_()).logits.square().mean().backward()
    return logits, tokens, embedded.grad


def assert_alike(found, expected):
    """Sums in another order may flip the rounding of a few activations."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).double().norm() <= 2e-3 * theirs.double().norm()


def saved(folder, kind="mixtral", dtype=torch.int8):
    """A model in floats and in 8 bits, and the latter's outcome."""
    model = tiny(kind, "cpu", num_attention_heads=4, num_key_value_heads=4)
    model.save_pretrained(folder / "float")
    quantize_experts(model, batch(), dtype=dtype)
    model.save_pretrained(folder / "quantised")
    torch.save(outcome(model), folder / "outcome")


def assert_sharded(model):
    experts = model.get_submodule(LAST)
    for tensor in (experts.gate_up_weight, experts.down_weight, experts.down_scale, experts.gate_up_smooth):
        assert (len(tensor), len(tensor.to_local())) == (4, 4 // dist.get_world_size())


def check_loading(folder):
    model = load(folder / "quantised")
    assert_sharded(model)
    assert_alike(outcome(model), torch.load(folder / "outcome"))
    model.save_pretrained(folder / "again")
    with pytest.raises(TypeError, match="call the model's save_pretrained"):
        model.get_submodule(LAST).save(folder / "slice")
    with pytest.raises(ValueError, match="save without it"):
        model.save_pretrained(folder / "pieces", distributed_checkpoint=True)
    model.load_state_dict(model.state_dict())
    assert_alike(outcome(model.double().float()), torch.load(folder / "outcome"))


def check_quantising(folder, dtype):
    model = load(folder / "float")
    with warnings.catch_warnings(action="error", category=UserWarning):  # Every expert gets its tokens.
        quantize_experts(model, batch(), dtype=dtype)
    assert_sharded(model)
    assert_alike(outcome(model), torch.load(folder / "outcome"))
    model.save_pretrained(folder / "in parallel")


@pytest.mark.parametrize(
    ("group", "kind", "dtype"), [("gloo2", "qwen3_moe", FP8), ("gloo4", "mixtral", torch.int8)], ids=["2", "4"]
)
def test_processes_load_quantise_and_save_as_one_does(groups, tmp_path, group, kind, dtype):
    saved(tmp_path, kind, dtype)
    groups[group].run(check_loading, tmp_path)
    groups[group].run(check_quantising, tmp_path, dtype)
    names = "quantised", "again", "in parallel"
    one, again, parallel = (AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict() for name in names)
    assert one.keys() == again.keys() == parallel.keys()
    for name, tensor in one.items():
        assert tensor.dtype == again[name].dtype and torch.equal(tensor.float(), again[name].float()), name
        assert_alike([parallel[name].float()], [tensor.float()])


def check_whole_experts(folder):
    model = load(folder / "quantised", tp_size=2)
    assert type(model.get_submodule(LAST).down_weight) is torch.nn.Parameter
    assert_alike(outcome(model), torch.load(folder / "outcome"))


def check_refusals(folder):
    with pytest.raises(ValueError, match=f"cannot load {LAST} .* its down_scale holds values that are negative"):
        load(folder / "damaged")
    with pytest.raises(ValueError, match="cannot be sharded by FSDP"):
        load(folder / "quantised", fsdp_size=2)
    with pytest.raises(ValueError, match="cannot be sharded by FSDP"):
        quantize_experts(load(folder / "float", fsdp_size=2), batch())
    model = load(folder / "float")
    if dist.get_rank():
        model.get_submodule(LAST).down_proj.detach().to_local()[0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=f"cannot quantise {LAST}: down holds NaN"):
        quantize_experts(model, batch())
    assert not any(hasattr(module, "down_weight") for module in model.modules())
    if not HAS_EP_SIZE:
        with pytest.raises(ValueError, match="each expert is split among the processes"):
            quantize_experts(load(folder / "float", tp_size=2), batch())
        with pytest.raises(ValueError, match="its router is split among processes"):
            load(folder / "quantised", tp_size=2, tp_plan=model.tp_plan)


def test_other_splits_keep_the_experts_whole_or_are_refused_and_an_error_reaches_every_process(groups, tmp_path):
    saved(tmp_path)
    damaged = AutoModelForCausalLM.from_pretrained(tmp_path / "quantised")
    damaged.get_submodule(LAST).down_scale[-1, 0] = -1
    damaged.save_pretrained(tmp_path / "damaged")
    groups["gloo2"].run(check_whole_experts, tmp_path)
    groups["gloo2"].run(check_refusals, tmp_path)


def check_pipeline(folder):
    model = load(folder / "quantised", pp_size=2)
    assert sum(hasattr(module, "down_weight") for module in model.modules()) == 1
    with torch.no_grad():
        assert_alike([model(batch()["input_ids"][:2, :9]).logits], torch.load(folder / "outcome")[:1])
    with pytest.raises(ValueError, match="split into a pipeline"):
        quantize_experts(load(folder / "float", pp_size=2), batch())


def test_a_pipeline_loads_its_own_layers_and_cannot_be_quantised(groups, tmp_path):
    saved(tmp_path)
    groups["gloo2"].run(check_pipeline, tmp_path)


def check_pruned(folder):
    by_expert = {"tp_size": 2, "ep_size": 2, "tp_plan": {}} if HAS_EP_SIZE else {}
    assert_alike(outcome(load(folder / "pruned", **by_expert)), torch.load(folder / "outcome"))
    for plan in (None, {"model.layers.*.self_attn.q_proj": "colwise_gather_output"}):
        with pytest.raises(ValueError, match="q_proj: a 2:4 layer cannot be split by tensor parallelism"):
            load(folder / "pruned", tp_size=2, tp_plan=plan)
    with pytest.raises(ValueError, match="2:4 layers cannot be split into a pipeline"):
        load(folder / "pruned", pp_size=2)
    model = load(folder / "float")
    modules = list(model.modules())
    with pytest.raises(ValueError, match="the model is split among processes"):
        load_sparse(folder / "pruned", model=model)
    assert list(model.modules()) == modules


def test_a_pruned_model_is_split_by_expert_and_in_no_other_way(groups, tmp_path):
    model = tiny("mixtral", "cpu")
    model.save_pretrained(tmp_path / "float")
    quantize_experts(model, batch())
    sparsify(model, "magnitude", quantize=torch.int8, progress=False)
    model.save_pretrained(tmp_path / "pruned")
    torch.save(outcome(model), tmp_path / "outcome")
    groups["gloo2"].run(check_pruned, tmp_path)
