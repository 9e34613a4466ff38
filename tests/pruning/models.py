"""Tiny random models, and the checkpoints that other tools would write for them."""

import json

import pytest
import torch
from torch import nn

import sparsetile
from tests.pruning import oracle

VOCABULARY = 64
_LLAMA = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32,
}
_SIZES = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "qwen2": _LLAMA,
    "gemma2": _LLAMA | {"head_dim": 8, "sliding_window": 3},
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "qwen3_moe": _LLAMA,
    "roberta": _LLAMA,
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4, "time_step_rank": 4},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32},
}


def language_model(kind="llama", dtype=torch.bfloat16, auto="AutoModelForCausalLM", **changes):
    transformers = pytest.importorskip("transformers")
    common = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, **_SIZES[kind] | common | changes)
    return getattr(transformers, auto).from_config(config, dtype=dtype).eval()


def tokens(batches=3, device="cpu"):
    return list(torch.randint(VOCABULARY, (batches, 2, 12), device=device))


def mlp(dtype=torch.bfloat16):
    return nn.Sequential(nn.Linear(12, 20), nn.ReLU(inplace=True), nn.Linear(20, 8), nn.LayerNorm(8)).to(dtype)


def sparse_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, sparsetile.SparseLinear)]


def assert_same_state(model, other):
    state, wanted = model.state_dict(), other.state_dict()
    assert state.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert state[name].dtype == tensor.dtype, name
        assert torch.equal(state[name].cpu().double(), tensor.cpu().double()), name


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    from safetensors.torch import load, save_file

    tensors = load(path.read_bytes())
    change(tensors)
    save_file(tensors, path)


def save_as_bitmask(model, folder, **options):
    """Saves a dense model as transformers does, then compresses each weight that is 2:4."""

    def compress(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.dim() == 2 and sparsetile.is_2_4(tensor)]:
            tensors.update(oracle.to_bitmask(name.removesuffix(".weight"), tensors.pop(name)))

    model.save_pretrained(folder, **options)
    for path in folder.glob("*.safetensors"):
        edit_tensors(path, compress)
    sparsity = {"format": "sparse-24-bitmask", "sparsity_structure": "2:4"}
    edit_json(
        folder / "config.json", quantization_config={"quant_method": "compressed-tensors", "sparsity_config": sparsity}
    )
