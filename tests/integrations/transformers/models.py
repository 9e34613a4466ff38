"""Tiny random models, and inputs for them. transformers' eager attention is the oracle."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, DataCollatorWithFlattening

VOCABULARY, WINDOW = 64, 12

_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,  # Attention is far from uniform, so a wrong key shows.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_OWN = {
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": WINDOW, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, **_EXPERTS},
    "llama4_text": {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 32, "moe_layers": []},
    "granitemoe": _EXPERTS,
    "mixtral": _EXPERTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
}


def tiny(kind, device, dtype=torch.float32, auto=AutoModelForCausalLM, **changes):
    config = AutoConfig.for_model(kind, **{**_SHARED, **_OWN.get(kind, {}), **changes})
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager", dtype=dtype)
    return model.to(device).eval()


def twins(kind, device, **options):
    """The same model on eager attention and on ours."""
    eager = tiny(kind, device, **options)
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("sparsetile")
    assert ours.config._attn_implementation == "sparsetile"
    return eager, ours


def multimodal(kind, device, image_size=8, **changes):
    """Twins of a Gemma with a vision tower. An image is four tokens numbered `VOCABULARY - 1`."""
    text = {**_SHARED, **changes}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": image_size, "patch_size": 4}
    own = {"mm_tokens_per_image": 4} if kind == "gemma3" else {"projection_dim": 64, "hidden_size": 64}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, image_token_index=VOCABULARY - 1, **own)
    eager = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").to(device).eval()
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("sparsetile")
    return eager, ours


def flattened(texts, device):
    """What the padding-free collator makes of lists of ids."""
    batch = DataCollatorWithFlattening(return_flash_attn_kwargs=True)([{"input_ids": ids} for ids in texts])
    return {
        name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items() if name != "labels"
    }


def padded(padding, tokens, device):
    """Three rows. The first is whole, and the others are padded in the given way."""
    ids, real = torch.randint(1, VOCABULARY, (3, tokens)), torch.ones(3, tokens, dtype=torch.long)
    for row, count in ((1, tokens // 5), (2, tokens // 2)):
        if padding in ("left", "both"):
            real[row, :count] = 0
        if padding in ("right", "both"):
            real[row, -count // 2 :] = 0
        if padding == "holes":
            real[row, 2 : 2 + count] = 0
    inputs = {"input_ids": ids.to(device)}
    return inputs if padding == "no mask" else {**inputs, "attention_mask": real.to(device)}


def packed(rows, device):
    """Rows of sequences with the given lengths."""
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows]).to(device)
    return {"input_ids": torch.randint_like(positions, 1, VOCABULARY), "position_ids": positions, "use_cache": False}


def real_tokens(inputs):
    return inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()


def assert_close(result, expected):
    torch.testing.assert_close(result, expected, atol=2e-4, rtol=2e-4)
