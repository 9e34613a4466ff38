"""Tiny random models, their prompts, and the tokens that transformers gives for them."""

import torch
import transformers

NEW_TOKENS = 12
_COMMON = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_COMMON |= {"initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": None}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 256, "max_position_embeddings": 1024}
CONFIGS = {
    "plain": transformers.LlamaConfig(**_COMMON, **_GROUPED),
    "softcap": transformers.Gemma2Config(
        **_COMMON | {"initializer_range": 0.1},
        **_GROUPED,
        head_dim=32,
        query_pre_attn_scalar=4,
        sliding_window=24,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=None,
    ),
    "sinks": transformers.GraniteSWAConfig(**_COMMON, **_GROUPED, sliding_window=24, attention_multiplier=0.1),
    "alibi": transformers.BloomConfig(**_COMMON),
}


def build(name, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name], attn_implementation="eager").eval()
    for key, weight in model.named_parameters():
        if key.endswith("sinks"):
            weight.data.uniform_(1, 4)
        elif key.endswith(("model.norm.weight", "ln_f.weight")):
            weight.data.normal_(0, 4)  # Or a model with tied embeddings repeats a token, whatever attention gives.
    model.save_pretrained(folder)
    return model


def prompts(lengths=(5, 40, 90)):
    """One more prompt starts as the longest does, and can reuse its pages."""
    generator = torch.Generator().manual_seed(1)
    drawn = [torch.randint(3, 256, (length,), generator=generator).tolist() for length in lengths]
    return [*drawn, [*drawn[-1][:-20], 7, 8]]


def continuations(model, prompts):
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    ids = [torch.tensor([prompt]) for prompt in prompts]
    return [model.generate(x, attention_mask=torch.ones_like(x), **options)[0, x.shape[1] :].tolist() for x in ids]
